"""Index arithmetic in the operators that ONNX and LiteRT have: no ragged ops, searches or segment sums.

It works on a padded grid of rows x longest row. A request in those formats is already that large.
"""

import tensorflow as tf

from varseq_tf.ops import targets
from varseq_tf.ops.aliases import Shape


def is_needed(row_splits: tf.Tensor) -> bool:
    """Whether to use this module. Any export of exactly one row does, since it may be converted to LiteRT."""
    target = targets.current()
    return target.is_converted or (target.exporting and is_one_row(row_splits))


def is_one_row(row_splits: tf.Tensor) -> bool:
    return bool(row_splits.shape[0] == 2)


def quotient(count: tf.Tensor, divisor: int) -> tf.Tensor:
    """`//` on a number of steps. LiteRT lacks it for int64."""
    if not targets.current().may_be_litert or not tf.is_tensor(count):
        return count // divisor
    return tf.cast(tf.cast(count, tf.int32) // divisor, count.dtype)


def with_shape(tensor: tf.Tensor, shape: Shape) -> tf.Tensor:
    """`tf.ensure_shape`, which LiteRT lacks."""
    if not targets.current().may_be_litert:
        return tf.ensure_shape(tensor, shape)
    tensor = tf.identity(tensor)
    tensor.set_shape(shape)
    return tensor


def longest(lengths: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.concat([lengths, tf.zeros([1], lengths.dtype)], 0))


def places(row_splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The row and the time of each step: [0, 2, 2, 3] gives [0, 0, 2] and [0, 1, 0]."""
    if is_one_row(row_splits):
        times = tf.range(row_splits[1])
        return tf.zeros_like(times), times
    found = tf.cast(tf.where(is_real(row_splits, width(row_splits))), row_splits.dtype)
    return tf.gather(found, 0, axis=1), tf.gather(found, 1, axis=1)


def width(row_splits: tf.Tensor) -> tf.Tensor:
    """The grid's number of columns: at least one, since many operators fail on none."""
    return tf.maximum(longest(row_splits[1:] - row_splits[:-1]), 1)


def is_real(row_splits: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.range(columns) < tf.expand_dims(row_splits[1:] - row_splits[:-1], 1)


def with_filler(values: tf.Tensor, fill: float) -> tf.Tensor:
    """One more step at the end, for a gather to read where there is nothing."""
    shape = tf.concat([[1], tf.shape(values)[1:]], 0)
    return tf.concat([values, tf.fill(shape, tf.cast(fill, values.dtype))], 0)


def pad(
    values: tf.Tensor,
    row_splits: tf.Tensor,
    columns: tf.Tensor | int,
    fill: tf.Tensor | float = 0,
    *,
    time_major: bool = False,
) -> tf.Tensor:
    """`[rows, columns, ...]` from the steps `[N, ...]`."""
    columns = tf.cast(columns, row_splits.dtype)
    slots = tf.expand_dims(row_splits[:-1], 1) + tf.range(columns)
    slots = tf.where(is_real(row_splits, columns), slots, row_splits[-1])
    padded = tf.gather(with_filler(values, fill), tf.transpose(slots) if time_major else slots)
    rows = None if row_splits.shape[0] is None else row_splits.shape[0] - 1
    padded.set_shape([*([None, rows] if time_major else [rows, None]), *values.shape[1:]])
    return padded


def unpad(padded: tf.Tensor, row_splits: tf.Tensor, *, time_major: bool = False) -> tf.Tensor:
    """The steps `[N, ...]` from `[rows, columns, ...]`."""
    rows, times = places(row_splits)
    outer, inner = (times, rows) if time_major else (rows, times)
    steps = tf.reshape(padded, [-1, *padded.shape[2:]])
    return tf.gather(steps, outer * tf.shape(padded, row_splits.dtype)[1] + inner)


def to_tensor(ragged: tf.RaggedTensor, columns: tf.Tensor | int | None, fill: tf.Tensor | float) -> tf.Tensor:
    """`RaggedTensor.to_tensor`. `columns` may give the size of the second axis."""
    values, row_splits = ragged.values, ragged.row_splits
    if isinstance(values, tf.RaggedTensor):
        values = to_tensor(values, None, fill)
    if columns is None:
        columns = ragged.shape[1] or longest(row_splits[1:] - row_splits[:-1])
    return pad(values, row_splits, columns, fill)
