"""Runs a model on one chunk of its sequences, with the layers' states passed in and out."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import cast

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import plans, route_choice, routes, running
from varseq_tf.graph.plans import Plan, Site
from varseq_tf.layers.attention import Attention
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.ops import targets
from varseq_tf.ops.aliases import Batch, Nested

# The states of each call that has any, in running order.
States = dict[Site, list[tf.Tensor]]


class _Kind(enum.Enum):
    WHOLE = enum.auto()  # the same for every chunk
    CHUNK = enum.auto()  # the steps of this chunk
    SO_FAR = enum.auto()  # what the whole run would give if the rows ended here


class CannotStream(ValueError):
    pass


class Stepper:
    def __init__(self, stateful: set[Site], inputs: list[_Kind], outputs: list[_Kind]) -> None:
        self._stateful = stateful
        # Which of the flat inputs and outputs come in chunks.
        self.cuts_input, self.cuts_output = (
            [own is _Kind.CHUNK for own in kinds] for kinds in (inputs, outputs)
        )
        self._counts: dict[Site, int] | None = None  # of each call's states; known after the first run

    def __call__(
        self, model: keras.Model, inputs: Nested, states: States | None, around: running.Visit | None = None
    ) -> tuple[Nested, States]:
        """The outputs of one chunk, and the states for the next. `states` is None for the first."""
        new: States = {}
        lasts: list[tuple[Batch, tf.Tensor | None]] = []

        def visit(site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            if site not in self._stateful:
                return proceed()
            last = next((last for output, last in lasts if output is values[0]), None)
            values = running.bare_values(site, values)
            given = dict(zip(map(id, site.bare.inputs), values, strict=True))
            more = {}
            if (initial := site.bare.named_arguments().get("initial_state")) is not None:
                more["initial"] = [given.get(id(t), t) for t in keras.tree.flatten(initial)]
            first = given[id(keras.tree.flatten(site.bare.first_argument)[0])]
            chunk = site.operation._stream(first, states and states.get(site), last, **more)
            lasts.append((keras.tree.flatten(chunk.outputs)[0], chunk.last))
            if chunk.states:
                new[site] = chunk.states
            return chunk.outputs

        def both(site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            inner = functools.partial(visit, site, values, proceed)
            return inner() if around is None else around(site, values, inner)

        with targets.using(dataclasses.replace(targets.current(), keeps_state=False)):
            outputs = running.run(model, inputs, training=False, visit=both)
        self._counts = {site: len(own) for site, own in new.items()}
        return outputs, new

    def keyed(self, model: keras.Model, inputs: Nested, flat: Sequence[tf.Tensor]) -> States:
        """The states of each call, from all of them in running order."""
        if self._counts is None:
            self(model, inputs, None)
        assert self._counts is not None
        if len(flat) != (expected := sum(self._counts.values())):
            raise ValueError(
                f"Expected the {expected} states that the last step returned, got {len(flat)}. "
                "Pass None to start."
            )
        remaining = iter(flat)
        return {site: [next(remaining) for _ in range(count)] for site, count in self._counts.items()}


def stepper(model: keras.Model) -> Stepper:
    """Raises CannotStream unless each call is known to give, chunk by chunk, what it gives whole."""
    plan, stateful = plans.plan_of(model), set[Site]()
    if plan is None or plans.graph_of(model) is None:
        raise CannotStream("Only a functional or built Sequential model can run chunk by chunk.")
    if plan.stepper is None:
        chunked = _chunked(plan, [True] * len(plan.outputs))
        kinds = [
            _Kind.CHUNK if fact and flag else _Kind.WHOLE
            for fact, flag in zip(plan.input_facts, chunked, strict=True)
        ]
        if _Kind.CHUNK not in kinds:
            raise CannotStream(
                "The model has no input of any length. Declare one as keras.Input((None, ...))."
            )
        try:
            outputs = _follow(plan, kinds, stateful)
        except route_choice.NoRoute as problem:
            raise CannotStream(str(problem)) from problem
        plan.stepper = Stepper(stateful, kinds, outputs)
    return cast(Stepper, plan.stepper)


def _chunked(plan: Plan, outputs: Sequence[bool]) -> list[bool]:
    """Which inputs reach those outputs other than as an initial state, a memory or a repeated vector."""
    reached = {id(tensor) for tensor, flag in zip(plan.outputs, outputs, strict=False) if flag}
    for site in reversed(plan.sites):
        flags = [id(tensor) in reached for tensor in site.call.outputs]
        if not any(flags):
            continue
        if site.inner is not None:
            inner = keras_names.match_inputs(plans.graph_of(site.operation), site.call.first_argument)
            reached |= {id(t) for t, flag in zip(inner, _chunked(site.inner, flags), strict=True) if flag}
        else:
            reached |= set(map(id, _main_inputs(site)))
    return [id(tensor) in reached for tensor in plan.inputs]


def _main_inputs(site: Site) -> list[keras.KerasTensor]:
    """Those whose steps the call works through."""
    inputs = site.bare.inputs
    if isinstance(site.operation, Attention):
        return keras.tree.flatten(site.bare.first_argument)[:1]
    has_steps = {id(tensor) for tensor, fact in zip(site.call.inputs, site.known, strict=True) if fact}
    return [tensor for tensor in inputs if id(tensor) in has_steps] or inputs


def _follow(plan: Plan, inputs: Sequence[_Kind], stateful: set[Site]) -> list[_Kind]:
    """The kinds of the outputs. Adds the calls that carry state to `stateful`."""
    kinds = dict(zip(map(id, plan.inputs), inputs, strict=True))
    for site in plan.sites:
        given = [kinds[id(tensor)] for tensor in site.call.inputs]
        if _Kind.CHUNK not in given:
            # Such as a decoder on the repeated final state: it runs whole for each chunk, and keeps nothing.
            outputs = [_Kind.SO_FAR if _Kind.SO_FAR in given else _Kind.WHOLE] * len(site.call.outputs)
        elif site.inner is not None and site.operation.activity_regularizer is None:
            inner = keras_names.match_inputs(plans.graph_of(site.operation), site.call.first_argument)
            outputs = _follow(site.inner, [kinds[id(tensor)] for tensor in inner], stateful)
        else:
            if problem := _problem(site, kinds, stateful):
                raise CannotStream(f"{site.call.title} cannot run chunk by chunk: {problem}.")
            outputs = [_Kind.CHUNK if fact else _Kind.SO_FAR for fact in site.output_facts()]
        kinds |= dict(zip(map(id, site.call.outputs), outputs, strict=True))
    return [kinds[id(tensor)] for tensor in plan.outputs]


def _problem(site: Site, kinds: dict[int, _Kind], stateful: set[Site]) -> str | None:
    layer, main = site.operation, _main_inputs(site)
    if any(kinds[id(tensor)] is _Kind.SO_FAR for tensor in site.call.inputs):
        return "it joins the steps to something that is known only when the row has ended"
    if any(kinds[id(tensor)] is not _Kind.CHUNK for tensor in main):
        return "it joins the steps of a chunk to those of a whole row"
    if not isinstance(layer, SequenceLayer):
        is_stepwise = isinstance(site.expected_route(training=False), routes.Steps)
        return None if is_stepwise else "it may read across steps, and is not one of vs.layers"
    if not layer._can_stream():
        advice = '. A convolution needs padding="causal"' if hasattr(layer, "kernel_size") else ""
        return f"it looks ahead or pools, or does not set `streams`{advice}"
    if isinstance(layer, Attention):
        named = site.bare.named_arguments()
        query, *memory = keras.tree.flatten(
            [named.get(name) for name in ("inputs", "query", "value", "key") if named.get(name) is not None]
        )
        causal, masked = named.get("use_causal_mask"), named.get("attention_mask") is not None
        if all(kinds[id(own)] is _Kind.WHOLE for own in memory) and not (causal or masked or layer._window):
            return None
        if (
            any(own is not query for own in memory)
            or not causal
            or masked
            or named.get("return_attention_scores")
        ):
            return "attention must be to a whole memory, or else causal, to itself and without scores"
    if type(layer)._stream is not SequenceLayer._stream:
        stateful.add(site)
    return None
