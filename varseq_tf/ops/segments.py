"""Index arithmetic on rows that lie end to end, described by `row_splits`."""

import tensorflow as tf

from varseq_tf.ops import basic, host, targets


@host.pinned
def lengths_of(row_splits: tf.Tensor) -> tf.Tensor:
    return row_splits[1:] - row_splits[:-1]


@host.pinned
def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.pad(tf.cumsum(lengths), [[1, 0]])


@host.pinned
def longest(lengths: tf.Tensor) -> tf.Tensor:
    """The greatest length, and 0 for no rows."""
    return basic.longest(lengths) if targets.current().is_converted else tf.maximum(tf.reduce_max(lengths), 0)


@host.pinned
def row_ids(row_splits: tf.Tensor) -> tf.Tensor:
    """The row of each step: [0, 2, 2, 3] gives [0, 0, 2]."""
    if basic.is_needed(row_splits):
        return basic.places(row_splits)[0]
    steps = tf.range(row_splits[-1])
    return tf.searchsorted(row_splits[1:], steps, side="right", out_type=row_splits.dtype)


@host.pinned
def ranges(starts: tf.Tensor, limits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """All the ranges end to end, and their row splits."""
    if targets.current().exporting and basic.is_needed(row_splits := splits_of(limits - starts)):
        rows, times = basic.places(row_splits)
        return tf.gather(starts, rows) + times, row_splits
    row_splits, values = tf.raw_ops.RaggedRange(starts=starts, limits=limits, deltas=1)
    return values, row_splits


@host.pinned
def true_positions(flags: tf.Tensor) -> tf.Tensor:
    """Where a vector is true, or not zero: [2, 0, 1] gives [0, 2]."""
    return tf.where(tf.cast(flags, tf.bool))[:, 0]


def take(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, with a dense gradient in place of IndexedSlices."""
    if targets.current().is_converted:
        return tf.gather(values, indices)
    return tf.gather(tf.reshape(values, tf.shape(values, tf.int64)), indices)


def put(values: tf.Tensor, indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` rows of zeros, with `values` at `indices`."""
    shape = tf.shape(values, indices.dtype)
    with host.scope():
        shape = tf.concat([[tf.cast(size, indices.dtype)], shape[1:]], 0)
    return basic.with_shape(tf.scatter_nd(indices[:, None], values, shape), [None, *values.shape[1:]])


def sum_rows(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Each row's total. In float32, adding up five million steps of 0.7 would be off by several percent."""
    if basic.is_needed(row_splits):
        padded = basic.pad(values, row_splits, basic.width(row_splits))
        # LiteRT has no float64.
        wide = padded if basic.is_one_row(row_splits) else tf.cast(padded, tf.float64)
        return tf.cast(tf.reduce_sum(wide, 1), values.dtype)
    total = tf.math.unsorted_segment_sum(
        tf.cast(values, tf.float64), row_ids(row_splits), tf.size(row_splits) - 1
    )
    return tf.cast(total, values.dtype)


def max_rows(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Each row's greatest step, and the lowest number of the type for an empty row."""
    if basic.is_needed(row_splits):
        return tf.reduce_max(basic.pad(values, row_splits, basic.width(row_splits), values.dtype.min), 1)
    return tf.math.unsorted_segment_max(values, row_ids(row_splits), tf.size(row_splits) - 1)


def repeat_rows(vectors: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Each row's entry at each of its steps. The gradient is a sum over the row, as in `sum_rows`."""
    widen = vectors.dtype.is_floating and not basic.is_needed(row_splits)
    wide = tf.cast(vectors, tf.float64) if widen else vectors
    return tf.cast(take(wide, row_ids(row_splits)), vectors.dtype)


def where_rows(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """`tf.where` with one condition for each entry of the first axis."""
    return tf.where(tf.reshape(condition, [-1, *[1] * (chosen.shape.rank - 1)]), chosen, otherwise)


def reverse_rows(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    with host.scope():
        ends = tf.gather(row_splits[:-1] + row_splits[1:] - 1, row_ids(row_splits))
        mirrored = ends - tf.range(row_splits[-1])
    return take(values, mirrored)


def edge_steps(values: tf.Tensor, row_splits: tf.Tensor, *, last: bool) -> tf.Tensor:
    """Each row's first or last step, and zeros for an empty row."""
    lengths = lengths_of(row_splits)
    positions = row_splits[1:] - 1 if last else row_splits[:-1]
    if basic.is_needed(row_splits):
        return tf.gather(basic.with_filler(values, 0), tf.where(lengths > 0, positions, row_splits[-1]))
    rows = true_positions(lengths)
    return put(take(values, tf.gather(positions, rows)), rows, tf.size(lengths))


def take_rows(tensor: tf.Tensor | tf.RaggedTensor, rows: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
    """Quicker than a ragged `tf.gather`, which copies one number at a time."""
    if not isinstance(tensor, tf.RaggedTensor):
        return tf.gather(tensor, rows)
    steps, row_splits = ranges(tf.gather(tensor.row_splits, rows), tf.gather(tensor.row_splits, rows + 1))
    return tf.RaggedTensor.from_row_splits(take_rows(tensor.values, steps), row_splits, validate=False)


def join_rows(first: tf.RaggedTensor, second: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each row of the first, followed by that of the second."""
    splits = [tf.cast(own.row_splits, tf.int64) for own in (first, second)]
    lengths = lengths_of(splits[0])
    times, row_splits = ranges(tf.zeros_like(lengths), lengths + lengths_of(splits[1]))
    starts = (splits[0][:-1], splits[0][-1] + splits[1][:-1] - lengths)
    own, other, count = (tf.gather(column, row_ids(row_splits)) for column in (*starts, lengths))
    values = take(tf.concat([first.values, second.values], 0), tf.where(times < count, own, other) + times)
    return tf.RaggedTensor.from_row_splits(values, row_splits, validate=False)
