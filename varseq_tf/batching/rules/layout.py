"""Operations that make a tensor from sizes, or only rearrange one."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from varseq_tf.batching import aligning, lengths, patterns, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import NeedsWidth, need
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.sizes import Size
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import checks, host, segments


def axes_of(axes: Value, rank: int) -> list[int]:
    return [axis % rank for axis in sizes.known(axes)] if rank else []


def expanded(x: Value, axis: int) -> Value:
    return values.reshaped(x, [*x.dims[:axis], 1, *x.dims[axis:]])


def squeezed(x: Value, axes: Sequence[int]) -> Value:
    need(all(x.dims[axis] in (1, ROW) for axis in axes))
    return values.reshaped(x, [dim for axis, dim in enumerate(x.dims) if axis not in axes])


def solid(x: Value, axes: Sequence[int]) -> Value:
    """For an operation along the axis of the rows, which is then an axis of size 1 like any other."""
    need(None not in x.dims)
    return values.reshaped(x, [1 if dim is ROW and axis in axes else dim for axis, dim in enumerate(x.dims)])


def shape_of(shape: Value, traced: tf.Tensor) -> list[Any]:
    """Its entries, with those that the trace knows."""
    entries = sizes.read(shape)
    known = traced.shape.as_list() if traced.shape.rank == len(entries) else [None] * len(entries)
    return [entry if size is None else size for entry, size in zip(entries, known, strict=True)]


@rule("Transpose")
def transpose(call: Call, node: Node, x: Value, order: Value) -> Value:
    return values.transposed(x, axes_of(order, len(x.dims)))


@rule("ExpandDims")
def expand_dims(call: Call, node: Node, x: Value, axis: Value) -> Value:
    return expanded(x, axes_of(axis, len(x.dims) + 1)[0])


@rule("Squeeze")
def squeeze(call: Call, node: Node, x: Value) -> Value:
    axes = [axis % len(x.dims) for axis in node.attribute("squeeze_dims")]
    need(axes or not x.lengths)
    return squeezed(x, axes or [axis for axis, dim in enumerate(x.dims) if dim in (1, ROW)])


@rule("Reshape", sizes=[1])
def reshape(call: Call, node: Node, x: Value, shape: Value) -> Value:
    need(None not in x.dims)
    entries: list[Any] = []
    for entry in shape_of(shape, node.outputs[0]):
        if isinstance(entry, Size) and values.is_table(entry.lengths):
            entry = entry._replace(lengths=(pairs(*entry.lengths),))
        entries.append(entry if entry == -1 else sizes.dim_of(entry))
    asked = values.lengths_in(entries)
    varying = [entry for entry in entries if entry == -1 or entry in asked]
    is_kept = varying in ([-1, *x.lengths[1:]], [*x.lengths[:1], -1])
    # A table's entries lie row after row, and so are the steps of one length that is the product of its two.
    if values.is_table(x.lengths) and asked != x.lengths and not is_kept:
        first, second = x.step_axes
        need(math.prod(values.fixed(x.dims[first:second])) == 1)
        dims = [*x.dims[:first], pairs(*x.lengths), *x.dims[second + 1 :]]
        x = x.like(values.shape_data(x.data, values.fixed(dims)), dims)
    if len(x.lengths) == 1 and values.is_table(asked):
        first = entries.index(asked[0])
        need(entries[first + 1] is asked[1])
        flat = _reshaped(x, [*entries[:first], pairs(*asked), *entries[first + 2 :]])
        return flat.like(flat.data, [*flat.dims[:first], *asked, *flat.dims[first + 1 :]])
    return _reshaped(x, entries)


def pairs(first: Length, second: Length) -> Length:
    """The product of two lengths."""
    second.under(first)  # A stream refuses this.
    return first.derive("pairs", lambda a, b: tf.maximum(a, 0) * tf.maximum(b, 0), second)


def _count(entries: Sequence[Any]) -> int:
    return math.prod(entry for entry in values.fixed(entries) if entry != -1)


def _reshaped(x: Value, entries: list[Any]) -> Value:
    have, asked, wanted = _count(x.dims), _count(entries), values.lengths_in(entries)
    length = x.lengths[0] if len(x.lengths) == 1 and x.dims[:2] == (ROW, *x.lengths) else None
    is_one_row = not wanted and entries[:1] in ([-1], [ROW]) and -1 not in entries[1:]
    if length and is_one_row and (length.most or 0) * have == asked > have:
        message = f"'{x.rows.name}' takes {length.most} steps of each row, but row {{}} has only {{}}."
        data = checks.require_rows(x.data, length.lengths == length.most, message, length.lengths)
        return x.like(tf.reshape(data, [-1, *entries[1:]]), [ROW, *entries[1:]])
    if -1 in entries and len(wanted) == len(x.lengths):
        need(asked and have % asked == 0 and wanted == x.lengths)
        is_rows = have == asked and entries[0] == -1 and ROW in x.dims and ROW not in entries
        entries[entries.index(-1)], asked = ROW if is_rows else have // asked, have
    elif -1 not in entries and x.lengths and not wanted:
        raise NeedsWidth
    places = [axis for axis, entry in enumerate(entries) if entry == -1 or isinstance(entry, Length)]
    need(len(places) == len(x.lengths) and (have == asked or len(places) == 1))
    for place, axis in zip(places, x.step_axes, strict=True):
        before = _count(entries[:place])
        need(before == _count(x.dims[:axis]) and (have == asked or before == 1))
    x = x if have == asked else _regrouped(x, asked)
    found = dict(zip(places, x.lengths, strict=True))
    x = values.reshaped(x, [found.get(axis, entry) for axis, entry in enumerate(entries)])
    return _on_lengths(x, [found[place] if entries[place] == -1 else entries[place] for place in places])


def _on_lengths(x: Value, wanted: list[Length]) -> Value:
    """With the symbols that the code gave, if they are others."""
    if wanted == x.lengths:
        return x
    values.check_nesting(wanted)
    data = x.data
    for old, new in zip(x.lengths, wanted, strict=True):
        need(old.parent is new.parent)
        data = lengths.checked(old, new, data)
    return x.like(data, values.with_lengths(x.dims, wanted))


def _regrouped(x: Value, asked: int) -> Value:
    """As `[steps, asked]`."""
    need((have := _count(x.dims)) and asked)
    common, data = math.gcd(have, asked), x.data
    new = length = sizes.times(x.lengths[0], have // common)
    if (divisor := asked // common) > 1:
        new, name = sizes.dim_of(sizes.compute("FloorDiv", sizes.of(length), divisor)), x.rows.name
        message = f"'{name}' cuts the numbers of row {{}} into groups of {asked}, but some are left over."
        with host.scope():
            fits = new.lengths * divisor == length.lengths
        data = checks.require_rows(data, fits, message)
    return x.like(tf.reshape(data, [-1, asked]), [new, asked])


@rule("Fill", sizes=[0])
def fill(call: Call, node: Node, shape: Value, x: Value) -> Value:
    return broadcast_to(call, node, x, shape)


@rule("BroadcastTo", sizes=[1])
def broadcast_to(call: Call, node: Node, x: Value, shape: Value) -> Value:
    dims = list(map(sizes.dim_of, shape_of(shape, node.outputs[0])))
    (x, _), dims = aligning.aligned([x, values.filled(x.rows, dims, 0, tf.int32)])
    return aligning.broadcast(x, dims)


def positions(length: Length, dtype: tf.DType = tf.int64, *, after: int = 0) -> Value:
    """Of each step in its row, with `after` axes of size 1. In a stream they go on from the steps so far."""
    need(length.parent is None)
    seen = length.stream and length.stream.seen(length)

    @host.pinned
    def data() -> tf.Tensor:
        return tf.cast(length.times if seen is None else length.times + length.at_steps(seen), dtype)

    value = Value(length.rows, [length], dtype, data)
    value.ramp = patterns.Ramp((1, 0), 0)
    return values.reshaped(value, [length, *[1] * after])


@rule("Range", sizes=[0, 1])
def arange(call: Call, node: Node, start: Value, stop: Value, step: Value) -> Value:
    dtype, stride = node.outputs[0].dtype, step.constant
    need(stride is not None and stride == int(stride) != 0)

    def bound(value: Value) -> int | Size:
        if value.constant is not None:
            need(value.constant == int(value.constant))
            return int(value.constant)
        return sizes.read(value)[0]

    first, last, stride = bound(start), bound(stop), int(stride)
    count = sizes.compute("Sub", *((last, first) if stride > 0 else (first, last)))
    if abs(stride) > 1:
        count = sizes.compute("FloorDiv", sizes.compute("Add", count, abs(stride) - 1), abs(stride))
    length = sizes.dim_of(count)
    need(isinstance(length, Length))
    steps = positions(length, dtype)
    if first == 0 and stride == 1:
        return steps
    call.run.follow([steps, offset := sizes.as_numbers(start)], [])
    result = aligning.apply(lambda times, first: times * stride + first, steps, offset)
    result.ramp = patterns.Ramp((stride, 0), first) if isinstance(first, int) else None
    return result


@rule(
    """RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt StatelessRandomUniformV2
    StatelessRandomNormalV2 StatelessTruncatedNormalV2 StatelessRandomUniformIntV2""",
    sizes=[0],
)
def random(call: Call, node: Node, shape: Value, *others: Value) -> Value:
    need(all(value.shared for value in others))
    rows, dims = call.run.rows, list(map(sizes.dim_of, shape_of(shape, node.outputs[0])))
    count = values.entries(rows, values.lengths_in(dims))
    flat = tf.cast(tf.stack([count, *values.fixed(dims)]), shape.dtype)
    data = node.again([flat, *(value.data for value in others)])[0]
    return Value(rows, dims, data.dtype, segments.with_shape(data, [None, *values.fixed(dims)]))
