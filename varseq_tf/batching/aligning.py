"""Broadcasting: brings values to the same steps and the same axes."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import lengths, values
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import NeedsWidth, need
from varseq_tf.batching.values import ROW, Dim, Value
from varseq_tf.flat import checks, segments, sequences


def with_rank(value: Value, rank: int) -> Value:
    need(None not in value.dims)
    new = values.reshaped(value, [*[1] * (rank - len(value.dims)), *value.dims])
    new.terms = value.terms
    return new


def joined(given: Sequence[Value], axes: Sequence[Sequence[int | None]]) -> list[Value]:
    """Makes the lengths that meet one symbol. Each item of `axes` has an axis or None for each value."""
    given = list(given)
    for column in axes:
        while True:
            places = [(index, axis) for index, axis in enumerate(column) if axis is not None]
            places = [(index, axis) for index, axis in places if isinstance(given[index].dims[axis], Length)]
            # A table cannot move its steps, so the others come to it.
            places.sort(key=lambda place: -len(given[place[0]].lengths))
            found = list(dict.fromkeys(given[index].dims[axis] for index, axis in places))
            if len(found) < 2:
                break
            meeting = lengths.meet(*found[:2], on_first=len(given[places[0][0]].lengths) > 1)
            for index, axis in places:
                if (old := given[index].dims[axis]) in meeting.moves and old is not meeting.length:
                    given[index] = _moved(given[index], axis, meeting)
    return given


def _moved(value: Value, axis: int, meeting: lengths.Meeting) -> Value:
    need(meeting.is_plain or len(value.lengths) == 1)
    old, dims = value.dims[axis], value.with_dim(axis, meeting.length)
    if meeting.has_gaps and value.unmasked:
        whole = value.unmasked
        return whole if whole.lengths[0] is meeting.length else onto(meeting.length, whole)
    for later, inner in enumerate(dims):
        if isinstance(inner, Length) and inner.parent is old:
            dims[later] = _adopted(inner, meeting.length)
    data = values.now_or_later(value, lambda: meeting.moves[old](value.data))
    if not meeting.is_plain and (meeting.has_gaps or value.constant is None):
        return value.like(data, dims)
    new = value.same_numbers(data, dims)
    if value.cases and not value.cases.questions:
        return new
    # The check is made on the data, which attention never reads.
    lengths.checked(meeting.length, old, meeting.length.lengths)
    new.scores = value.scores
    return new


def onto(length: Length, value: Value) -> Value:
    """On those steps, with zeros where it has none."""
    return _moved(value, value.step_axes[0], lengths.meet(length, value.lengths[0], on_first=True))


def _adopted(inner: Length, parent: Length) -> Length:
    new = parent.kept(("adopted", inner), lambda: Length(inner.rows, lambda: inner.numbers, inner))
    new.parent = parent
    return new


def merged(column: Sequence[Dim]) -> Dim:
    """What axes that meet become."""
    length = next(iter(values.lengths_in(column)), None)
    sizes = {dim for dim in column if isinstance(dim, int)} - {1}
    if length and sizes:
        raise NeedsWidth
    need(len(sizes) < 2)
    return length or next(iter(sizes), ROW if ROW in column else 1)


def aligned(given: Sequence[Value]) -> tuple[list[Value], list[Dim]]:
    """The values with one rank and the same lengths, and the axes of their result."""
    rank = max(len(value.dims) for value in given)
    given = [value if value.shared and not value.dims else with_rank(value, rank) for value in given]
    given = joined(given, [[axis if value.dims else None for value in given] for axis in range(rank)])
    dims = [merged([value.dims[axis] for value in given if value.dims]) for axis in range(rank)]
    values.check_nesting(values.lengths_in(dims))
    return given, dims


def sides(value: Value, dims: Sequence[Dim]) -> list[int]:
    """Which of the result's axes of steps each of an aligned value's is."""
    axes = [axis for axis, dim in enumerate(dims) if isinstance(dim, Length)]
    return [side for side, axis in enumerate(axes) if value.dims and isinstance(value.dims[axis], Length)]


def spread(value: Value, dims: Sequence[Dim]) -> tf.Tensor:
    """An aligned value's data on the steps of `dims`. Its fixed axes of size 1 are left to be broadcast."""
    if not value.dims and value.shared:
        return value.data
    pairs = zip(value.dims, dims, strict=True)
    sizes = [old if isinstance(old, int) else 1 for old, new in pairs if values.is_fixed(new)]
    if value.shared:
        while sizes[:1] == [1] and not all(map(values.is_fixed, dims)):
            del sizes[0]  # Broadcasting puts it back.
        return values.shape_data(value.data, sizes, has_lead=False)
    data, steps = values.shape_data(value.data, sizes), values.lengths_in(dims)
    held = sides(value, dims)
    if len(held) == len(steps):
        return data
    last, steps = steps[-1], values.stored(steps)
    if values.is_table(steps) and held == [1]:
        if last.stream and last is not steps[1]:
            data, _ = last.stream.with_earlier(data, last, None)
        return segments.take(data, steps[1].columns_under(steps[0]))
    need(held == list(range(len(held))))
    if not held and value.batch is not None:
        data = checks.same_rows(data, tf.size(steps[0].lengths), value.rows.name)
    for count in range(len(held), len(steps)):
        data = segments.repeat_rows(data, values.lead_of(steps[: count + 1]).splits)
    return data


def broadcast(value: Value, dims: Sequence[Dim]) -> Value:
    """An aligned value, repeated to all those axes."""
    if value.dims == tuple(dims):
        return value
    if value.constant is not None:
        return values.filled(value.rows, dims, value.constant, value.dtype)
    is_shared = value.shared and all(map(values.is_fixed, dims))

    def data() -> tf.Tensor:
        result, sizes = spread(value, dims), values.fixed(dims)
        if is_shared:
            return tf.broadcast_to(result, sizes)
        if not value.shared and result.shape[1:] == sizes:
            return result
        count = values.entries(value.rows, values.lengths_in(dims))
        return segments.with_shape(tf.broadcast_to(result, [count, *sizes]), [None, *sizes])

    return value.same_numbers(data, dims, sides(value, dims))


def apply(function: Callable[..., tf.Tensor], *given: Value) -> Value:
    """A function of single entries."""
    matched, dims = aligned(given)
    data = function(*(spread(value, dims) for value in matched))
    return Value(given[0].rows, dims, data.dtype, data, shared=all(value.shared for value in matched))


def at_full_width(value: Value) -> Value:
    """Padded input of a fixed width as a dense value, with zeros in place of its padding."""
    if not value.lengths:
        return value
    need(len(value.lengths) == 1 and value.lengths[0].width is not None)
    (length,), (axis,) = value.lengths, value.step_axes
    data = sequences.without_mask(length.restore(value.data))
    data = segments.with_shape(data, [None, length.width, *value.fixed])
    dims: list[Any] = [length.width, *value.with_dim(axis)]
    return values.moved_axis(value.like(data, dims), 0, axis)


def on_steps_again(value: Value, axis: int, length: Length) -> Value:
    """Undoes `at_full_width`."""
    layout: Any = length.layout
    data = keras_names.with_mask(tf.identity(values.moved_axis(value, axis, 0).data), layout.mask)
    return value.like(sequences.from_input(data).values, value.with_dim(axis, length))
