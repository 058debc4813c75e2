"""Runs a model on one chunk of its sequences, with the layers' states passed in and out."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, cast

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.batching import evidence
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import plans, route_choice, routes, running, subclassed
from varseq_tf.graph.plans import Plan, Site
from varseq_tf.layers import twins
from varseq_tf.layers.attention import Attention
from varseq_tf.layers.base import Before, SequenceLayer
from varseq_tf.layers.recurrent.layer import Recurring
from varseq_tf.layers.sliding import Windowed

Path = tuple[int, ...]  # of a call in its model
# The states of each call that has any, in running order.
States = dict[Path, list[tf.Tensor]]


class Link(NamedTuple):
    """A call that gets chunks, and is not made of further calls."""

    site: Site
    # For the number of each input that is a chunk: the call that makes it, or () for an input of the model.
    makers: dict[int, Path]


class _Found(NamedTuple):
    """What the calls of a model do in a stream."""

    training: bool
    stateful: dict[Path, keras.Operation]
    whole: set[Path]  # They give the same for every chunk.
    attending: set[Path]  # Their queries come in chunks.
    links: dict[Path, Link]  # in running order


class _Kind(enum.Enum):
    WHOLE = enum.auto()  # the same for every chunk
    CHUNK = enum.auto()  # the steps of this chunk
    SO_FAR = enum.auto()  # what the whole run would give if the rows ended here


class _Flow(NamedTuple):
    """One tensor of a stream."""

    kind: _Kind
    maker: Path = ()


class CannotStream(ValueError):
    pass


class Stepper:
    def __init__(
        self, found: _Found, plan: Plan, inputs: list[_Kind], outputs: list[_Kind], like: Nested
    ) -> None:
        self._training, self.stateful, self.whole, self.attending, self.links = found
        self._like = like
        self.moves_output = [bool(own and own.moved) for own in plan.output_facts]
        # Which of the flat inputs and outputs come in chunks.
        self.cuts_input, self.cuts_output = (
            [own is _Kind.CHUNK for own in kinds] for kinds in (inputs, outputs)
        )
        self.specs: dict[Path, list[tf.TensorSpec]] | None = None  # of the states; known after the first run

    def __call__(
        self, model: keras.Model, inputs: Nested, states: States | None, around: running.Visit | None = None
    ) -> tuple[Nested, States]:
        """The outputs of one chunk, and the states for the next. `states` is None for the first."""
        new: States = {}
        lasts: list[tuple[Batch, tf.Tensor | None]] = []

        def visit(site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            if (path := site.place.path) not in self.stateful:
                return proceed()
            last = next((last for output, last in lasts if output is values[0]), None)
            named = site.bare.named_arguments(running.bare_values(site, values))
            initial = None if (given := named.get("initial_state")) is None else keras.tree.flatten(given)
            layer, first = cast(SequenceLayer, as_ours(site)), next(iter(named.values()))
            first = first if isinstance(layer, Recurring) else keras.tree.flatten(first)[0]
            training = bool(site.call.training(self._training))
            before = Before((states or {}).get(path), last, training, initial, named.get("reset"))
            chunk = layer._stream(first, before)
            lasts.append((keras.tree.flatten(chunk.outputs)[0], chunk.last))
            if chunk.states:
                new[path] = chunk.states
            return chunk.outputs

        def both(site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
            inner = functools.partial(visit, site, values, proceed)
            return inner() if around is None else around(site, values, inner)

        with _streaming(self._training):
            outputs = running.run(model, inputs, training=self._training, visit=both, like=self._like)
        if around is None:
            self.specs = {
                path: [tf.TensorSpec(state.shape, state.dtype) for state in own] for path, own in new.items()
            }
        return outputs, new

    def keyed(self, model: keras.Model, inputs: Nested, flat: Sequence[tf.Tensor]) -> States:
        """The states of each call, from all of them in running order."""
        if self.specs is None:
            self(model, inputs, None)
        assert self.specs is not None
        if len(flat) != (expected := sum(map(len, self.specs.values()))):
            raise ValueError(
                f"Expected the {expected} states that the last step returned, got {len(flat)}. "
                "Pass None to start."
            )
        remaining = iter(flat)
        return {path: [_fitted(next(remaining), spec) for spec in own] for path, own in self.specs.items()}


def _fitted(state: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """As nested lists, a state with no numbers has lost the axes after its empty one."""
    if (rank := state.shape.rank) is None or rank == spec.shape.rank:
        return state
    if rank > spec.shape.rank or (not rank or state.shape[-1] not in (0, None)):
        raise ValueError(
            f"Expected a state with {spec.shape.rank} axes, got one of shape {state.shape}. Pass the states "
            "as the last step returned them, in their order."
        )
    return tf.reshape(state, [*tf.unstack(tf.shape(state)), *(size or 0 for size in spec.shape[rank:])])


def _streaming(training: bool) -> AbstractContextManager[None]:
    return targets.using(
        dataclasses.replace(targets.current(), keeps_state=False, streaming=True, learning=training)
    )


def stepper_for(model: keras.Model, inputs: Nested, training: bool = False) -> Stepper:
    try:
        return stepper(model, inputs, training=training)
    except CannotStream:
        if not subclassed.is_subclassed(model):
            raise
        # It declares no inputs. A dense one beside a ragged one may be a chunk, as a decoder's tokens are.
        return stepper(model, inputs, subclassed.as_streamed(inputs), training)


def stepper(
    model: keras.Model, inputs: Nested = None, like: Nested = None, training: bool = False
) -> Stepper:
    """Raises CannotStream unless each call is known to give, chunk by chunk, what it gives whole.

    A subclassed model needs `inputs`. `like` is as for `subclassed.site_for`.
    """
    with _streaming(training):
        plan, count = _plan(model, inputs, like, training)
        before = None if training else cast(Stepper | None, plan.stepper)
        if before and not any(
            evidence.has_users_code(site.operation) and as_ours(site) is None for site in plan.walk()
        ):
            return before
        kinds = [
            _Kind.CHUNK if fact and flag else _Kind.WHOLE
            for fact, flag in zip(
                plan.input_facts, _chunked(plan, [True] * len(plan.outputs), training), strict=True
            )
        ]
        if _Kind.CHUNK not in kinds:
            raise CannotStream(
                "The model has no input of any length. Declare one as keras.Input((None, ...))."
            )
        found = _Found(training, {}, set(), set(), {})
        try:
            outputs = [own.kind for own in _follow(plan, list(map(_Flow, kinds)), found)]
        except route_choice.NoRoute as problem:
            raise CannotStream(str(problem)) from problem
    new = Stepper(found, plan, kinds[:count], outputs, like)
    new.specs = before.specs if before and before.stateful == new.stateful else None
    plan.stepper = plan.stepper if training else new
    return new


def _plan(model: keras.Model, inputs: Nested, like: Nested, training: bool) -> tuple[Plan, int]:
    """With the number of its inputs that are the model's."""
    if plans.graph_of(model) is not None:
        return (plan := plans.required(model)), len(plan.inputs)
    if not subclassed.is_subclassed(model):
        raise CannotStream(
            "Only a vs.Model, or a functional or built Sequential model, can run chunk by chunk. Subclass "
            "vs.Model, or begin a vs.Sequential with a keras.Input."
        )
    site, values = subclassed.site_for(model, (inputs,), {}, like=like)
    if inside := site.inside(training):
        return inside[0], len(values)
    reason = site.chooser.opened(site.forms, route_choice.Context(), training)
    raise CannotStream(f"{site.call.title} cannot run chunk by chunk: it is not opened, since {reason}.")


