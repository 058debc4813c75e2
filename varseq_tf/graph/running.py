"""Runs a model: a graph by its plan, and a subclass as one call."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import calling, padding_marks, stand_ins, traces, tracing, values
from varseq_tf.batching.calling import Call, Visit
from varseq_tf.batching.interpreter import Run
from varseq_tf.batching.values import Value
from varseq_tf.data import declarations
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.graph import entry, plans, sites, subclassed
from varseq_tf.graph.plans import Plan, Site
from varseq_tf.layers import base, known

__all__ = ["Visit"]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def run(
    model: keras.Model,
    inputs: Nested,
    *,
    training: bool | None,
    mask: Nested = None,
    routed: bool = True,
    visit: Visit | None = None,
) -> Nested:
    """The outputs of a model that `has_calls`. If not `routed`, it is run as Keras would run it."""
    this = Run(known.KNOWN, visit)
    if subclassed.is_subclassed(model):
        return keras.tree.map_structure(
            values.to_batch, subclassed.values_of(this, model, (inputs,), {}, training)
        )
    return keras.tree.map_structure(
        values.to_batch, _Graph(this).outermost(model, inputs, mask, training, routed)
    )


def values_of(
    model: keras.Model,
    args: Any,
    kwargs: Any,
    training: bool | None,
    visit: Visit | None,
    this: Run | None = None,
) -> Nested:
    """As `run`, for those who ask what the outputs are."""
    this = this or Run(known.KNOWN, visit)
    if subclassed.is_subclassed(model):
        return subclassed.values_of(this, model, args, kwargs, training)
    return _Graph(this).outermost(model, args[0], None, training, True)


def has_calls(model: keras.Model) -> bool:
    return plans.graph_of(model) is not None or subclassed.is_subclassed(model)


def sources(model: keras.Model, place: int) -> list[keras.Operation]:
    """What an output came from."""
    if (plan := plans.plan_of(model)) is None:
        return plans.layers_before(calling.memory_of(model), place)
    return plan.sources(plan.outputs[place]) if place < len(plan.outputs) else []


def input_specs(model: keras.Model) -> Nested:
    """Those of a graph, with every sequence ragged. None for a subclass."""
    if plans.graph_of(model) is None:
        return None

    def spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
        if not declarations.is_sequence(tensor):
            return tf.TensorSpec(tensor.shape, tensor.dtype)
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype, sequences.ragged_rank(tensor.shape))

    return keras.tree.map_structure(spec, plans.required(model).graph.input)


def rehearse(model: keras.Model, arguments: Arguments, function: Callable[[Any, Any], Any]) -> Any:
    """What `function` returns or raises for arguments of these specs, in a graph that is thrown away."""
    leaves = [leaf for leaf in keras.tree.flatten(arguments) if isinstance(leaf, tf.TypeSpec)]
    specs = [
        tracing.Spec(tuple(leaf.shape), leaf.dtype, isinstance(leaf, tf.RaggedTensorSpec)) for leaf in leaves
    ]

    def on_placeholders(tensors: list[Batch]) -> Any:
        remaining = iter(tensors)
        return function(
            *keras.tree.map_structure(
                lambda x: next(remaining) if isinstance(x, tf.TypeSpec) else x, arguments
            )
        )

    trial = tracing.run(on_placeholders, specs, model)
    return trial if isinstance(trial, Exception) else trial.outputs


def batches(structure: Nested) -> Nested:
    """For looking at. A value with no form for a batch, such as one row's positions, becomes None."""

    def batch(value: Any) -> Any:
        return values.to_batch(value) if not isinstance(value, Value) or values.is_batch(value) else None

    return keras.tree.map_structure(batch, structure)


def recorder(records: list[tuple[Call, Nested]]) -> Visit:
    """Appends each call, with its outputs. Until a call has returned, those are None."""

    def visit(call: Call, proceed: Callable[[], Nested]) -> Nested:
        place = len(records)
        records.append((call, None))
        records[place] = (call, batches(outputs := proceed()))
        return outputs

    return visit


