"""Index arithmetic in the operators that ONNX and LiteRT have: no ragged ops, searches or segment sums.

It works on a padded grid of rows x longest row. A request in those formats is already that large.
"""

import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import request_limits, segments, sequences
from varseq_tf.targets import Primitives


def is_one_row(row_splits: tf.Tensor) -> bool:
    return bool(row_splits.shape[0] == 2)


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
    # A request of no rows may claim any width, so no range of that width is made for it.
    count = tf.size(row_splits, row_splits.dtype) - 1
    if not is_one_row(row_splits):
        columns = request_limits.padding(columns, count * columns - row_splits[-1], values)
    used = columns if is_one_row(row_splits) else columns * tf.minimum(count, 1)
    slots = tf.where(
        is_real(row_splits, used), tf.expand_dims(row_splits[:-1], 1) + tf.range(used), row_splits[-1]
    )
    slots = slots if used is columns else tf.reshape(slots, [count, columns])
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


def to_tensor(
    ragged: tf.RaggedTensor, width: tf.Tensor | int | None = None, value: tf.Tensor | float | None = None
) -> tf.Tensor:
    values, row_splits = ragged.values, ragged.row_splits
    if isinstance(values, tf.RaggedTensor):
        values = to_tensor(values, None, value)
    if width is None:
        width = ragged.shape[1] or longest(row_splits[1:] - row_splits[:-1])
    padded = pad(values, row_splits, width, tf.zeros([], values.dtype) if value is None else value)
    return segments.with_shape(padded, [ragged.shape[0], None, *ragged.shape[2:]])


def row_ids(row_splits: tf.Tensor) -> tf.Tensor:
    return places(row_splits)[0]


def ranges(starts: tf.Tensor, limits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    rows, times = places(row_splits := segments.splits_of(limits - starts))
    return tf.gather(starts, rows) + times, row_splits


def sum_rows(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    padded = pad(values, row_splits, width(row_splits))
    is_narrow = is_one_row(row_splits) or targets.is_one_row()  # LiteRT has no float64.
    wide = padded if is_narrow else tf.cast(padded, tf.float64)
    return tf.cast(tf.reduce_sum(wide, 1), values.dtype)


def max_rows(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(pad(values, row_splits, width(row_splits), values.dtype.min), 1)


def repeat_rows(vectors: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    return tf.gather(vectors, row_ids(row_splits))


def edge_steps(values: tf.Tensor, row_splits: tf.Tensor, *, last: bool) -> tf.Tensor:
    starts, ends = row_splits[:-1], row_splits[1:]
    return tf.gather(
        with_filler(values, 0), tf.where(ends > starts, ends - 1 if last else starts, row_splits[-1])
    )


def sines(
    positions: tf.Tensor, row_splits: tf.Tensor, rates: np.ndarray, phases: np.ndarray, dtype: str
) -> tf.Tensor:
    """LiteRT has no float64, and OpenVINO no int64. So whole turns are taken off exactly in float32."""
    shifts = np.array([1, 2**10, 2**20])
    ends = [positions % 2**10, positions % 2**20, positions]
    digits = [
        tf.cast(end - start, tf.float32) / float(shift)
        for start, end, shift in zip([0, *ends], ends, shifts, strict=False)
    ]
    turns = shifts[:, None] * rates / (2 * np.pi) % 1
    rounded = np.round(turns * 2**12) / 2**12
    coarse, fine = (
        sum(digit[:, None] * own for digit, own in zip(digits, part.astype("float32"), strict=True))
        for part in (rounded, turns - rounded)
    )
    return tf.cast(tf.sin((coarse - tf.floor(coarse) + fine) * (2 * np.pi) + phases.astype("float32")), dtype)


PRIMITIVES: Primitives = {
    segments.longest: longest,
    segments.row_ids: row_ids,
    segments.ranges: ranges,
    segments.sum_rows: sum_rows,
    segments.max_rows: max_rows,
    segments.repeat_rows: repeat_rows,
    segments.edge_steps: edge_steps,
    segments.sines: sines,
    sequences.to_tensor: to_tensor,
}
