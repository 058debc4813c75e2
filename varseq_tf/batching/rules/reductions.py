"""Sums, maxima, softmaxes and running totals. An empty row gives zeros."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from varseq_tf.batching import aligning, patterns, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import layout, slicing
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.values import Value
from varseq_tf.flat import row_maths, segments

_ON_FEATURES: dict[str, Callable[..., tf.Tensor]] = {
    **{"Sum": tf.reduce_sum, "Mean": tf.reduce_mean, "Max": tf.reduce_max, "Min": tf.reduce_min},
    **{"Prod": tf.reduce_prod, "Any": tf.reduce_any, "All": tf.reduce_all},
}
_ON_STEPS = {"Sum": row_maths.total, "Mean": row_maths.mean}
_ON_STEPS |= {"Max": row_maths.greatest, "Min": row_maths.least}


def widely(function: Callable[[tf.Tensor], tf.Tensor], data: tf.Tensor) -> tf.Tensor:
    """Half precision cannot add up a long row."""
    is_half = data.dtype.is_floating and data.dtype.size < 4
    return tf.cast(function(tf.cast(data, tf.float32)), data.dtype) if is_half else function(data)


@rule("Sum Mean Max Min Prod Any All")
def reduce(call: Call, node: Node, x: Value, axes: Value) -> Value:
    found = sorted(set(layout.axes_of(axes, len(x.dims))))
    if node.is_effect and any(sizes.holds_rows(x, axis, node.inputs[0].shape) for axis in found):
        x = _of_the_batch(node.type, x, found)
    else:
        x = reduced(node.type, x, found)
    if node.attribute("keep_dims"):
        return x
    result = layout.squeezed(x, found)
    result.penalty = x.penalty
    return result


def _of_the_batch(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """For a loss or a statistic: over the real entries of all rows, as in Keras for rows of one length."""
    need(all(axis in axes for axis, dim in enumerate(x.dims) if not values.is_fixed(dim)))
    inner = [0, *(x.axis(axis) for axis in axes if values.is_fixed(x.dims[axis]))]
    function = functools.partial(_ON_FEATURES[kind], axis=inner)
    data = widely(function, x.data)
    if kind in ("Mean", "Max", "Min"):
        data = tf.where(tf.size(x.data) > 0, data, tf.zeros([], data.dtype))
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    result = Value(x.rows, dims, x.dtype, tf.reshape(data, dims), shared=True)
    if x.is_chunk:
        result.penalty = {"Sum": ("sum", None), "Mean": ("mean", x.lead)}.get(kind, ("other", None))
    return result


def reduced(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1."""
    need(None not in x.dims)
    dims = [1 if axis in axes else dim for axis, dim in enumerate(x.dims)]
    steps = [axis for axis in axes if isinstance(x.dims[axis], Length)]
    if features := [x.axis(axis) for axis in axes if isinstance(x.dims[axis], int) and x.dims[axis] != 1]:
        left = [new if isinstance(old, int) else old for old, new in zip(x.dims, dims, strict=True)]
        x = x.like(_ON_FEATURES[kind](x.data, features, keepdims=True), left)
    if not steps:
        return values.reshaped(x, dims)
    if kind in ("Any", "All"):
        counts = reduced("Sum", x.like(tf.cast(x.data if kind == "Any" else ~x.data, tf.int32)), steps)
        return values.reshaped(counts.like(counts.data > 0 if kind == "Any" else counts.data == 0), dims)
    need(kind in _ON_STEPS and (x.dtype.is_floating or (x.dtype in (tf.int32, tf.int64) and kind != "Mean")))
    lengths = [x.dims[axis] for axis in steps]
    if len(steps) < len(x.lengths):
        need(len(steps) == 1)
        x, _ = slicing.as_last_steps(x, steps[0])
    splits = None
    for count in range(len(x.lengths) - len(steps), len(x.lengths)):
        inner = values.lead_of(x.lengths[: count + 1]).splits
        splits = inner if splits is None else tf.gather(inner, splits)
    if any(length.is_chunk for length in lengths):
        data = _so_far(kind, x)
    else:
        data = widely(lambda wide: _ON_STEPS[kind](wide, splits), x.data)
    for length in lengths:
        slicing.pool(length)
    return Value(x.rows, dims, x.dtype, values.shape_data(data, values.fixed(dims)))


def _so_far(kind: str, x: Value) -> tf.Tensor:
    """In a stream: the result for the rows up to here."""
    length, stream = x.lengths[0], x.rows.stream
    assert stream is not None
    if len(x.lengths) > 1:
        stream.refuse("it pools a table of steps against steps")
    seen, data = stream.seen(length), x.data
    data = tf.cast(data, tf.float32) if x.dtype.is_floating and x.dtype.size < 4 else data
    part = _ON_STEPS["Sum" if kind == "Mean" else kind](data, length.splits)

    def update(before: tf.Tensor) -> tf.Tensor:
        if kind in ("Sum", "Mean"):
            return before + part
        both = (tf.maximum if kind == "Max" else tf.minimum)(before, part)
        return segments.where_rows(length.lengths > 0, segments.where_rows(seen > 0, both, part), before)

    _, total = stream.carry(tf.zeros_like(part), update)
    if kind == "Mean":
        counts = tf.cast(tf.maximum(seen + length.lengths, 1), total.dtype)
        total /= tf.reshape(counts, [-1, *[1] * len(x.fixed)])
    return tf.cast(total, x.dtype)