class _Graph:
    def __init__(self, run: Run) -> None:
        self._run, self._rows = run, None

    def outermost(
        self, model: keras.Model, inputs: Nested, mask: Nested, training: bool | None, routed: bool
    ) -> Nested:
        plan = plans.required(model)
        given = entry.standardized(plan, inputs, mask, routed)
        self._rows = next((x.shape[0] for x in plan.inputs if x.shape), None)
        if routed and targets.current().loses_lengths:
            for batch, declared in zip(given, plan.inputs, strict=True):
                if declared.ragged and not sequences.has_lengths(batch) and batch.shape[0] != 1:
                    raise base.dense_export_error(model)
        shapes = [self._shape(tensor) for tensor in plan.inputs]
        return self._plan(plan, subclassed.inputs(self._run, given, shapes), training, routed)

    def _shape(self, tensor: keras.KerasTensor) -> Shape:
        """With None for the rows, even if the model fixes their number."""
        return [None, *tensor.shape[1:]] if tensor.shape[:1] == (self._rows,) else tensor.shape

    def _plan(self, plan: Plan, given: list[Value], training: bool | None, routed: bool) -> Nested:
        found = dict(
            zip(map(id, plan.inputs), _without_padding(plan, given) if routed else given, strict=True)
        )
        for site in plan.sites:
            outputs = self._site(site, found, site.call.training(training), routed)
            found.update(zip(map(id, site.call.outputs), keras.tree.flatten(outputs), strict=False))
        flat = [None if tensor is None else found[id(tensor)] for tensor in plan.outputs]
        outputs = keras.tree.pack_sequence_as(plan.graph.output, flat)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    def _site(self, site: Site, found: dict[int, Value], training: bool | None, routed: bool) -> Nested:
        layer, given = site.operation, {id(tensor): found[id(tensor)] for tensor in site.call.inputs}
        if routed:
            for mask, tensor in site.passed.items():
                if sites.says_lengths(given[id(tensor)]) and given[id(tensor)].lengths:
                    given[mask] = sites.all_real(given[id(tensor)])
            for tensor, mask in site.written:
                if isinstance(real := given[id(mask)].batch, tf.Tensor) and not sequences.has_lengths(real):
                    ends = padding_marks.between_ends(real) if real.shape.rank == 2 else None
                    given |= {
                        id(x): sites.without_ends(values.as_steps(given[id(x)]), ends) for x in (tensor, mask)
                    }
        args, kwargs = site.call.arguments(list(given.values()))
        if "training" in kwargs:
            kwargs["training"] = training
        shapes = list(map(self._shape, site.call.outputs))
        call = Call(self._run, layer, args, kwargs, training, site.path, site.memory, shapes)
        if site.inner is not None and layer.activity_regularizer is None and not stand_ins.tracer():
            is_routed = routed or isinstance(layer, plans.Routed)
            return self._run.visited(call, functools.partial(self._nested, site.inner, call, is_routed))
        batched = sites.batched(call) if routed else None
        return sites.as_keras(call) if batched is None else self._run.call(batched)

    def _nested(self, plan: Plan, call: Call, routed: bool) -> Nested:
        given = keras_names.match_inputs(plan.graph, call.args[0] if call.args else call.kwargs["inputs"])
        masks = (
            keras_names.match_inputs(plan.graph, call.kwargs["mask"])
            if call.kwargs.get("mask") is not None
            else []
        )
        for place, mask in enumerate(masks):
            if isinstance(mask, Value) and not mask.constant:
                given[place] = padding_marks.masked(given[place], mask)
        for place, (value, declared) in enumerate(zip(given, plan.inputs, strict=True)):
            if value is not None and (
                value.dtype != declared.dtype or len(value.dims) != len(declared.shape)
            ):
                batches = [values.to_batch(value) for value in given]
                inputs = keras.tree.pack_sequence_as(plan.graph.input, batches)
                batch = entry.standardized(plan, inputs, None, routed)[place]
                like = value.lengths[0] if value.lengths else None
                given[place] = values.from_batch(value.rows, batch, self._shape(declared), like)
                self._run.follow([value], [given[place]])
        return self._plan(plan, given, call.training, routed)


def _without_padding(plan: Plan, given: list[Value]) -> list[Value]:
    """Padding that one layer finds in a dense input is padding for the others that read that input too."""
    if not any(isinstance(value, Value) and padding_marks.is_bare(value) for value in given):
        return given
    found, ends = list(given), {}
    for place, source in plan.padding_marks.items():
        if padding_marks.is_bare(given[source]):
            if source not in ends:
                ends[source] = padding_marks.between_ends(given[source].batch)
            found[place] = sites.without_ends(given[place], ends[source])
    for place, tensor in enumerate(plan.inputs):
        readers = [
            site.operation for site in plan.readers(tensor) if type(site.operation).__name__ != "NotEqual"
        ]
        masker = next(filter(traces.makes_mask, readers), None)
        if masker and len(readers) > 1 and padding_marks.is_bare(found[place]):
            mask = masker.compute_mask(found[place].batch)
            found[place] = sites.without_ends(
                found[place], padding_marks.between_ends(mask) if mask.shape.rank == 2 else None
            )
    return found


def chain(layers: list[keras.Layer], inputs: Nested, *, training: bool | None, mask: Nested) -> Nested:
    """For a Sequential model of which Keras could make no graph."""
    if tf.is_tensor(inputs) and mask is not None:
        inputs = padding_marks.narrowed(inputs, mask)
    for layer in layers:
        if stand_ins.tracer() or not any(map(sequences.has_lengths, keras.tree.flatten(inputs))):
            inputs = layer(inputs, training=training)
        else:
            outputs = subclassed.values_of(Run(known.KNOWN), layer, (inputs,), {}, training)
            inputs = keras.tree.map_structure(values.to_batch, outputs)
    return inputs
