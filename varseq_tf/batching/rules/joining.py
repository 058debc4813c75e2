"""Concatenating, stacking, splitting and padding."""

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
from varseq_tf.batching.sizes import Size
from varseq_tf.batching.values import Value
from varseq_tf.flat import checks, host, segments


@rule("ConcatV2")
def concat(call: Call, node: Node, *inputs: Value) -> Value:
    return concatenated(inputs[:-1], layout.axes_of(inputs[-1], len(inputs[0].dims))[0])


@rule("Pack", sizes=range(sizes.MOST_ENTRIES))
def pack(call: Call, node: Node, *inputs: Value) -> Value:
    is_shape = node.outputs[0].dtype.is_integer and not inputs[0].dims and len(inputs) <= sizes.MOST_ENTRIES
    if is_shape and any(value.sizes is not None for value in inputs):
        return sizes.symbolic(
            call.run.rows, [sizes.read(v)[0] for v in inputs], [len(inputs)], inputs[0].dtype
        )
    given = [
        sizes.as_numbers(value, whole_batch=False) if sizes.is_symbolic(value) else value for value in inputs
    ]
    axis = node.attribute("axis") % (len(inputs[0].dims) + 1)
    return concatenated([layout.expanded(value, axis) for value in given], axis)


def concatenated(given: Sequence[Value], axis: int) -> Value:
    rank = len(given[0].dims)
    given = [layout.solid(value, [axis]) for value in given]
    given = aligning.joined(given, [[other] * len(given) for other in range(rank) if other != axis])
    columns = [[value.dims[other] for value in given] if other != axis else [1] for other in range(rank)]
    dims = list(map(aligning.merged, columns))
    parts = [
        aligning.broadcast(value, [*dims[:axis], value.dims[axis], *dims[axis + 1 :]]) for value in given
    ]
    if any(isinstance(value.dims[axis], Length) for value in parts):
        return _along_steps([value for value in parts if value.dims[axis] != 0], axis)
    parts = parts if all(value.shared for value in parts) else list(map(values.for_each_row, parts))
    dims[axis] = sum(value.dims[axis] for value in parts)
    return parts[0].like(tf.concat([value.data for value in parts], parts[0].axis(axis)), dims)


