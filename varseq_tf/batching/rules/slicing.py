"""Slices and gathers."""

import math
from typing import Any

import tensorflow as tf

from varseq_tf.batching import aligning, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length, Rows
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import layout
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.sizes import Size
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import checks, grid, host, row_maths, segments


def whole_length(x: Value, axis: int, problem: str) -> Length:
    """The steps along an axis, for an operation that cannot go chunk by chunk."""
    need(isinstance(length := x.dims[axis], Length))
    if length.is_chunk:
        x.rows.refuse(problem)
    return length


def counted(length: Length) -> Length:
    """A symbol whose numbers are the lengths, where those of a difference could be negative."""
    recipe = length.recipe
    is_safe = not length.is_arithmetic or (recipe and recipe[2] > 0 and not recipe[1].is_arithmetic)
    return length if is_safe else length.derive("counted", lambda numbers: tf.maximum(numbers, 0))


def as_last_steps(x: Value, axis: int) -> tuple[Value, list[int]]:
    """With that axis after any other steps, and the order that undoes this."""
    last = max([axis, *x.step_axes])
    order = [*range(axis), *range(axis + 1, last + 1), axis, *range(last + 1, len(x.dims))]
    return values.transposed(x, order), list(map(order.index, range(len(order))))


def at_times(x: Value, axis: int, new: Length, times: tf.Tensor) -> Value:
    """`times` says which of its row's steps each new step is."""
    if len(x.lengths) > 1 and not x.lengths[-1].parent:
        return gathered(x, Value(x.rows, [new], tf.int64, times), axis)
    need(x.dims[axis] is x.lengths[-1])
    with host.scope():
        places = new.at_steps(x.lengths[-1].splits) + times
    return x.like(segments.take(x.data, places), x.with_dim(axis, new))


@rule("StridedSlice", sizes=[1, 2])
def strided_slice(call: Call, node: Node, x: Value, begins: Value, ends: Value, strides: Value) -> Value:
    return sliced(x, node.key(len(x.dims), sizes.read(begins), sizes.read(ends), sizes.known(strides)))


@rule("Slice", sizes=[1, 2])
def slice_of(call: Call, node: Node, x: Value, begins: Value, counts: Value) -> Value:
    pairs = zip(sizes.read(begins), sizes.read(counts), strict=True)
    return sliced(x, [slice(a, None if n == -1 else sizes.compute("Add", a, n), 1) for a, n in pairs])


def sliced(x: Value, key: list[Any]) -> Value:
    need(None not in x.dims)
    axis = 0
    for part in key:
        if part is None:
            x = layout.expanded(x, axis)
        elif isinstance(part, slice):
            x = _range_of(x, axis, _plain(part.start), _plain(part.stop), part.step)
        else:
            x = _entry_of(x, axis, _plain(part))
            continue
        axis += 1
    return x


def _plain(bound: Any) -> Any:
    return bound.factor if isinstance(bound, Size) and not bound.lengths else bound


def _number(rows: Rows, size: int | Size) -> Value:
    if (value := sizes.as_numbers(sizes.symbolic(rows, [size], [], tf.int64))).is_late:
        rows.refuse("it counts from the end of the row")
    return value


