"""Reductions, softmaxes and slices along each row, on flat values. An empty row gives zeros or no steps."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat import checks, grid, host, segments, sequences

# From values, row splits, and the axes of features to reduce as well, which stay with a size of 1.
Reduction = Callable[[tf.Tensor, tf.Tensor, Sequence[int]], tf.Tensor]


def total(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    return segments.sum_rows(tf.reduce_sum(values, axes, keepdims=True) if axes else values, row_splits)


def mean(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    counts = tf.maximum(segments.lengths_of(row_splits), 1) * math.prod(values.shape[axis] for axis in axes)
    counts = tf.reshape(tf.cast(counts, values.dtype), [-1, *[1] * (values.shape.rank - 1)])
    return total(values, row_splits, axes) / counts


def greatest(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    found = segments.max_rows(tf.reduce_max(values, axes, keepdims=True) if axes else values, row_splits)
    return segments.where_rows(segments.lengths_of(row_splits) > 0, found, 0)


def least(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    return -greatest(-values, row_splits, axes)


def variance(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    centred = values - segments.repeat_rows(mean(values, row_splits, axes), row_splits)
    return mean(tf.square(centred), row_splits, axes)


def log_sum_exp(values: tf.Tensor, row_splits: tf.Tensor, axes: Sequence[int] = ()) -> tf.Tensor:
    highest = tf.stop_gradient(greatest(values, row_splits, axes))
    sums = total(tf.exp(values - tf.gather(highest, segments.row_ids(row_splits))), row_splits, axes)
    return highest + tf.math.log(segments.where_rows(segments.lengths_of(row_splits) > 0, sums, 1))


def log_softmax(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    lowered = _lowered(values, row_splits)
    return lowered - tf.math.log(segments.repeat_rows(total(tf.exp(lowered), row_splits), row_splits))


def softmax(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    weights = tf.exp(_lowered(values, row_splits))
    return weights / segments.repeat_rows(total(weights, row_splits), row_splits)


def running_total(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """On padded rows. In one sum over all the steps, a huge number would spoil the rows after its own."""
    padded = sequences.pad(segments.by_splits(values, row_splits))
    return sequences.from_input(tf.cumsum(padded, 1), keras_names.get_mask(padded)).values


def step_at(values: tf.Tensor, row_splits: tf.Tensor, index: int, name: str) -> tf.Tensor:
    if index not in (0, -1):
        lengths = segments.lengths_of(row_splits)
        message = f"'{name}' reads the step at index {index}, but row {{}} has only {{}} steps."
        fits = (lengths == 0) | (lengths > (index if index > 0 else -index - 1))
        row_splits = checks.require_rows(row_splits, fits, message, lengths)
        rest = sliced(values, row_splits, slice(index, None))
        values, row_splits = rest.values, rest.row_splits
    return segments.edge_steps(values, row_splits, last=index == -1)


def sliced(values: tf.Tensor, row_splits: tf.Tensor, part: slice) -> tf.RaggedTensor:
    start, stop, stride = part.start, part.stop, part.step or 1
    if stride < 0:
        values = segments.reverse_rows(values, row_splits)
        start, stop = (None if own is None else -1 - own for own in (start, stop))
    with host.scope():
        lengths = segments.lengths_of(row_splits)

        def place(index: int) -> tf.Tensor:
            return tf.maximum(lengths + index, 0) if index < 0 else tf.minimum(lengths, index)

        first, last = place(start or 0), lengths if stop is None else place(stop)
        counts = segments.quotient(tf.maximum(last - first, 0) + abs(stride) - 1, abs(stride))
        times, new_splits = segments.times(counts)
        positions = tf.gather(row_splits[:-1] + first, segments.row_ids(new_splits)) + times * abs(stride)
    return segments.by_splits(segments.take(values, positions), new_splits)


def padded(
    values: tf.Tensor, row_splits: tf.Tensor, before: int, after: int, value: float
) -> tf.RaggedTensor:
    with host.scope():
        positions, new_splits = segments.ranges(row_splits[:-1] - before, row_splits[1:] + after)
        rows = segments.row_ids(new_splits)
        inside = (positions >= tf.gather(row_splits, rows)) & (positions < tf.gather(row_splits, rows + 1))
        positions = tf.where(inside, positions, row_splits[-1])
    taken = segments.take(grid.with_filler(values, value), positions)
    return segments.by_splits(taken, new_splits)


def _lowered(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Less the row's greatest, so that `exp` cannot overflow."""
    return values - tf.gather(
        tf.stop_gradient(segments.max_rows(values, row_splits)), segments.row_ids(row_splits)
    )
