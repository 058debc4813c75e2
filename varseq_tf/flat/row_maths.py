"""Reductions, softmaxes and slices along each row, on flat values. An empty row gives zeros or no steps."""

import tensorflow as tf

from varseq_tf.flat import checks, grid, host, segments

_TILE = 32


def total(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    return segments.sum_rows(values, row_splits)


def mean(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    counts = tf.cast(tf.maximum(segments.lengths_of(row_splits), 1), values.dtype)
    return total(values, row_splits) / tf.reshape(counts, [-1, *[1] * (values.shape.rank - 1)])


def greatest(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """TensorFlow starts from the lowest finite number. That stays in a row of no steps or only -inf."""
    found = segments.max_rows(values, row_splits)
    first = segments.edge_steps(tf.stop_gradient(values), row_splits, last=False)
    return tf.where((found == values.dtype.min) & (first != found), first, found)


def least(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    return -greatest(-values, row_splits)


def log_softmax(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    lowered = _lowered(values, row_splits)
    return lowered - tf.math.log(segments.repeat_rows(total(tf.exp(lowered), row_splits), row_splits))


def softmax(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    weights = tf.exp(_lowered(values, row_splits))
    return weights / segments.repeat_rows(total(weights, row_splits), row_splits)


def tiles(row_splits: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Cuts each row into tiles of `size` steps, so that padding adds less than one tile to a row.

    Returns the tiles' row splits; `[tiles, size]`, the step in each place, or the number of steps if there is
    none; and each step's place among all those.
    """
    with host.scope():
        lengths = segments.lengths_of(row_splits)
        numbers, splits = segments.times(segments.quotient(lengths + size - 1, size))
        rows = segments.row_ids(splits)
        steps = (tf.gather(row_splits, rows) + numbers * size)[:, None] + tf.range(size, dtype=tf.int64)
        steps = tf.where(steps < tf.gather(row_splits, rows + 1)[:, None], steps, row_splits[-1])
        return splits, steps, segments.ranges(splits[:-1] * size, splits[:-1] * size + lengths)[0]


def running(
    values: tf.Tensor, row_splits: tf.Tensor, *, exclusive: bool, product: bool = False, levels: int = 2
) -> tf.Tensor:
    """A cumulative sum or product. In one over all the steps, a huge number would spoil later rows.

    So it is taken within tiles, and then over the tiles' totals. Only the last level is padded.
    """
    scan, combine = (tf.math.cumprod, tf.multiply) if product else (tf.cumsum, tf.add)
    if not levels or grid.is_one_row(row_splits):
        padded = grid.pad(values, row_splits, grid.width(row_splits), int(product))
        return grid.unpad(scan(padded, 1, exclusive), row_splits)
    splits, steps, places = tiles(row_splits, _TILE)
    tiled = segments.take(grid.with_filler(values, int(product)), steps)
    totals = (tf.reduce_prod if product else tf.reduce_sum)(tiled, 1)
    before = running(totals, splits, exclusive=True, product=product, levels=levels - 1)
    tiled = combine(scan(tiled, 1, exclusive), tf.expand_dims(before, 1))
    return segments.take(tf.reshape(tiled, [-1, *values.shape[1:]]), places)


def step_at(values: tf.Tensor, row_splits: tf.Tensor, index: int, name: str) -> tf.Tensor:
    if index in (0, -1):
        return segments.edge_steps(values, row_splits, last=index == -1)
    with host.scope():
        lengths = segments.lengths_of(row_splits)
        message = f"'{name}' reads the step at index {index}, but row {{}} has only {{}} steps."
        fits = (lengths == 0) | (lengths > (index if index > 0 else -index - 1))
        row_splits = checks.require_rows(row_splits, fits, message, lengths)
        places = (row_splits[:-1] if index > 0 else row_splits[1:]) + index
        places = tf.where(lengths > 0, places, row_splits[-1])
    return segments.take(grid.with_filler(values, 0), places)


def _lowered(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Less the row's greatest, so that `exp` cannot overflow."""
    return values - tf.gather(
        tf.stop_gradient(segments.max_rows(values, row_splits)), segments.row_ids(row_splits)
    )