def _range_of(x: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    dim = x.dims[axis]
    if step > 0 and len(sizes.lengths_of([stop])) == 1 and sizes.times(stop.lengths[0], stop.factor) is dim:
        stop = None
    if start in (None, 0) and step == 1 and (stop is None or stop == (1 if dim is ROW else dim)):
        return x
    if isinstance(dim, Length):
        if dim.is_chunk:
            return _steps_of_chunk(x, axis, start or 0, stop, step)
        return at_times(x, axis, *_times_of(dim, start, stop, step))
    x = layout.solid(x, [axis])
    size = x.dims[axis]
    if not isinstance(start, Size) and not isinstance(stop, Size):
        key = *[slice(None)] * x.axis(axis), slice(start, stop, step)
        dims = x.with_dim(axis, len(range(size)[key[-1]]))
        return x.same_numbers(values.now_or_later(x, lambda: x.data[key]), dims)
    is_from_front = step == 1 and not isinstance(start, Size) and (start or 0) >= 0 and stop.factor > 0
    length = sizes.dim_of(sizes.compute("Sub", stop, start or 0)) if is_from_front else None
    if length is None or length.is_arithmetic:
        need(axis or x.shared)  # The loop can tell whether a slice of the first axis still holds the rows.
        symbol = sizes.lengths_of([start, stop])[0]
        new, times = _times_of(symbol.derive(("all", size), lambda n: 0 * n + size), start, stop, step)
        return gathered(x, Value(x.rows, [new], tf.int64, times), axis)
    # As `table[:steps]`. Its length is taken to be the one that was asked for, so that it fits the steps.
    times = layout.positions(length)
    room, needed = size - (start or 0), segments.longest(times.data + 1)
    message = (
        f"Expected sequences of at most {room} steps, the most that '{x.rows.name}' can take, "
        "got one of {}. Cut it, or split it into shorter ones."
    )
    indices = checks.require(times.data + (start or 0), needed <= room, message, needed)
    return gathered(x, times.like(indices), axis)


def _times_of(length: Length, start: Any, stop: Any, step: int) -> tuple[Length, tf.Tensor]:
    """The steps of a slice, and which of its row's steps each is."""
    symbols = sizes.lengths_of([start, stop])
    need(not (symbols and length.parent))
    for bound in (start, stop):
        if isinstance(bound, Size):
            _number(length.rows, bound)  # A stream refuses this, and an empty row is noted.

    def ends(count: tf.Tensor, *numbers: tf.Tensor) -> list[tf.Tensor]:
        """As Python's `slice.indices`."""
        count, remaining, found = tf.maximum(count, 0), iter(numbers), []
        lowest, highest = (0 * count, count) if step > 0 else (0 * count - 1, count - 1)
        for bound, default in zip((start, stop), (lowest, highest)[:: 1 if step > 0 else -1], strict=True):
            if isinstance(bound, Size):
                bound = math.prod([next(remaining) for _ in bound.lengths]) * bound.factor
            if bound is not None:
                place = (tf.cast(bound < 0, tf.int64) if tf.is_tensor(bound) else bound < 0) * count + bound
                default = tf.minimum(tf.maximum(place, lowest), highest)
            found.append(default)
        return found

    def numbers(*given: tf.Tensor) -> tf.Tensor:
        first, last = ends(*given)
        span = tf.maximum(last - first if step > 0 else first - last, 0)
        return segments.quotient(span + abs(step) - 1, abs(step))

    if not symbols and step == 1 and (start or 0) >= 0 and (stop is None or stop < 0):
        new = sizes.plus(length, (stop or 0) - (start or 0))
    elif (start, stop, step) == (None, None, -1):
        new = length
    else:
        new = length.derive(("slice", start, stop, step), numbers, *symbols)
        if step == 1 and not symbols and (stop is None or (stop < 0) == ((start or 0) < 0)):
            new.most = (stop or 0) - (start or 0)
    with host.scope():
        first, _ = ends(length.lengths, *(symbol.numbers for symbol in symbols))
        return new, new.at_steps(first) + new.times * step


def _steps_of_chunk(x: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    length, stream = x.dims[axis], x.rows.stream
    assert stream is not None
    if isinstance(start, Size) or isinstance(stop, Size) or start < 0 or step < 0 or len(x.lengths) > 1:
        stream.refuse("it counts from the end of the row")
    if stop is not None and stop < 0:  # The last steps are held back until more have come.
        data, joined = stream.with_earlier(x.data, length, lambda counts: tf.maximum(counts + stop, 0))
        length = Length(x.rows, lambda: tf.maximum(joined.lengths + stop, 0), joined)
        x = at_times(x.like(data, x.with_dim(axis, joined)), axis, length, length.times)
        return x if (start, step) == (0, 1) else _steps_of_chunk(x, axis, start, None, step)
    seen = stream.seen(length)

    def taken(count: tf.Tensor) -> tf.Tensor:
        count = count if stop is None else tf.minimum(count, stop)
        return segments.quotient(tf.maximum(count - start, 0) + step - 1, step)

    new = Length(x.rows, lambda: taken(seen + length.lengths) - taken(seen), length)
    new = length.kept(("slice", start, stop, step), lambda: new)
    return at_times(x, axis, new, new.at_steps(start + taken(seen) * step - seen) + new.times * step)


def _entry_of(x: Value, axis: int, index: int | Size) -> Value:
    length, others = x.dims[axis], x.with_dim(axis)
    if isinstance(index, Size) and index.factor == 1 and index.lengths[0].recipe == ("plus", length, -1):
        index = -1
    if isinstance(index, Size):
        number, size = _number(x.rows, index), _number(x.rows, sizes.of(length))
        return gathered(x, aligning.apply(lambda at, n: tf.where(at < 0, at + n, at), number, size), axis)
    if not isinstance(length, Length):
        x = layout.solid(x, [axis])
        key = *[slice(None)] * x.axis(axis), index
        return x.same_numbers(values.now_or_later(x, lambda: x.data[key]), others)
    x, _ = as_last_steps(x, axis)
    data = row_maths.step_at(x.data, x.lead.splits, index, x.rows.name)
    if stream := length.stream:
        if index not in (0, -1) or len(x.lengths) > 1:
            stream.refuse("of single steps it can take only the first or the last")
        is_new = (length.lengths > 0) & (stream.seen(length) == 0) if index == 0 else length.lengths > 0
        _, data = stream.carry(tf.zeros_like(data), lambda old: segments.where_rows(is_new, data, old))
    pool(length)
    return x.like(data, others)


def pool(length: Length) -> None:
    """Notes that these steps were reduced, so that a row with none is kept finite from here on."""
    if not length.parent:
        length.rows.pooled[length] = lambda: sizes.number_of(sizes.of(counted(length)))
        if length.stream:
            length.stream.seen(length)


@rule("GatherV2 ResourceGather")
def gather(call: Call, node: Node, x: Value, indices: Value, *axis: Value) -> Value:
    batch_dims = node.attribute("batch_dims")
    if node.type == "ResourceGather":
        need(not batch_dims)
        data = node.again([x.data, indices.data])[0]
        return indices.like(data, [*indices.dims, *data.shape[indices.data.shape.rank :]])
    batch_dims += len(indices.dims) * (batch_dims < 0)
    return gathered(x, indices, layout.axes_of(axis[0], len(x.dims))[0], batch_dims)


@rule("GatherNd")
def gather_nd(call: Call, node: Node, x: Value, indices: Value) -> Value:
    """For indices (row, step), with which code takes a step of each row."""
    need(x.dims[:1] == (ROW,) and indices.dims[-1:] == (2,))
    return gathered(layout.squeezed(x, [0]), _entry_of(indices, len(indices.dims) - 1, 1), 0)


def gathered(x: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    """As `tf.gather`."""
    need(None not in x.dims and None not in indices.dims)
    x = layout.solid(x, [axis])
    before, after, inner = x.dims[:axis], x.dims[axis + 1 :], indices.dims[batch_dims:]
    if not batch_dims and isinstance(x.dims[axis], int):
        if indices.shared:
            return x.like(tf.gather(x.data, indices.data, axis=x.axis(axis)), [*before, *inner, *after])
        if x.shared:
            table = values.moved_axis(x, axis, 0)
            found = indices.like(tf.gather(table.data, indices.data), [*inner, *before, *after])
            return values.moved_axis(found, 0, axis, len(inner))
    x, order = as_last_steps(values.for_each_row(x), axis)
    place = order[axis]
    size, outer, rest = x.dims[place], x.dims[:place], x.dims[place + 1 :]
    # Each entry of the outer axes has a run of the flattened data: where it starts, and how long it is.
    width = math.prod(values.fixed(outer))
    if isinstance(size, Length):
        whole_length(x, place, "it picks steps by their number")
        starts = x.lead.splits[:-1, None] * width + tf.range(width, dtype=tf.int64)
        counts, stride = x.lead.lengths, width
    else:
        entries = values.entries(x.rows, x.lengths)
        starts, counts, stride = tf.range(entries * width) * size, tf.zeros([entries], tf.int64) + size, 1
    ones = [1] * len(inner)
    first = Value(x.rows, [*outer, *ones], tf.int64, tf.reshape(starts, [-1, *values.fixed(outer), *ones]))
    dims = [1 if values.is_fixed(dim) else dim for dim in first.dims]
    limit = first.like(tf.reshape(counts, [-1, *values.fixed(dims)]), dims)
    indices = values.reshaped(indices, [*indices.dims[:batch_dims], *[1] * (place - batch_dims), *inner])
    flat = tf.reshape(x.data, [-1, *values.fixed(rest)])

    def places(first: tf.Tensor, count: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        index = tf.cast(index, tf.int64)
        fits = tf.reduce_all((count == 0) | ((index >= 0) & (index < count)))
        index = checks.require(index, fits, f"'{x.rows.name}' picks an entry that its row does not have.")
        return tf.where(count > 0, first + index * stride, tf.shape(flat, tf.int64)[0])

    found = aligning.apply(places, first, limit, indices)
    result = found.like(segments.take(grid.with_filler(flat, 0), found.data), [*found.dims, *rest])
    return values.moved_axis(result, place, axis, len(inner))


@rule("ReverseV2")
def reverse(call: Call, node: Node, x: Value, axes: Value) -> Value:
    for axis in layout.axes_of(axes, len(x.dims)):
        x = x if x.dims[axis] is ROW else _range_of(x, axis, None, None, -1)
    return x


@rule("ReverseSequence")
def reverse_first_steps(call: Call, node: Node, x: Value, counts: Value) -> Value:
    axis = node.attribute("seq_dim")
    need(x.dims[node.attribute("batch_dim")] is ROW and counts.dims in ((ROW,), (1,)))
    length = whole_length(x, axis, "it reverses the steps")
    need(not length.parent)
    ends = tf.cast(tf.reshape(values.for_each_row(counts).data, [-1]), tf.int64)
    message = f"'{x.rows.name}' would reverse more steps than row {{}} has: {{}}."
    fits = (length.lengths == 0) | ((ends >= 0) & (ends <= length.lengths))
    ends = length.at_steps(checks.require_rows(ends, fits, message, ends))
    return at_times(x, axis, length, tf.where(length.times < ends, ends - length.times - 1, length.times))


@rule("Roll")
def roll(call: Call, node: Node, x: Value, shifts: Value, axes: Value) -> Value:
    for shift, axis in zip(sizes.known(shifts), layout.axes_of(axes, len(x.dims)), strict=True):
        if isinstance(x.dims[axis], int):
            x = x.like(tf.roll(x.data, shift, x.axis(axis)))
        elif x.dims[axis] is not ROW:
            length = whole_length(x, axis, "it rolls the steps round")
            x = at_times(x, axis, length, (length.times - shift) % length.at_steps(length.lengths))
    return x
