"""The one walk over a model's graph. Running, streaming, exporting and inspecting all read its result."""

import functools
from collections.abc import Callable, Iterator
from typing import cast

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import attributes, dataflow, traces, tracing
from varseq_tf.batching.calling import Memory
from varseq_tf.data import declarations
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph.calls import Call
from varseq_tf.layers import TimeDistributed, ToPadded, ToRagged, known

_TAKE_IDS = (keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.Hashing)


class Routed:
    """Marks a model whose `call` follows its plan. A subclass that has its own `call` is a user's layer."""

    call: Callable[..., Nested]


def graph_of(layer: keras.Operation) -> keras.Model | None:
    """The functional model that a layer is, or None if it is something else or runs a `call` of its own."""
    owner = next((kind for kind in type(layer).__mro__ if "call" in vars(kind)), object)
    is_plain = keras_names.is_builtin(owner) or Routed in owner.__bases__
    return keras_names.graph_of(layer) if is_plain and isinstance(layer, keras.Model) else None


def has_steps(tensor: keras.KerasTensor) -> bool:
    return bool(tensor.ragged or None in tensor.shape[1:])


def finds_padding(layer: keras.Layer) -> bool:
    """Whether it makes a mask from its input, as Masking does."""
    has_own = attributes.is_users(layer) and not keras_names.is_builtin(type(layer).compute_mask)
    if not has_own or isinstance(layer, keras.Model) or (shape := keras_names.built_shape(layer)) is None:
        return traces.makes_mask(layer)
    if not all(size is None or isinstance(size, int) for size in shape) or len(shape) < 2:
        return False
    trial = tracing.run(
        lambda x: layer.compute_mask(x[0], None), [tracing.Spec(tuple(shape), tf.float32)], layer
    )
    return isinstance(mask := getattr(trial, "outputs", None), tf.Tensor) and mask.shape.rank == 2


class Site:
    """One call in a plan."""

    def __init__(self, call: Call, path: tuple[int, ...]) -> None:
        self.call, self.operation, self.path, self.memory = call, call.operation, path, Memory()
        self.has_steps = any(map(has_steps, call.inputs))
        self.bare, masks = call.without_masks()
        # Each mask that Keras passed on by itself, with its tensor. Only real steps are left when it is read.
        self.passed = {id(mask): tensor for tensor, mask in masks if mask is keras_names.get_mask(tensor)}
        self.written = [(tensor, mask) for tensor, mask in masks if id(mask) not in self.passed]
        self.inner: Plan | None = None  # of a nested model
        if (graph := graph_of(self.operation)) is not None:
            pairs = zip(keras_names.match_inputs(graph, call.first_argument), graph.inputs, strict=False)
            # A Sequential keeps the sizes of its first batch. If they are too narrow, it is traced.
            is_narrow = any(
                None in a.shape[1:2] and None not in b.shape[1:2] for a, b in pairs if a is not None
            )
            if not (is_narrow and isinstance(self.operation, keras.Sequential)):
                self.inner = Plan(graph, path)

    def first_readers(self, tensor: keras.KerasTensor) -> list[keras.Layer]:
        """The layers that get this input of the call as it is."""
        layer, call = self.operation, self.call
        if self.inner is not None:
            pairs = zip(
                keras_names.match_inputs(self.inner.graph, call.first_argument),
                self.inner.inputs,
                strict=False,
            )
            return [
                found
                for outer, inner in pairs
                if outer is tensor
                for found in self.inner.first_readers(inner)
            ]
        if not isinstance(layer, keras.Layer):
            return []
        readers = [layer] if call.inputs[0] is tensor else []
        if isinstance(layer, TimeDistributed):
            inner = Site(
                Call(layer.layer, [step := keras.KerasTensor((None, *tensor.shape[2:]), tensor.dtype)], {}),
                (),
            )
            return [found for found in inner.first_readers(step) if isinstance(found, _TAKE_IDS)]
        holds = any(
            isinstance(inner, _TAKE_IDS) or traces.makes_mask(inner)
            for inner in keras_names.all_layers(layer)[1:]
        )
        if holds and not known.is_declared(layer):
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in call.inputs]
            with attributes.restored(layer):
                trace = tracing.attempt(
                    traces.make, lambda given: call(given, False), specs, layer, known.KNOWN, False
                )
            if not isinstance(trace, Exception):
                readers += dataflow.first_readers(trace, [id(x) for x in call.inputs].index(id(tensor)))
        return readers


