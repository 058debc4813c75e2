"""The one walk over a model's graph. Running, streaming, exporting and inspecting all read its result."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.data import declarations
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.flat.by_length import Recipe
from varseq_tf.graph import calls, inner_masks, opening, products, route_choice, routes
from varseq_tf.graph.calls import Call, Form, Forms
from varseq_tf.graph.chooser import Chooser, Opened
from varseq_tf.layers import PerSequence, TimeDistributed, ToPadded, ToRagged, time_distributed, twins
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.layers.sliding import Windowed
from varseq_tf.layers.transcription import CtcDecode

_TAKE_IDS = (keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.Hashing)
_loading = contextvars.ContextVar("loading", default=False)


class Routed:
    """Marks a model whose `call` follows its plan. A subclass that has its own `call` is a user's layer."""

    call: Callable[..., Nested]


class Known(NamedTuple):
    """What the graph says of one sequence tensor before there is any data."""

    form: Form
    certain: bool  # If not, it has lengths only when the caller gives the model some.
    moved: bool = False  # Its steps may have left the places that they had in the model's input.
    nested: bool = False  # Its steps are sequences of different lengths.


class Place(NamedTuple):
    """Where a call or a plan is in its model."""

    warned: set[object]  # what the model has already warned of
    path: tuple[int, ...] = ()  # The same for each opening of a layer, though that may make new sites.
    training: bool | None = True  # the mode for which the facts of its tensors are worked out
    tolerant: bool = False  # A saved model must open even if it holds a call that no route can serve.


def graph_of(layer: keras.Operation) -> keras.Model | None:
    """The functional model that a layer is, or None if it is something else or runs a `call` of its own."""
    owner = next((own for own in type(layer).__mro__ if "call" in vars(own)), object)
    is_plain = keras_names.is_builtin(owner) or Routed in owner.__bases__
    return keras_names.graph_of(layer) if is_plain and isinstance(layer, keras.Model) else None


