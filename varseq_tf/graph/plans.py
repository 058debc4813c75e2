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
from varseq_tf.data import declarations
from varseq_tf.graph import route_choice, routes
from varseq_tf.graph.calls import Call, Form
from varseq_tf.layers import PerSequence, TimeDistributed, ToPadded, ToRagged, time_distributed
from varseq_tf.layers.base import SequenceLayer
from varseq_tf.layers.sliding import Windowed
from varseq_tf.ops import sequences, tracing
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.by_length import Recipe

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


def graph_of(layer: keras.Operation) -> keras.Model | None:
    """The functional model that a layer is, or None if it is something else or runs a `call` of its own."""
    owner = next((own for own in type(layer).__mro__ if "call" in vars(own)), object)
    is_plain = keras_names.is_builtin(owner) or Routed in owner.__bases__
    return keras_names.graph_of(layer) if is_plain and isinstance(layer, keras.Model) else None


class Site:
    """One call in a plan, and the routes that have been chosen for it."""

    def __init__(self, call: Call, *, tolerant: bool = False) -> None:
        self.call, self.operation, self.tolerant = call, call.operation, tolerant
        self.known: list[Known | None] = []  # for each input
        self.bare, self.masks = call.without_masks()
        self.readers: list[Site] = []
        self.uses_second_output = self.has_warned = False
        self.inner: Plan | None = None  # of a nested model
        self.wrapped: Site | None = None  # of the layer to which TimeDistributed gives inner sequences
        self._routes: dict[tuple[tuple[Form | None, ...], bool | None, bool | None], routes.Route] = {}
        self._needs_width: bool | None = None

    def learn(self, known: Sequence[Known | None]) -> None:
        self.known, call, tolerant = list(known), self.call, self.tolerant
        if (graph := graph_of(self.operation)) is not None:
            given = {id(tensor): own for tensor, own in zip(call.inputs, known, strict=True)}
            inputs = keras_names.match_inputs(graph, call.first_argument)
            self.inner = Plan(graph, [given.get(id(tensor)) for tensor in inputs], tolerant=tolerant)
        elif isinstance(layer := self.operation, TimeDistributed) and type(layer).call is SequenceLayer.call:
            step, outer = time_distributed.step_spec(call.inputs[0]), known[0]
            inner = None
            if outer and outer.form.depth > 1:
                form = Form(outer.form.ragged, outer.form.depth - 1)
                inner = Known(form, outer.certain, nested=form.depth > 1)
            self.wrapped = Site(Call(self.operation.layer, [step], {}), tolerant=tolerant)
            self.wrapped.learn([inner])

    def walk(self) -> Iterator["Site"]:
        if self.inner is not None and not self.is_fixed(self.forms):
            yield from self.inner.walk()
            return
        yield self
        if self.wrapped is not None and any(self.wrapped.known):
            yield from self.wrapped.walk()

    def makes_mask(self) -> bool:
        layer = self.operation
        return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False) is True

    @functools.cached_property
    def marks_its_own_padding(self) -> bool:
        """Whether this is a user's layer whose `compute_mask` finds the padding in its own input."""
        layer, inputs = self.operation, self.call.inputs
        if not route_choice.is_users(layer) or route_choice.takes_mask(layer) or self.inner:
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
        return finds_steps and self.forms == (Form(False),) and self._route_if_any() is not None

    def maskers(self) -> list[keras.Layer]:
        """The layers that make a mask from the first input as it is."""
        if self.inner is not None:
            return [layer for site in self.inner.readers(self.inner.inputs[0]) for layer in site.maskers()]
        return [self.operation] if self.makes_mask() or self.marks_its_own_padding else []

    def id_readers(self) -> Sequence[keras.Layer]:
        """The layers that need the first input to hold whole numbers."""
        if self.inner is not None:
            return self.inner.declared[0].id_readers
        if isinstance(self.operation, ToPadded | ToRagged):
            return [layer for site in self.readers for layer in site.id_readers()]
        if self.wrapped is not None:
            return self.wrapped.id_readers()
        return [self.operation] if isinstance(self.operation, _TAKE_IDS) else []

    def warn_if_slow(self, route: routes.Route) -> None:
        if isinstance(route, routes.Lengths | routes.Masked) and not self.has_warned:
            self.has_warned = True
            if faster := route_choice.faster_layer(route.call):
                how = "once for each length in a batch" if isinstance(route, routes.Lengths) else "on padding"
                warnings.warn(
                    f"{route.call.title} is exact but slow: it runs {how}. {faster} is faster.", stacklevel=2
                )

    @property
    def forms(self) -> tuple[Form | None, ...]:
        return tuple(own and own.form for own in self.known)

    def route(self, forms: tuple[Form | None, ...], training: bool | None) -> routes.Route:
        """The route for inputs of these forms, of which at least one has lengths."""
        key = (forms, training, getattr(self.operation, "trainable", None))
        if key not in self._routes:
            self._routes[key] = self._choose(forms, training)
        return self._routes[key]

    def _choose(self, forms: tuple[Form | None, ...], training: bool | None) -> routes.Route:
        known = [own for own in self.known if own]
        context = route_choice.Context(
            for_masks=not any(own.form.ragged for own in known),
            moved=any(own.moved for own in known),
            nested=any(own.nested for own in known),
            uses_second_output=self.uses_second_output,
        )
        if route := route_choice.own_route(self.call, forms, context, training):
            return route
        if self.is_fixed(forms):
            return routes.FixedWidth(self.call, "the model needs rows of one fixed length, padding included")
        given = {id(tensor): form for tensor, form in zip(self.call.inputs, forms, strict=True)}
        for tensor, mask in self.masks:
            ragged = (given[id(tensor)] or given[id(mask)] or Form(False)).ragged
            given[id(tensor)] = given[id(tensor)] or Form(ragged, len(mask.shape) - 1)
        try:
            return route_choice.other_route(
                self.bare, [given[id(t)] for t in self.bare.inputs], context, training
            )
        except route_choice.NoRoute as problem:
            if not self.tolerant:
                raise
            warnings.warn(
                f"{problem} The model was loaded, so it runs as it did when it was saved.", stacklevel=2
            )
            return routes.Own(self.call, "it has no safe route, and the model was loaded from a file")

    def is_fixed(self, forms: Sequence[Form | None]) -> bool:
        """Whether the call is on padded rows of a declared width that it, or a later call, depends on."""
        width = route_choice.fixed_width(self.call, forms)
        return width is not None and self._depends_on(width)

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

    def expected_route(self, training: bool = True) -> routes.Route | None:
        """The route for the input that the model declares. None if the call is on no sequence."""
        return self.route(self.forms, self.call.training(training)) if any(self.known) else None

    def recipe(self) -> Recipe | None:
        """That of the expected route in inference, if it is the lengths route."""
        return getattr(self.expected_route(training=False), "recipe", None)

    def output_facts(self) -> list[Known | None]:
        layer, outputs = self.operation, self.call.outputs
        if self.inner is not None:
            return self.inner.output_facts
        known = [own for own in self.known if own]
        if isinstance(layer, keras.layers.TextVectorization) and layer.get_config().get("ragged"):
            return [Known(Form(True), True)]
        if self.makes_mask() and len(outputs[0].shape) > 2:
            form = known[0].form if known and known[0].form.ragged else Form(False, len(outputs[0].shape) - 2)
            return [(known[0] if known else Known(form, True))._replace(form=form, certain=True)]
        if not known and not isinstance(layer, ToRagged):
            return [None] * len(outputs)
        certain = any(own.certain for own in known) or isinstance(layer, ToRagged)
        ragged = isinstance(layer, ToRagged) or (known[0].form.ragged and not isinstance(layer, ToPadded))
        moved = any(own.moved for own in known) or self._moves_steps()
        has_lengths = [True] * len(outputs)
        if ragged and route_choice.is_users(layer) and type(self._route_if_any()) is routes.Own:
            trial = route_choice.trial(self.call, self.forms, False, ragged=True)
            if not isinstance(trial, Exception):
                has_lengths = list(map(sequences.has_lengths, keras.tree.flatten(trial.outputs)))
        width = route_choice.fixed_width(self.call, self.forms)

        def fact(tensor: keras.KerasTensor, has_lengths: bool) -> Known | None:
            if not has_lengths or not (None in tensor.shape[1:] or (width and len(tensor.shape) > 2)):
                return None
            depth = sequences.ragged_rank(tensor.shape)
            nested = depth > 1 and any(own.nested for own in known)
            # On padded rows too, attention scores [rows, steps, steps] and the like come out ragged.
            is_table = depth > 1 and not nested and certain and known[0].form.depth == 1
            return Known(
                Form(ragged or is_table, depth if ragged or nested or is_table else 1), certain, moved, nested
            )

        return list(map(fact, outputs, has_lengths))

    def _moves_steps(self) -> bool:
        layer = self.operation
        if isinstance(layer, SequenceLayer):
            own = type(layer).call_flat is not SequenceLayer.call_flat
            changes = isinstance(layer, Windowed) and not layer._keeps_lengths
            return own or changes or isinstance(layer, ToRagged | PerSequence)
        return not isinstance(self._route_if_any(), routes.Steps | routes.Masked | routes.FixedWidth)

    def _route_if_any(self) -> routes.Route | None:
        with contextlib.suppress(route_choice.NoRoute):
            return self.expected_route()
        return None


