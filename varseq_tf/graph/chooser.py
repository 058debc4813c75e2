"""Gives the route of one call, and chooses it again when anything that it rests on has changed."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import keras

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import evidence
from varseq_tf.graph import calls, disagreements, inner_masks, opening, route_choice, routes, stepwise_calls
from varseq_tf.graph.calls import Call, Form, Forms
from varseq_tf.graph.route_choice import Context, NoRoute
from varseq_tf.layers import statistics
from varseq_tf.layers.base import SequenceLayer

if TYPE_CHECKING:
    from varseq_tf.graph.plans import Plan

# With this many calls on the lengths route and none that we speed up, one loop for them all is quicker.
_MANY_LOOPS = 3
# What these hold gets one step at a time and is trusted, so a trace of it would only slow each eager call.
_STEP_WRAPPERS = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


@dataclasses.dataclass(frozen=True)
class Opened(routes.Route):
    """The calls that a user's layer makes, each by a route of its own. `running` makes them."""

    name = "opened"
    plan: "Plan"
    graph: opening.Graph  # from the latest opening, which the plan's graph is equal to
    forms: Forms
    has_loop: bool  # over rows, at any depth


class Chooser:
    def __init__(self, call: Call, make_plan: Callable[[opening.Graph, Forms, bool | None], "Plan"]) -> None:
        self.call, self._make_plan, self._answers = call, make_plan, evidence.Answers()
        self.bare, self.masks = call.without_masks()
        layer = call.operation
        self._is_users = calls.is_users(layer)
        self._is_given_a_mask = not call.is_inner and bool(_written_masks(call))
        self.can_open = isinstance(layer, keras.Layer) and (
            self._is_users or isinstance(layer, keras.Sequential)
        )

    def route(self, forms: Forms, context: Context, training: bool | None, *, is_fixed: bool) -> routes.Route:
        call, layer = self.call, self.call.operation
        if isinstance(layer, SequenceLayer):
            return routes.Own(call, "it is made for sequences")
        if getattr(layer, "takes_ragged", False):
            return routes.OwnRagged(call, "it sets `takes_ragged`")
        question = (tuple(forms), training, targets.is_inference())

        def as_it_asks() -> routes.Route | None:
            return self._answers.get(
                ("asks", question),
                self._evidence(forms, training),
                lambda: route_choice.as_it_asks(call, forms, context, training),
            )

        is_masked = self._is_given_a_mask or (is_fixed and calls.takes_mask(layer))
        if self._is_users and is_masked and (asked := as_it_asks()):
            return asked
        if is_fixed:
            return routes.FixedWidth(call, "the model needs rows of one fixed length, padding included")
        opened = self.opened(forms, context, training) if self.can_open else ""
        route: routes.Route
        if isinstance(opened, Opened):
            route = opened
        else:
            bare_forms, context = self._bare_forms(forms), context._replace(closed=opened)
            choose = route_choice.choose_for_users if self._is_users else route_choice.choose
            route = self._answers.get(
                question,
                self._evidence(forms, training),
                lambda: choose(self.bare, bare_forms, context, training),
            )
        if self._is_users and not targets.current().has_lengths_route and _has_loop(route):
            # The export's own check then compares it with the exact route.
            asked, bare_forms = as_it_asks(), self._bare_forms(forms)
            if not (
                isinstance(asked, routes.OwnPadded)
                and disagreements.of_batch(self.bare, bare_forms, ragged=False)
            ):
                return asked or route
        return route

    def opened(self, forms: Forms, context: Context, training: bool | None) -> Opened | str:
        """The route, or why the layer is not opened."""
        call, layer, forms = self.bare, self.call.operation, self._bare_forms(forms)
        if getattr(layer, "takes_ragged", False):
            return "it sets `takes_ragged`"
        if not isinstance(call, calls.ModelCall) and opening.wraps_its_call(layer):
            return "it has a `__call__` of its own"
        graph = opening.look(call, call.specs(forms), training)
        if isinstance(graph, opening.Closed):
            return str(graph)
        question = (
            "opened",
            tuple(forms),
            training,
            targets.is_inference(),
            targets.current().has_lengths_route,
        )
        found = self._answers.get(
            question, graph.fingerprint, lambda: self._planned(graph, forms, context, training)
        )
        if isinstance(found, str):
            return found
        # A subclassed model may mix rows on purpose, as its flat form could. In a layer that is a slip.
        for site in () if isinstance(call, calls.ModelCall) else found.plan.walk():
            if not any(site.known) and (
                reason := site.chooser.why_vectors_may_mix(site.call.training(training))
            ):
                return f"its '{site.operation.name}' may mix rows ({reason})"
        return dataclasses.replace(found, graph=graph)

    def _planned(
        self, graph: opening.Graph, forms: Forms, context: Context, training: bool | None
    ) -> Opened | str:
        call, layer = self.bare, self.call.operation
        if masking := next((own for own in graph.calls if _masks_real_steps(own, graph)), None):
            return f"it gives '{masking.operation.name}' a mask that may hide real steps"
        if reason := self._answers.get(
            "agrees", graph.fingerprint, lambda: disagreements.of_opening(call, forms, graph, training)
        ):
            return reason
        try:
            with keras_names.autocast(layer):
                plan = self._make_plan(graph, forms, training)
                inner = [route for site in plan.walk() if (route := site.expected_route(training))]
        except NoRoute as problem:
            return f"a call inside it has no route ({problem})"
        gains = any(isinstance(own, routes.Own | routes.Twin | Opened) for own in inner)
        if (
            sum(own.is_slow for own in inner) >= _MANY_LOOPS
            and not gains
            and not isinstance(call, calls.ModelCall)
        ):
            with contextlib.suppress(NoRoute):
                if type(route_choice.choose(call, forms, context, training)) in (
                    routes.Lengths,
                    routes.Steps,
                ):
                    return "one loop over the lengths is quicker than one for each of its calls"
        reason = "its `call` runs on symbolic tensors"
        return Opened(call, reason, plan, graph, forms, any(map(_has_loop, inner)))

    def inner_maskers(
        self, forms: Forms, opened: Opened | None, training: bool | None
    ) -> inner_masks.Maskers:
        if self.masks or getattr(self.call.operation, "takes_ragged", False):
            return []
        # An opening has already read the code, and so saves a trace.
        read = opened.graph.fingerprint if opened else evidence.of_trace(inner_masks.trace(self.call))
        return self._answers.get(("maskers", training), read, lambda: inner_masks.needed(self.call, forms))

    def why_vectors_may_mix(self, training: bool | None) -> str | None:
        """For a call on tensors that have one entry for each row, and no steps."""
        call, layer = self.call, self.call.operation
        if (
            isinstance(layer, SequenceLayer)
            or stepwise_calls.keeps_vectors_apart(call)
            or getattr(layer, "takes_ragged", False)
        ):
            return None
        forms = [None] * len(call.inputs)
        training = training and not statistics.normalizers(layer)  # They mix rows on purpose.
        return self._answers.get(
            ("vectors", training, targets.is_inference()),
            self._evidence(forms, training),
            lambda: route_choice.why_rows_may_mix(call, forms, training),
        )

    def _evidence(self, forms: Forms, training: bool | None) -> object:
        layer = self.call.operation
        parts = [layer] if isinstance(layer, _STEP_WRAPPERS) else evidence.parts(layer)
        return evidence.of_call(parts, lambda: self.bare.dense_trial(self._bare_forms(forms), training))

    def _bare_forms(self, forms: Forms) -> list[Form | None]:
        """Those of the inputs of `bare`: a tensor has lengths if it is given a mask."""
        given = dict(zip(map(id, self.call.inputs), forms, strict=True))
        for tensor, mask in self.masks if any(forms) else ():
            ragged = (given[id(tensor)] or given[id(mask)] or Form(False)).ragged
            given[id(tensor)] = given[id(tensor)] or Form(ragged, len(mask.shape) - 1)
        return [given[id(tensor)] for tensor in self.bare.inputs]


def _has_loop(route: routes.Route) -> bool:
    return route.has_loop if isinstance(route, Opened) else route.is_slow


def _written_masks(call: Call) -> list[keras.KerasTensor]:
    """Its masks over steps, other than those that Keras passed on by itself."""
    return [mask for tensor, mask in call.without_masks()[1] if mask is not keras_names.get_mask(tensor)]


def _masks_real_steps(call: Call, graph: opening.Graph) -> bool:
    """The routes take masked steps for padding, and drop them. In Keras, later operations still see them."""

    def finds_padding(mask: keras.KerasTensor) -> bool:
        maker = next((own for own in graph.calls if any(out is mask for out in own.outputs)), None)
        if maker is None or type(maker.operation).__name__ != "NotEqual":
            return False
        return len(maker.inputs) == 1 and "int" in maker.inputs[0].dtype  # As `mask_zero` does.

    layer, has_steps = call.operation, any(None in own.shape[1:] for own in call.outputs)
    is_harmless = isinstance(layer, SequenceLayer) or not (has_steps or calls.is_users(layer))
    return not is_harmless and not all(map(finds_padding, _written_masks(call)))
