"""Keras's layers that treat each step by itself are called once, on the flat values."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_names
from varseq_tf.batching import aligning, calling, padding_marks, traces, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.refusing import need
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import segments, sequences
from varseq_tf.layers import fused, projections, statistics


def knows(layer: keras.Operation) -> bool:
    """By exact type, since a subclass may compute something else. So may an activation."""
    if type(layer) is layers.Dense:
        return keras_names.is_builtin(layer.activation)
    if type(layer) in _ENCODERS:
        return layer.output_mode in ("int", "one_hot") and not layer.sparse
    return type(layer) in _WAYS and getattr(layer, "noise_shape", None) is None


def run(call: Call) -> Value:
    layer = call.operation
    x = next(iter(call.named().values()))
    if isinstance(layer, projections.Projection):
        call.run.follow([x], [output := _projection(call, x)])
        output.maker = layer.layer
        return output
    need(isinstance(x, Value) and None not in x.dims and not x.shared)
    output = _WAYS[type(layer)](call, calling.as_input(layer, x))
    calling.tell(call, "once for the batch, on its real steps")
    call.run.follow([x], [output])
    output.maker = x.maker if type(layer) not in (layers.Dense, layers.Embedding) else layer
    return output


def _dense(call: Call, x: Value) -> Value:
    need(isinstance(x.dims[-1], int))
    flat = tf.reshape(x.data, [-1, x.dims[-1]]) if len(x.fixed) > 1 else x.data
    found = fused.call(call.operation, flat, call.training)
    found = calling.invoke(call, flat) if found is None else found
    dims = [*x.dims[:-1], found.shape[-1]]
    if len(x.fixed) != 1:
        found = keras_names.rearranged(lambda y: values.shape_data(y, values.fixed(dims)), found)
    return x.like(found, dims)


def _projection(call: Call, x: Value) -> Value:
    summed, made = call.operation.shapes()
    dims = [*x.dims[: -len(summed)], *made]
    if x.shared:
        return values.shared(x.rows, call.operation.call(x.data))
    steps = x.data if x.fixed == [math.prod(summed)] else tf.reshape(x.data, [-1, math.prod(summed)])
    return x.like(values.shape_data(call.operation.on_flat(steps, call.training), values.fixed(dims)), dims)


def _dropout(call: Call, x: Value) -> Value:
    layer = call.operation
    if not call.training or (isinstance(layer.rate, int | float) and not layer.rate):
        return x

    def data() -> tf.Tensor:
        flat = tf.reshape(x.data, [-1, x.fixed[-1] if x.fixed else 1]) if len(x.fixed) != 1 else x.data
        found = fused.call(layer, flat, True)
        found = calling.invoke(call, flat, training=True) if found is None else found
        return values.shape_data(found, x.fixed)

    if x.scores and x.scores.keys is not None and not x.scores.dropout and fused.is_rate(layer.rate):
        result = x.like(data)
        result.scores = x.scores._replace(dropout=layer)
        return result
    return x.like(data())


def _normalization(call: Call, x: Value) -> Value:
    layer, rank = call.operation, len(x.dims)
    axis, *others = (axis % rank for axis in keras.tree.flatten(layer.axis))
    need(axis and not others and isinstance(x.dims[axis], int))
    options = {"training": call.training} if type(layer) is layers.BatchNormalization else {}
    if (mask := call.named().get("mask")) is not None and not mask.constant:
        mask = values.reshaped(mask, [*mask.dims, *[1] * (rank - len(mask.dims))])
        (x, mask), dims = aligning.aligned([x, mask])
        mask = aligning.broadcast(mask, [1 if other == axis else dim for other, dim in enumerate(dims)])
        options["mask"] = tf.reshape(values.for_each_row(mask).data, [-1, *[1] * (rank - 2)])
    moved = values.moved_axis(x, axis, rank - 1)
    flat = tf.reshape(moved.data, [-1, x.dims[axis]]) if len(x.fixed) > 1 else moved.data

    def normalized(flat: tf.Tensor) -> tf.Tensor:
        sizes = [x.dims[axis] if other == axis else 1 for other in range(1, rank)]
        return calling.invoke(call, values.shape_data(flat, sizes), **options)

    found = fused.call(layer, flat, call.training)
    if found is None and "mask" in options:
        found = normalized(flat)
    elif found is None:
        found = statistics.call(layer, normalized, flat, options.get("training"))
    return values.moved_axis(moved.like(values.shape_data(found, moved.fixed)), rank - 1, axis)


def _masker(call: Call, x: Value) -> Value:
    """An Embedding or Masking."""
    layer = call.operation
    is_embedding = isinstance(layer, layers.Embedding)
    need(is_embedding or isinstance(x.dims[-1], int))
    data = keras_names.with_mask(calling.invoke(call, x.data), None)
    output = x.like(data, [*x.dims, data.shape[-1]] if is_embedding else x.dims)
    if not traces.makes_mask(layer) or x.dims[0] is not ROW or not x.lengths:
        return output
    need(output.dims[1 : 1 + len(x.lengths)] == tuple(x.lengths) and not values.is_table(x.lengths))
    batch = keras_names.with_mask(sequences.without_mask(data), layer.compute_mask(x.data))
    for length in reversed(x.lengths):
        batch = length.with_own_mask(batch)
    masked = padding_marks.with_mask(output, batch)
    masked.unmasked = output if len(masked.lengths) == 1 else None
    return masked


def _encoder(call: Call, x: Value) -> Value:
    """For a one-hot code, Keras would drop the axis of a row's steps if there is just one."""
    is_one_hot = call.operation.output_mode == "one_hot"
    need(not (is_one_hot and x.fixed))
    data = calling.invoke(call, x.data)
    dims = [*x.dims, data.shape[-1]] if is_one_hot else x.dims
    return x.like(segments.with_shape(data, [None, *values.fixed(dims)]), dims)


_LOOKUPS = layers.IntegerLookup, layers.StringLookup, layers.Hashing
_ENCODERS = *_LOOKUPS, layers.CategoryEncoding, layers.Discretization
_WAYS: dict[type, Callable[[Call, Value], Value]] = {
    **dict.fromkeys(_ENCODERS, _encoder),
    layers.Dense: _dense,
    layers.Dropout: _dropout,
    layers.LayerNormalization: _normalization,
    layers.BatchNormalization: _normalization,
    layers.Embedding: _masker,
    layers.Masking: _masker,
}