class Site:
    """One call in a plan, and what is known of its tensors."""

    def __init__(self, call: Call, place: Place) -> None:
        self.call, self.operation, self.place = call, call.operation, place
        self.known: list[Known | None] = []  # for each input
        self.chooser = Chooser(call, self._plan_inside)
        self.bare, self.masks = self.chooser.bare, self.chooser.masks
        self.facts: list[Known | None] = []  # for each output
        self.readers: list[Site] = []
        self.inner: Plan | None = None  # of a nested model
        self.wrapped: Site | None = None  # of the layer to which TimeDistributed gives inner sequences
        self._needs_width: bool | None = None

    def learn(self, known: Sequence[Known | None]) -> None:
        self.known, call = list(known), self.call
        if (graph := graph_of(self.operation)) is not None:
            given = {id(tensor): own for tensor, own in zip(call.inputs, known, strict=True)}
            inputs = keras_names.match_inputs(graph, call.first_argument)
            # A Sequential keeps the sizes of its first batch. If they are too narrow, it is opened.
            pairs = zip(inputs, graph.inputs, strict=False)
            is_narrow = any(
                None in a.shape[1:2] and None not in b.shape[1:2] for a, b in pairs if a is not None
            )
            if not (is_narrow and isinstance(self.operation, keras.Sequential)):
                self.inner = Plan.of_model(graph, [given.get(id(tensor)) for tensor in inputs], self.place)
        elif isinstance(layer := self.operation, TimeDistributed) and type(layer).call is SequenceLayer.call:
            step, outer = time_distributed.step_spec(call.inputs[0]), known[0]
            inner = None
            if outer and outer.form.depth > 1:
                form = Form(outer.form.ragged, outer.form.depth - 1)
                inner = Known(form, outer.certain, nested=form.depth > 1)
            self.wrapped = Site(
                Call(self.operation.layer, [step], {}), self.place._replace(path=(*self.place.path, 0))
            )
            self.wrapped.learn([inner])

    def _plan_inside(self, graph: opening.Graph, forms: Forms, training: bool | None) -> "Plan":
        given = dict(zip(map(id, self.call.inputs), self.known, strict=True))
        facts = [
            (given[id(tensor)] or Known(form, True))._replace(form=form) if form else given[id(tensor)]
            for tensor, form in zip(self.bare.inputs, forms, strict=True)
        ]
        place = self.place._replace(training=training, tolerant=False)
        made = products.without_transposes(graph.calls, graph.outputs)
        return Plan(graph.inputs, made, graph.outputs, facts + [None] * len(graph.tensors), place)

    @functools.cached_property
    def holds_masker(self) -> bool:
        """Whether this is a user's layer in which sequences may get a mask, though its inputs have none."""
        is_block = self.chooser.can_open and self.inner is None
        return is_block and any(map(calls.makes_mask, keras_names.all_layers(self.operation)[1:]))

    def opened(self, forms: Forms, training: bool | None) -> Opened | None:
        """The route of a layer that `holds_masker`, for inputs that have no lengths."""
        route = self.chooser.opened(forms, self._context, training)
        return route if isinstance(route, Opened) else None

    def unpadded(
        self, training: bool | None, opened: Opened | None
    ) -> tuple[routes.Route, inner_masks.Maskers] | None:
        """For such a layer, if it would read its padding: a route, and the layers that mask its inputs."""
        # An opening shows it a width that is fixed, which it may take for the length of its rows.
        has_width = any(own.shape[1:2] not in ((), (None,)) for own in self.call.inputs)
        if opened and not has_width:
            return None
        if not (maskers := self.chooser.inner_maskers(self.forms, opened, training)):
            return None
        forms = [own and Form(False) for own in maskers]
        closed = self.chooser.opened(forms, self._context, training)
        if self.is_fixed(forms) or (opened and isinstance(closed, Opened)):
            return None
        # Nothing tells which steps of an input with no mask are real.
        if all(new or not old for new, old in zip(forms, self.forms, strict=True)):
            with contextlib.suppress(route_choice.NoRoute):
                if not isinstance(route := self.route(forms, training), routes.Own):
                    return route, maskers
        reason = closed if isinstance(closed, str) else "one of its inputs has no mask"
        return route_choice.reading_padding(self.call, reason), [None] * len(forms)

    def inside(self, training: bool | None) -> tuple["Plan", list[keras.KerasTensor]] | None:
        """The plan of a nested model or an opened layer, and this call's tensors for its first inputs."""
        if self.inner is not None:
            return self.inner, keras_names.match_inputs(self.inner.graph, self.call.first_argument)
        with contextlib.suppress(route_choice.NoRoute):
            if self.chooser.can_open and isinstance(route := self.expected_route(training), Opened):
                return route.plan, self.bare.inputs
        return None

    @functools.cached_property
    def first_inside(self) -> "Plan | None":
        """As it was when the model was made. It tells what the model takes and gives, and runs nothing."""
        return (self.inside(self.place.training) or [None])[0]

    def walk(self) -> Iterator["Site"]:
        if self.inner is not None and not self.is_fixed(self.forms):
            yield from self.inner.walk()
            return
        yield self
        if self.wrapped is not None and any(self.wrapped.known):
            yield from self.wrapped.walk()

    @functools.cached_property
    def marks_its_own_padding(self) -> bool:
        """Whether this is a user's layer whose `compute_mask` finds the padding in its own input."""
        layer, inputs = self.operation, self.call.inputs
        if not (self.chooser.can_open and calls.is_users(layer)) or calls.takes_mask(layer) or self.inner:
            return False
        if (
            len(inputs) != 1
            or inputs[0].shape[1:2] != (None,)
            or keras_names.is_builtin(type(layer).compute_mask)
        ):
            return False
        spec = tracing.Spec(inputs[0].shape, inputs[0].dtype)
        trial = tracing.run(lambda values: layer.compute_mask(values[0], None), [spec], layer)
        finds_steps = isinstance(mask := getattr(trial, "outputs", None), tf.Tensor) and mask.shape.rank == 2
        return finds_steps and self.forms == (Form(False),) and self._route is not None

    def maskers(self) -> list[keras.Layer]:
        """The layers that make a mask from the first input as it is."""
        if calls.makes_mask(self.operation) or self.marks_its_own_padding:
            return [self.operation]
        inner = self.first_inside
        return [layer for site in inner.readers(inner.inputs[0]) for layer in site.maskers()] if inner else []

    def id_readers(self) -> Sequence[keras.Layer]:
        """The layers that need the first input to hold whole numbers."""
        if self.first_inside is not None:
            return self.first_inside.declared[0].id_readers
        if isinstance(self.operation, ToPadded | ToRagged):
            return [layer for site in self.readers for layer in site.id_readers()]
        if self.wrapped is not None:
            return self.wrapped.id_readers()
        return [self.operation] if isinstance(self.operation, _TAKE_IDS) else []

    def warn_once(self, route: routes.Route) -> None:
        if route.warning and (key := (self.place.path, type(route))) not in self.place.warned:
            self.place.warned.add(key)
            warnings.warn(route.warning, stacklevel=2)

    @property
    def forms(self) -> tuple[Form | None, ...]:
        return tuple(own and own.form for own in self.known)

    @property
    def _context(self) -> route_choice.Context:
        known = [own for own in self.known if own]
        return route_choice.Context(
            for_masks=not any(own.form.ragged for own in known),
            moved=any(own.moved for own in known),
            nested=any(own.nested for own in known),
        )

    def route(self, forms: Forms, training: bool | None) -> routes.Route:
        """The route for inputs of these forms, of which at least one has lengths."""
        try:
            return self.chooser.route(forms, self._context, training, is_fixed=self.is_fixed(forms))
        except route_choice.NoRoute as problem:
            if not self.place.tolerant:
                raise
            warning = f"{problem} The model was loaded, so it runs as it did when it was saved."
            return routes.Own(
                self.call, "it has no safe route, and the model was loaded from a file", warning=warning
            )

    def is_fixed(self, forms: Sequence[Form | None]) -> bool:
        """Whether the call is on padded rows of a declared width that it, or a later call, depends on."""
        width = route_choice.fixed_width(self.call, forms)
        is_own = isinstance(self.operation, SequenceLayer) or getattr(self.operation, "takes_ragged", False)
        return width is not None and not is_own and self._depends_on(width)

    def _depends_on(self, width: int) -> bool:
        if self._needs_width is None:
            stepwise = [t for t in self.call.outputs if len(t.shape) > 2 or t.shape[1:] == (width,)]
            if isinstance(self.operation, keras.layers.RNN | keras.layers.Bidirectional | SequenceLayer):
                stepwise = [tensor for tensor in stepwise if len(tensor.shape) > 2]
            self._needs_width = route_choice.needs_its_width(self.call, width) or any(
                site._depends_on(tensor.shape[1])
                for tensor in stepwise
                for site in self.readers
                if tensor.shape[1] is not None and any(own is tensor for own in site.call.inputs)
            )
        return self._needs_width

    def expected_route(self, training: bool | None = True) -> routes.Route | None:
        """The route for the input that the model declares. None if the call is on no sequence."""
        training = self.call.training(training)
        if any(self.known):
            return self.route(self.forms, training)
        return self.opened(self.forms, training) if self.holds_masker else None

    def recipe(self) -> Recipe | None:
        """For one dense row, if a row that is too short must be kept from the call."""
        route = self.expected_route(training=False)
        if isinstance(route, routes.Flat):
            return route_choice.recipe_for(self.bare, self.forms, False)
        return getattr(route, "recipe", None)

    def output_facts(self) -> list[Known | None]:
        layer, outputs = self.operation, self.call.outputs
        if self.first_inside is not None and not self.marks_its_own_padding:
            return self.first_inside.output_facts
        known = [own for own in self.known if own]
        if isinstance(layer, keras.layers.TextVectorization) and layer.get_config().get("ragged"):
            return [Known(Form(True), True)]
        if calls.makes_mask(layer) and len(outputs[0].shape) > 2:
            form = known[0].form if known and known[0].form.ragged else Form(False, len(outputs[0].shape) - 2)
            return [(known[0] if known else Known(form, True))._replace(form=form, certain=True)]
        if not known and not isinstance(layer, ToRagged | CtcDecode):
            return [None] * len(outputs)
        certain = any(own.certain for own in known) or isinstance(layer, ToRagged | CtcDecode)
        ragged = isinstance(layer, ToRagged | CtcDecode) or (
            known[0].form.ragged and not isinstance(layer, ToPadded)
        )
        moved = any(own.moved for own in known) or self._moves_steps()
        has_lengths = [True] * len(outputs)
        if ragged and calls.is_users(layer) and type(self._route) in (routes.Own, routes.OwnRagged):
            trial = self.call.trial(self.call.specs(self.forms, ragged=True), False)
            if not isinstance(trial, Exception):
                has_lengths = list(map(sequences.has_lengths, keras.tree.flatten(trial.outputs)))
        width = route_choice.fixed_width(self.call, self.forms)

        def fact(tensor: keras.KerasTensor, has_lengths: bool) -> Known | None:
            if not has_lengths or not (None in tensor.shape[1:] or (width and len(tensor.shape) > 2)):
                return None
            depth = sequences.ragged_rank(tensor.shape)
            nested = depth > 1 and any(own.nested for own in known)
            # On padded rows too, attention scores [rows, steps, steps] and the like come out ragged.
            is_table = depth > 1 and not nested and certain and all(own.form.depth == 1 for own in known[:1])
            return Known(
                Form(ragged or is_table, depth if ragged or nested or is_table else 1), certain, moved, nested
            )

        return list(map(fact, outputs, has_lengths))

    def _moves_steps(self) -> bool:
        layer = self.operation
        if not isinstance(layer, SequenceLayer):
            if not isinstance(self._route, routes.Twin):
                return not isinstance(self._route, routes.Steps | routes.FixedWidth)
            layer = twins.of(layer)
        own = type(layer).call_flat is not SequenceLayer.call_flat
        changes = isinstance(layer, Windowed) and not layer._keeps_lengths
        return own or changes or isinstance(layer, ToRagged | CtcDecode | PerSequence)

    @functools.cached_property
    def _route(self) -> routes.Route | None:
        """The first that was expected, for the facts."""
        with contextlib.suppress(route_choice.NoRoute):
            return self.expected_route(self.place.training)
        return None