def _along_steps(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    need(all(value.lengths in ([], [value.dims[axis]]) for value in parts))
    lengths = [length for value in parts for length in value.lengths]
    need(not any(length.parent for length in lengths))
    rows, others = parts[0].rows, [other for other in range(len(parts[0].dims)) if other != axis]
    features = values.fixed([parts[0].dims[other] for other in others])
    tensors, counts = [], []
    for value in parts:
        data = values.for_each_row(values.transposed(value, [axis, *others])).data
        tensors.append(data if value.lengths else tf.reshape(data, [-1, *features]))
        with host.scope():
            counts.append(
                value.lengths[0].lengths
                if value.lengths
                else tf.zeros_like(lengths[0].lengths) + value.dims[axis]
            )
    with host.scope():
        bases = [0, *(tf.shape(tensor, tf.int64)[0] for tensor in tensors)]
        starts = [
            sum(bases[: place + 1]) + segments.splits_of(count)[:-1] for place, count in enumerate(counts)
        ]
    if rows.stream and any(length.is_chunk for length in lengths):
        if len(lengths) > 1 or not parts[-1].lengths:
            rows.stream.refuse("it puts something after the steps")
        has_begun, _ = rows.stream.carry(tf.zeros_like(counts[0])[:, None], tf.ones_like)
        counts = [count * tf.cast(has_begun[:, 0] == 0, tf.int64) for count in counts[:-1]] + counts[-1:]
        joint = Length(rows, lambda: sum(counts), lengths[0])
    else:
        total = functools.reduce(
            functools.partial(sizes.compute, "Add"), (_size(value.dims[axis]) for value in parts)
        )
        joint = sizes.dim_of(total)  # type: ignore[assignment]
    with host.scope():
        first, count = (tf.reshape(tf.stack(columns, 1), [-1]) for columns in (starts, counts))
        places = segments.ranges(first, first + count)[0]
    dims = [joint if other == axis else dim for other, dim in enumerate(parts[0].dims)]
    return Value(rows, dims, parts[0].dtype, segments.take(tf.concat(tensors, 0), places))


def _size(dim: Any) -> int | Size:
    return Size(lengths=(slicing.counted(dim),)) if isinstance(dim, Length) else dim


@rule("Split SplitV Unpack")
def split(call: Call, node: Node, *inputs: Value) -> list[Value]:
    x = inputs[node.type == "Split"]
    rank = len(x.dims)
    axis = (
        node.attribute("axis") % rank
        if node.type == "Unpack"
        else layout.axes_of(inputs[0 if node.type == "Split" else 2], rank)[0]
    )
    x = layout.solid(x, [axis])
    if node.type == "Unpack":
        return [
            x.like(part, x.dims[:axis] + x.dims[axis + 1 :]) for part in tf.unstack(x.data, axis=x.axis(axis))
        ]
    parts = tf.split(
        x.data, len(node.outputs) if node.type == "Split" else sizes.known(inputs[1]), x.axis(axis)
    )
    return [x.like(part, [*x.dims[:axis], part.shape[x.axis(axis)], *x.dims[axis + 1 :]]) for part in parts]


@rule("Pad PadV2 MirrorPad", sizes=[1])
def pad(call: Call, node: Node, x: Value, paddings: Value, *number: Value) -> Value:
    need(None not in x.dims and all(value.shared for value in number))
    entries = sizes.read(paddings)
    pairs = list(zip(entries[::2], entries[1::2], strict=True))
    x = layout.solid(x, [axis for axis, pair in enumerate(pairs) if pair != (0, 0)])
    is_plain = [
        isinstance(dim, int) and all(isinstance(n, int) for n in pair)
        for dim, pair in zip(x.dims, pairs, strict=True)
    ]
    if any(flag and pair != (0, 0) for flag, pair in zip(is_plain, pairs, strict=True)):
        widths = [
            pair if flag else (0, 0)
            for dim, pair, flag in zip(x.dims, pairs, is_plain, strict=True)
            if values.is_fixed(dim)
        ]
        data = node.again(
            [x.data, tf.constant([(0, 0)] * (not x.shared) + widths), *(value.data for value in number)]
        )[0]
        x = x.like(
            data,
            [
                dim + sum(pair) if flag else dim
                for dim, pair, flag in zip(x.dims, pairs, is_plain, strict=True)
            ],
        )
    filler = number[0] if number else values.filled(x.rows, [], b"" if x.dtype == tf.string else 0, x.dtype)
    for axis, pair in enumerate(pairs):
        if is_plain[axis] or pair == (0, 0):
            continue
        if node.type == "MirrorPad":
            x = _mirrored(x, axis, pair, node.attribute("mode") == b"REFLECT")
            continue
        if values.is_table(x.lengths):
            x = _padded_table(x, axis, pair, filler)
            continue
        before, after = (
            aligning.broadcast(filler, [*x.dims[:axis], sizes.dim_of(n), *x.dims[axis + 1 :]]) for n in pair
        )
        x = concatenated([before, x, after], axis)
    return x


def _padded_table(x: Value, axis: int, pair: tuple[Any, Any], filler: Value) -> Value:
    length = slicing.whole_length(x, axis, "it pads a table of steps against steps")
    need(all(isinstance(number, int) for number in pair))
    new = sizes.plus(slicing.counted(length), sum(pair))
    times = new.times - pair[0]
    is_real = (times >= 0) & (times < new.at_steps(length.lengths))
    flags = Value(x.rows, [new], tf.bool, is_real)
    flags = values.reshaped(flags, [new, *[1] * (len(x.dims) - axis - 1)])
    return aligning.apply(
        tf.where, flags, slicing.at_times(x, axis, new, tf.where(is_real, times, 0)), filler
    )


def _mirrored(x: Value, axis: int, pair: tuple[Any, Any], skips_edge: bool) -> Value:
    length = slicing.whole_length(x, axis, "it mirrors the steps")
    need(all(isinstance(number, int) for number in pair))
    new = length.derive(("mirrored", pair), lambda n: tf.where(n > 0, n + sum(pair), 0 * n))
    message = f"'{x.rows.name}' mirrors {max(pair)} steps, but row {{}} has only {{}}."
    with host.scope():
        fits = (length.lengths == 0) | (length.lengths >= max(pair) + skips_edge)
        times, ends = (
            new.times - pair[0],
            new.at_steps(checks.require_rows(length.lengths, fits, message, length.lengths)),
        )
        times = tf.where(
            times < 0,
            -times - 1 + skips_edge,
            tf.where(times >= ends, 2 * ends - times - 1 - skips_edge, times),
        )
    return slicing.at_times(x, axis, new, times)