@rule("ArgMax ArgMin")
def arg_best(call: Call, node: Node, x: Value, axis: Value) -> Value:
    (place,) = layout.axes_of(axis, len(x.dims))
    x, others = layout.solid(x, [place]), x.with_dim(place)
    if isinstance(x.dims[place], int):
        return x.like(node.again([x.data, tf.constant(x.axis(place))])[0], others)
    length = slicing.whole_length(x, place, "it looks for the best of all the steps")
    times = layout.positions(length, after=len(x.dims) - place - 1)
    best = reduced(node.type.removeprefix("Arg"), x, [place])
    found = aligning.apply(lambda x, top, at: tf.where((x == top) | (x != x), at, 2**31 - 1), x, best, times)
    first = layout.squeezed(reduced("Min", found, [place]), [place])
    return first.like(tf.cast(first.data, node.outputs[0].dtype))


@rule("Softmax LogSoftmax")
def softmax(call: Call, node: Node, x: Value) -> Value:
    return normalized(node.type, x)


def normalized(kind: str, x: Value) -> Value:
    if not isinstance(x.dims[-1], Length):
        solid = layout.solid(x, [len(x.dims) - 1])
        function = tf.nn.softmax if kind == "Softmax" else tf.nn.log_softmax
        return values.reshaped(solid.like(function(solid.data)), x.dims)

    def data() -> tf.Tensor:
        slicing.whole_length(x, -1, "it takes a softmax over all the steps")
        function = row_maths.softmax if kind == "Softmax" else row_maths.log_softmax
        return widely(lambda wide: function(wide, x.lead.splits), x.data)

    result = x.like(data if values.is_table(x.lengths) else data())
    result.scores = x.scores.normalized() if x.scores and kind == "Softmax" else None
    return result


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(call: Call, node: Node, logits: Value, labels: Value) -> list[Value]:
    """The second output is for the operation's own gradient, and nothing reads it."""
    if isinstance(logits.dims[-1], int):
        padded = labels if len(labels.dims) == 2 else layout.expanded(labels, 1)
        (x, y), dims = aligning.aligned([logits, padded])
        x, y = (values.for_each_row(aligning.broadcast(v, [dims[0], v.dims[1]])) for v in (x, y))
        flat = [tf.reshape(x.data, [-1, x.dims[1]]), tf.reshape(y.data, [-1, *labels.dims[1:]])]
        return [x.like(values.shape_data(node.again(flat)[0], values.fixed(dims[:1])), dims[:1]), logits]
    logs = normalized("LogSoftmax", logits)
    if node.type.startswith("Sparse"):
        found = slicing.gathered(logs, labels, 1, 1)
    else:
        found = layout.squeezed(reduced("Sum", aligning.apply(tf.multiply, logs, labels), [1]), [1])
    return [found.like(-found.data), logits]


@rule("Cumsum Cumprod")
def running(call: Call, node: Node, x: Value, axis: Value) -> Value:
    (place,) = layout.axes_of(axis, len(x.dims))
    is_exclusive, is_reversed = node.attribute("exclusive"), node.attribute("reverse")
    if not isinstance(length := x.dims[place], Length):
        solid = layout.solid(x, [place])
        data = node.again([solid.data, tf.constant(solid.axis(place))])[0]
        return values.reshaped(solid.like(data), x.dims)
    is_plain_sum = node.type == "Cumsum" and not is_reversed
    if is_plain_sum and x.constant == 1 and not length.parent and x.dtype.size >= 4:
        times = layout.positions(length, x.dtype, after=len(x.dims) - place - 1)
        counts = times.like(lambda: times.data + int(not is_exclusive))
        counts.ramp = patterns.Ramp((1, 0), int(not is_exclusive))
        return aligning.broadcast(aligning.with_rank(counts, len(x.dims)), x.dims)
    x, order = slicing.as_last_steps(x, place)
    splits, stream = x.lead.splits, length.stream
    if stream and not (is_plain_sum and len(x.lengths) == 1):
        stream.refuse("of running results, it can stream only a sum from the start")

    def scan(data: tf.Tensor) -> tf.Tensor:
        data = segments.reverse_rows(data, splits) if is_reversed else data
        found = row_maths.running(data, splits, exclusive=is_exclusive, product=node.type == "Cumprod")
        if stream:
            part = row_maths.total(data, splits)
            before, _ = stream.carry(tf.zeros_like(part), lambda total: total + part)
            found += segments.repeat_rows(before, splits)
        return segments.reverse_rows(found, splits) if is_reversed else found

    return values.transposed(x.like(widely(scan, x.data)), order)