class Plan:
    """The calls of a functional model or an opened layer in running order, and what its tensors are."""

    graph: keras.Function  # of a model
    structure: Nested  # its `declared`, as it takes its inputs

    def __init__(
        self,
        inputs: Sequence[keras.KerasTensor],
        made: Sequence[Call],
        outputs: Nested,
        input_facts: Sequence[Known | None],
        place: Place,
    ) -> None:
        self.inputs, self.outputs, self.input_facts = (
            list(inputs),
            keras.tree.flatten(outputs),
            list(input_facts),
        )
        self.stepper: Any = None  # made by `chunked` when it is first needed
        self.takes_ragged: bool | None = None  # whether it runs on ragged input with no routes; set lazily
        self.sites = [
            Site(call, place._replace(path=(*place.path, index))) for index, call in enumerate(made)
        ]
        makers = {id(tensor): site for site in self.sites for tensor in site.call.outputs}
        for site in self.sites:
            for tensor in site.call.inputs:
                if maker := makers.get(id(tensor)):
                    maker.readers.append(site)
        facts = dict(zip(map(id, self.inputs), input_facts, strict=False))
        for site in self.sites:
            site.learn([facts.get(id(tensor)) for tensor in site.call.inputs])
            site.facts = site.output_facts()
            facts |= dict(zip(map(id, site.call.outputs), site.facts, strict=False))
        self.output_facts = [facts.get(id(tensor)) for tensor in self.outputs]
        self.declared = [
            declarations.Declared(
                tensor,
                [own for site in sites for own in site.id_readers()],
                any(site.maskers() for site in sites),
            )
            for tensor, sites in zip(self.inputs, map(self.readers, self.inputs), strict=True)
        ]

    @classmethod
    def of_model(cls, graph: keras.Function, input_facts: Sequence[Known | None], place: Place) -> "Plan":
        made = [Call(own.operation, own.args, own.kwargs, own.outputs) for own in keras_names.calls(graph)]
        plan = cls(graph.inputs, made, graph.outputs, input_facts, place)
        plan.graph, plan.structure = graph, keras.tree.pack_sequence_as(graph.input, plan.declared)
        return plan

    def readers(self, tensor: keras.KerasTensor) -> list[Site]:
        return [site for site in self.sites if site.call.inputs and site.call.inputs[0] is tensor]

    def walk(self) -> Iterator[Site]:
        """Every call in running order, with those of nested models in place of the models."""
        for site in self.sites:
            yield from site.walk()

    def sources(self, tensor: keras.KerasTensor) -> list[Site]:
        """The calls from which a tensor comes, those inside nested models included."""
        found, wanted = [], {id(tensor)}
        for site in reversed(self.sites):
            indices = [index for index, output in enumerate(site.call.outputs) if id(output) in wanted]
            if indices:
                wanted.update(map(id, site.call.inputs))
                inner = site.first_inside
                found += (
                    [own for i in indices for own in inner.sources(inner.outputs[i])] if inner else [site]
                )
        return found

    def check(self) -> None:
        """Raises at a call that no route can serve, and warns of those that are slow or trusted."""
        for site in self.walk():
            if any(own and own.certain for own in site.known) and (route := site.expected_route()):
                site.warn_once(route)
                if isinstance(route, Opened):
                    route.plan.check()


def plan_of(model: keras.Layer) -> Plan | None:
    """None for a model that has no graph: one that is subclassed, or not yet built."""
    if (graph := keras_names.graph_of(model)) is None:
        return None
    if "_varseq_plan" not in vars(graph):
        plan = Plan.of_model(graph, list(map(_declared, graph.inputs)), Place(set(), tolerant=_loading.get()))
        object.__setattr__(graph, "_varseq_plan", plan)  # untracked: it is no state to save
    return cast(Plan, graph._varseq_plan)


def required(model: keras.Layer) -> Plan:
    """As `plan_of`, for a model that is known to have a graph."""
    return cast(Plan, plan_of(model))


def _declared(tensor: keras.KerasTensor) -> Known | None:
    if not declarations.is_sequence(tensor):
        return None
    depth = sequences.ragged_rank(tensor.shape) if tensor.ragged else 1
    return Known(Form(bool(tensor.ragged), depth), bool(tensor.ragged), nested=depth > 1)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Plans that are made inside are `tolerant`."""
    token = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(token)