class Plan:
    """The calls of a functional model in running order, and which of its tensors are sequences."""

    def __init__(self, graph: keras.Function, inputs: Sequence[Known | None], *, tolerant: bool) -> None:
        self.inputs: list[keras.KerasTensor] = list(graph.inputs)
        self.outputs: list[keras.KerasTensor] = list(graph.outputs)
        self.graph, self.input_facts = graph, list(inputs)
        self.stepper: Any = None  # made by `chunked` when it is first needed
        self.takes_ragged: bool | None = None  # whether it runs on ragged input with no routes; set lazily
        self.sites = [
            Site(Call(c.operation, c.args, c.kwargs, c.outputs), tolerant=tolerant)
            for c in keras_names.calls(graph)
        ]
        self.makers = {id(tensor): site for site in self.sites for tensor in site.call.outputs}
        for site in self.sites:
            for tensor in site.call.inputs:
                if maker := self.makers.get(id(tensor)):
                    maker.readers.append(site)
                    maker.uses_second_output |= tensor is not maker.call.outputs[0]
        facts = dict(zip(map(id, self.inputs), inputs, strict=False))
        for site in self.sites:
            site.learn([facts.get(id(tensor)) for tensor in site.call.inputs])
            facts |= dict(zip(map(id, site.call.outputs), site.output_facts(), strict=False))
        self.output_facts = [facts.get(id(tensor)) for tensor in self.outputs]
        self.declared = [
            declarations.Declared(
                tensor,
                [own for site in sites for own in site.id_readers()],
                any(site.maskers() for site in sites),
            )
            for tensor, sites in zip(self.inputs, map(self.readers, self.inputs), strict=True)
        ]
        self.structure = keras.tree.pack_sequence_as(graph.input, self.declared)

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
                inner = site.inner
                found += (
                    [own for i in indices for own in inner.sources(inner.outputs[i])] if inner else [site]
                )
        return found

    def check(self) -> None:
        """Raises at a call that no route can serve, and warns of those that we have faster layers for."""
        for site in self.walk():
            if any(own and own.certain for own in site.known) and (route := site.expected_route()):
                site.warn_if_slow(route)


def plan_of(model: keras.Layer) -> Plan | None:
    """None for a model that has no graph: one that is subclassed, or not yet built."""
    if (graph := keras_names.graph_of(model)) is None:
        return None
    if "_varseq_plan" not in vars(graph):
        plan = Plan(graph, list(map(_declared, graph.inputs)), tolerant=_loading.get())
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
    """A saved model must open even if it holds a call that no route can serve."""
    token = _loading.set(True)
    try:
        yield
    finally:
        _loading.reset(token)