def as_ours(site: Site) -> SequenceLayer | None:
    layer = site.operation
    return layer if isinstance(layer, SequenceLayer) else twins.of(layer) if twins.has_twin(layer) else None


def _chunked(plan: Plan, outputs: Sequence[bool], training: bool) -> list[bool]:
    """Which inputs reach those outputs other than as an initial state, a memory or a repeated vector."""
    reached = {id(tensor) for tensor, flag in zip(plan.outputs, outputs, strict=False) if flag}
    for site in reversed(plan.sites):
        flags = [id(tensor) in reached for tensor in site.call.outputs]
        if not any(flags):
            continue
        if inside := site.inside(training):
            inner, given = inside
            reached |= {
                id(t) for t, flag in zip(given, _chunked(inner, flags, training), strict=False) if flag
            }
        else:
            reached |= set(map(id, _main_inputs(site)))
    return [id(tensor) in reached for tensor in plan.inputs]


def _main_inputs(site: Site) -> list[keras.KerasTensor]:
    """Those whose steps the call works through."""
    inputs = site.bare.inputs
    if isinstance(as_ours(site), Attention):
        return keras.tree.flatten(site.bare.first_argument)[:1]
    has_steps = {id(tensor) for tensor, fact in zip(site.call.inputs, site.known, strict=True) if fact}
    return [tensor for tensor in inputs if id(tensor) in has_steps] or inputs