class Plan:
    """The calls of a functional model in running order."""

    def __init__(self, graph: keras.Function, path: tuple[int, ...] = ()) -> None:
        self.graph, self.inputs, self.outputs = graph, list(graph.inputs), keras.tree.flatten(graph.outputs)
        self.takes_ragged: bool | None = None  # whether it runs on ragged input as Keras runs it; set lazily
        self.sites = [
            Site(Call(call.operation, call.args, call.kwargs, call.outputs), (*path, index))
            for index, call in enumerate(keras_names.calls(graph))
        ]
        self._readers: dict[int, list[keras.Layer]] = {}

    @functools.cached_property
    def declared(self) -> list[declarations.Declared]:
        return [
            declarations.Declared(
                tensor,
                [layer for layer in layers if isinstance(layer, _TAKE_IDS)],
                any(map(finds_padding, layers)) or place in self.padding_marks,
            )
            for place, (tensor, layers) in enumerate(
                zip(self.inputs, map(self.first_readers, self.inputs), strict=True)
            )
        ]

    @functools.cached_property
    def structure(self) -> Nested:
        """Its `declared`, as it takes its inputs."""
        return keras.tree.pack_sequence_as(self.graph.input, self.declared)

    def readers(self, tensor: keras.KerasTensor) -> list[Site]:
        return [site for site in self.sites if any(given is tensor for given in site.call.inputs)]

    def first_readers(self, tensor: keras.KerasTensor) -> list[keras.Layer]:
        if id(tensor) not in self._readers:
            found = []
            for site in self.readers(tensor):
                if isinstance(site.operation, ToPadded | ToRagged):
                    later = self.first_readers(site.call.outputs[0])
                    found += [
                        layer
                        for layer in later
                        if isinstance(layer, _TAKE_IDS) and not traces.makes_mask(layer)
                    ]
                else:
                    found += site.first_readers(tensor)
            self._readers[id(tensor)] = found
        return self._readers[id(tensor)]

    @functools.cached_property
    def padding_marks(self) -> dict[int, int]:
        """For each input whose padding a mask that is passed by hand marks: the input that is 0 there."""
        places, marks = {id(tensor): place for place, tensor in enumerate(self.inputs)}, {}
        for site in self.sites:
            written = [
                (None, x) for name, x in site.bare.kwargs.items() if name.endswith("mask")
            ] + site.written
            for tensor, mask in (pair for pair in written if isinstance(pair[1], keras.KerasTensor)):
                source, is_compared = _first_source(mask)
                if len(source.shape) != 2 or not has_steps(source) or id(source) not in places:
                    continue
                if is_compared and "int" in source.dtype:
                    marks[places[id(source)]] = places[id(source)]
                elif (
                    mask is source and tensor is not None and id(masked := _first_source(tensor)[0]) in places
                ):
                    marks |= dict.fromkeys((places[id(source)], places[id(masked)]), places[id(source)])
        return marks

    def walk(self) -> Iterator[Site]:
        """Every call in running order, with those of nested models in place of the models."""
        for site in self.sites:
            yield from site.inner.walk() if site.inner else [site]

    def sources(self, tensor: keras.KerasTensor) -> list[keras.Operation]:
        """What a tensor comes from, also inside nested models and the layers that have run."""
        found, wanted = [], {id(tensor)}
        for site in reversed(self.sites):
            places = [place for place, output in enumerate(site.call.outputs) if id(output) in wanted]
            wanted.update(map(id, site.call.inputs) if places else ())
            for place in places:
                if site.inner:
                    found += site.inner.sources(site.inner.outputs[place])
                else:
                    found += [site.operation, *layers_before(site.memory, place)]
        return found


def layers_before(memory: Memory, place: int) -> list[keras.Layer]:
    """Those that an output of the latest trace comes from."""
    outputs = keras.tree.flatten(memory.latest.outputs) if memory.latest else []
    return dataflow.layers_before(memory.latest, outputs[place : place + 1]) if outputs else []


def _first_source(tensor: keras.KerasTensor) -> tuple[keras.KerasTensor, bool]:
    """The input at the start of the chain of first arguments, and whether the chain begins with `!= 0`."""
    is_compared = False
    while (call := keras_names.producer(tensor)) and call.inputs:
        others = [leaf for leaf in call.args if not isinstance(leaf, keras.KerasTensor)]
        is_zero = len(others) == 1 and isinstance(others[0], int | float) and others[0] == 0
        is_compared, tensor = (
            is_zero and type(call.operation).__name__ in ("NotEqual", "Greater"),
            call.inputs[0],
        )
    return tensor, is_compared


def plan_of(model: keras.Layer) -> Plan | None:
    """None for a model that has no graph: one that is subclassed, or not yet built."""
    if (graph := keras_names.graph_of(model)) is None:
        return None
    if "_varseq_plan" not in vars(graph):
        object.__setattr__(graph, "_varseq_plan", Plan(graph))  # untracked: it is no state to save
    return cast(Plan, graph._varseq_plan)


def required(model: keras.Layer) -> Plan:
    """As `plan_of`, for a model that is known to have a graph."""
    return cast(Plan, plan_of(model))
