"""Concatenating, stacking, repeating, splitting and padding."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from varseq_tf.batching import aligning, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import layout, slicing
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import checks, host, segments


@rule("ConcatV2")
def concat(call: Call, node: Node, *inputs: Value) -> Value:
    return concatenated(inputs[:-1], layout.axes_of(inputs[-1], len(inputs[0].dims))[0])


@rule("Pack", sizes=range(sizes.MOST_ENTRIES))
def pack(call: Call, node: Node, *inputs: Value) -> Value:
    is_shape = node.outputs[0].dtype.is_integer and not inputs[0].dims and len(inputs) <= sizes.MOST_ENTRIES
    if is_shape and any(value.sizes is not None for value in inputs):
        entries = [sizes.read(value)[0] for value in inputs]
        return sizes.symbolic(call.run.rows, entries, [len(inputs)], inputs[0].dtype)
    axis = node.attribute("axis") % (len(inputs[0].dims) + 1)
    return concatenated([layout.expanded(sizes.as_numbers(value), axis) for value in inputs], axis)


def concatenated(given: Sequence[Value], axis: int) -> Value:
    rank = len(given[0].dims)
    given = [layout.solid(value, [axis]) for value in given]
    given = aligning.joined(given, [[other] * len(given) for other in range(rank) if other != axis])
    columns = [[value.dims[other] for value in given] if other != axis else [1] for other in range(rank)]
    dims = list(map(aligning.merged, columns))
    parts = [aligning.broadcast(x, [*dims[:axis], x.dims[axis], *dims[axis + 1 :]]) for x in given]
    if any(isinstance(value.dims[axis], Length) for value in parts):
        return _along_steps([value for value in parts if value.dims[axis] != 0], axis)
    parts = values.all_or_none_shared(parts)
    dims[axis] = sum(value.dims[axis] for value in parts)
    return parts[0].like(tf.concat([value.data for value in parts], parts[0].axis(axis)), dims)


def _along_steps(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    need(all(value.lengths in ([], [value.dims[axis]]) for value in parts))
    lengths = [length for value in parts for length in value.lengths]
    need(not any(length.parent for length in lengths))
    rows, features, tensors = parts[0].rows, values.fixed(parts[0].with_dim(axis)), []
    for value in parts:
        data = values.for_each_row(values.moved_axis(value, axis, 0)).data
        tensors.append(data if value.lengths else tf.reshape(data, [-1, *features]))
    with host.scope():
        zeros = tf.zeros_like(lengths[0].lengths)
        counts = [value.lead.lengths if value.lengths else zeros + value.dims[axis] for value in parts]
        bases = [0, *(tf.shape(tensor, tf.int64)[0] for tensor in tensors)]
        starts = [sum(bases[: n + 1]) + segments.splits_of(count)[:-1] for n, count in enumerate(counts)]
    if rows.stream and any(length.is_chunk for length in lengths):
        if len(lengths) > 1 or not parts[-1].lengths:
            rows.stream.refuse("it puts something after the steps")
        has_begun, _ = rows.stream.carry(tf.zeros_like(counts[0])[:, None], tf.ones_like)
        counts = [count * tf.cast(has_begun[:, 0] == 0, tf.int64) for count in counts[:-1]] + counts[-1:]
        joint = Length(rows, lambda: sum(counts), lengths[0])
    else:
        added = (sizes.of(slicing.counted(x.lead) if x.lengths else x.dims[axis]) for x in parts)
        joint = sizes.dim_of(functools.reduce(functools.partial(sizes.compute, "Add"), added))
    with host.scope():
        first, count = (tf.reshape(tf.stack(columns, 1), [-1]) for columns in (starts, counts))
        places = segments.ranges(first, first + count)[0]
    return parts[0].like(segments.take(tf.concat(tensors, 0), places), parts[0].with_dim(axis, joint))


@rule("Tile", sizes=[1])
def tile(call: Call, node: Node, x: Value, multiples: Value) -> Value:
    need(None not in x.dims)
    for axis, count in enumerate(map(sizes.dim_of, sizes.read(multiples))):
        if count != 1 and x.dims[axis] in (1, ROW):
            x = aligning.broadcast(x, x.with_dim(axis, count))
        elif count not in (1, ROW):
            x = (_repeated_steps if axis in x.step_axes else _repeated)(x, axis, count)
    return x


def _repeated(x: Value, axis: int, count: Any) -> Value:
    need(isinstance(count, int))
    counts = [count if place == x.axis(axis) else 1 for place in range(len(x.fixed) + (not x.shared))]
    data = values.now_or_later(x, lambda: tf.tile(x.data, counts))
    return x.same_numbers(data, x.with_dim(axis, x.dims[axis] * count))


def _repeated_steps(x: Value, axis: int, count: Any) -> Value:
    length = slicing.counted(slicing.whole_length(x, axis, "it repeats all the steps"))
    need(isinstance(count, int) or not (length.parent or count.parent or count.is_chunk))
    new = sizes.times(length, count) if isinstance(count, int) else layout.pairs(length, count)
    return slicing.at_times(x, axis, new, new.times % new.at_steps(length.lengths))


@rule("Unpack")
def unpack(call: Call, node: Node, x: Value) -> list[Value]:
    x = layout.solid(x, [axis := node.attribute("axis") % len(x.dims)])
    return [x.like(part, x.with_dim(axis)) for part in tf.unstack(x.data, axis=x.axis(axis))]


@rule("Split SplitV")
def split(call: Call, node: Node, *inputs: Value) -> list[Value]:
    x, *counts, axes = inputs[::-1] if node.type == "Split" else inputs
    x = layout.solid(x, [axis := layout.axes_of(axes, len(x.dims))[0]])
    parts = tf.split(x.data, sizes.known(*counts) if counts else len(node.outputs), x.axis(axis))
    return [x.like(part, x.with_dim(axis, part.shape[x.axis(axis)])) for part in parts]


@rule("Pad PadV2 MirrorPad", sizes=[1])
def pad(call: Call, node: Node, x: Value, paddings: Value, *number: Value) -> Value:
    need(None not in x.dims and all(value.shared for value in number))
    entries = sizes.read(paddings)
    pairs = dict(enumerate(zip(entries[::2], entries[1::2], strict=True)))
    pairs = {axis: pair for axis, pair in pairs.items() if pair != (0, 0)}
    x = layout.solid(x, list(pairs))
    plain = {a: pair for a, pair in pairs.items() if all(isinstance(n, int) for n in (x.dims[a], *pair))}
    if plain:
        widths = [plain.get(axis, (0, 0)) for axis, dim in enumerate(x.dims) if values.is_fixed(dim)]
        given = [x.data, tf.constant([(0, 0)] * (not x.shared) + widths), *(value.data for value in number)]
        dims = [dim + sum(plain[axis]) if axis in plain else dim for axis, dim in enumerate(x.dims)]
        x = x.like(node.again(given)[0], dims)
    filler = number[0] if number else values.filled(x.rows, [], b"" if x.dtype == tf.string else 0, x.dtype)
    for axis, pair in (item for item in pairs.items() if item[0] not in plain):
        if node.type == "MirrorPad":
            x = _mirrored(x, axis, pair, node.attribute("mode") == b"REFLECT")
        elif values.is_table(x.lengths):
            x = _padded_table(x, axis, pair, filler)
        else:
            before, after = (aligning.broadcast(filler, x.with_dim(axis, sizes.dim_of(n))) for n in pair)
            x = concatenated([before, x, after], axis)
    return x


def _padded_table(x: Value, axis: int, pair: tuple[Any, Any], filler: Value) -> Value:
    length = slicing.whole_length(x, axis, "it pads a table of steps against steps")
    need(all(isinstance(number, int) for number in pair))
    new = sizes.plus(slicing.counted(length), sum(pair))
    times = new.times - pair[0]
    is_real = (times >= 0) & (times < new.at_steps(length.lengths))
    flags = values.reshaped(Value(x.rows, [new], tf.bool, is_real), [new, *[1] * (len(x.dims) - axis - 1)])
    taken = slicing.at_times(x, axis, new, tf.where(is_real, times, 0))
    return aligning.apply(tf.where, flags, taken, filler)


def _mirrored(x: Value, axis: int, pair: tuple[Any, Any], skips_edge: bool) -> Value:
    length = slicing.whole_length(x, axis, "it mirrors the steps")
    need(all(isinstance(number, int) for number in pair))
    new = length.derive(("mirrored", pair), lambda n: tf.where(n > 0, n + sum(pair), 0 * n))
    message = f"'{x.rows.name}' mirrors {max(pair)} steps, but row {{}} has only {{}}."
    with host.scope():
        fits = (length.lengths == 0) | (length.lengths >= max(pair) + skips_edge)
        ends = new.at_steps(checks.require_rows(length.lengths, fits, message, length.lengths))
        times = new.times - pair[0]
        times = tf.where(times >= ends, 2 * ends - times - 1 - skips_edge, times)
        times = tf.where(new.times < pair[0], skips_edge - times - 1, times)
    return slicing.at_times(x, axis, new, times)