def _follow(plan: Plan, inputs: Sequence[_Flow], found: _Found) -> list[_Flow]:
    """The plan's outputs. Adds the calls to `found`."""
    flows = dict(zip(map(id, plan.inputs), inputs, strict=True))
    for site in plan.sites:
        path, given = site.place.path, [flows[id(tensor)] for tensor in site.call.inputs]
        kinds = {id(tensor): own.kind for tensor, own in zip(site.call.inputs, given, strict=True)}
        if _Kind.CHUNK not in kinds.values():
            # Such as a decoder on the repeated final state: it runs whole for each chunk, and keeps nothing.
            kind = _Kind.SO_FAR if _Kind.SO_FAR in kinds.values() else _Kind.WHOLE
            outputs = [_Flow(kind)] * len(site.call.outputs)
            if kind is _Kind.WHOLE:
                found.whole.add(path)
        elif (inside := site.inside(found.training)) and not (
            site.inner and site.operation.activity_regularizer
        ):
            inner, tensors = inside
            weights = [_Flow(_Kind.WHOLE)] * (len(inner.inputs) - len(tensors))
            outputs = _follow(inner, [flows[id(tensor)] for tensor in tensors] + weights, found)
        else:
            if problem := _problem(site, kinds, found):
                raise CannotStream(f"{site.call.title} cannot run chunk by chunk: {problem}.")
            outputs = [_Flow(_Kind.CHUNK if fact else _Kind.SO_FAR, path) for fact in site.facts]
            makers = {number: own.maker for number, own in enumerate(given) if own.kind is _Kind.CHUNK}
            found.links[path] = Link(site, makers)
        flows |= dict(zip(map(id, site.call.outputs), outputs, strict=False))
    return [flows[id(tensor)] for tensor in plan.outputs if tensor is not None]


def _problem(site: Site, kinds: dict[int, _Kind], found: _Found) -> str | None:
    layer, main = as_ours(site), _main_inputs(site)
    if any(kinds[id(tensor)] is _Kind.SO_FAR for tensor in site.call.inputs):
        return "it joins the steps to something that is known only when the row has ended"
    if any(kinds[id(tensor)] is not _Kind.CHUNK for tensor in main):
        return "it joins the steps of a chunk to those of a whole row"
    route = site.expected_route(found.training)
    if layer is None or not (layer is site.operation or isinstance(route, routes.Twin)):
        taken = f"it takes the {route.name} route, because {route.reason}" if route else "it has no route"
        return None if isinstance(route, routes.Steps) else taken
    if not layer._can_stream():
        advice = '. Its padding must be "causal" or "valid"' if isinstance(layer, Windowed) else ""
        return f"it looks ahead or pools whole rows, or does not set `streams`{advice}"
    if isinstance(layer, Attention):
        found.attending.add(site.place.path)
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
            return (
                "attention must have no `attention_mask`, and be to a whole memory, or else causal, "
                "to itself and without scores"
            )
    if type(layer)._stream is not SequenceLayer._stream:
        found.stateful[site.place.path] = site.operation
    return None
