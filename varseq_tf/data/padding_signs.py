"""Tells from its values that a dense array is padded, so that the padding is never read as data."""

import tensorflow as tf

from varseq_tf.flat import host


@host.pinned
def is_padded(array: tf.Tensor) -> tf.Tensor:
    """Whether blank steps gather at one end of the rows of `[rows, steps, ...]`."""
    signs = [_gather_at_the_end(steps, 1) for steps in _both_ways(_whole_steps(_is_blank(array)))]
    if _has_sign(array):
        # A negative whole number, such as -1 or -999. One step of it may well be data.
        ends = tf.concat([array[:, :1], array[:, -1:]], 1)
        filler = tf.reduce_min(tf.where(tf.floor(ends) == ends, ends, 0) if array.dtype.is_floating else ends)
        filled = _whole_steps(array == filler) & (filler < 0)
        signs += [_gather_at_the_end(steps, 2) for steps in _both_ways(filled)]
    return tf.reduce_any(signs)


@host.pinned
def is_padded_on_the_left(array: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Whether `real`, which takes the first steps of each row, would keep padding and lose data."""
    right, left = (tf.boolean_mask(array, ~steps) for steps in _both_ways(real))
    repeats = [tf.reduce_all(_is_blank(side)) | _is_one_value(side) for side in (right, left)]
    # A few steps may be equal by chance, but padding is blank, or negative to be unlike any id.
    could_pad = _is_blank(right) | (right < 0) if _has_sign(right) else _is_blank(right)
    is_plain = tf.reduce_all(_is_blank(left)) & ~(repeats[0] & tf.reduce_all(could_pad))
    return is_plain | (repeats[1] & ~repeats[0])


def _both_ways(steps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return steps, tf.reverse(steps, [1])


def _is_blank(values: tf.Tensor) -> tf.Tensor:
    """0, NaN or empty text."""
    blank = values == tf.zeros([], values.dtype)
    return blank | tf.math.is_nan(values) if values.dtype.is_floating else blank


def _whole_steps(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(flags, list(range(2, flags.shape.rank)))


def _has_sign(values: tf.Tensor) -> bool:
    return bool(values.dtype.is_floating or (values.dtype.is_integer and not values.dtype.is_unsigned))


def _is_one_value(values: tf.Tensor) -> tf.Tensor:
    values = tf.reshape(values, [-1])
    return tf.reduce_all(values == values[:1])


def _gather_at_the_end(blank: tf.Tensor, shortest: int) -> tf.Tensor:
    """Zeros that are data lie anywhere in a row, or at the same place in all. Padding does neither."""
    width = tf.shape(blank)[1]
    at_end = tf.reduce_sum(tf.math.cumprod(tf.cast(blank, tf.int32), 1, reverse=True), 1)
    elsewhere = tf.reduce_sum(tf.cast(blank, tf.int32)) - tf.reduce_sum(at_end)
    # A row with nothing in it is padded only if no other row has zeros for data.
    counted = tf.where((at_end == width) & (elsewhere > 0), 0, at_end)
    longest = tf.reduce_max(counted)
    stands_out = (longest > 1) | ((longest >= shortest) & (tf.reduce_min(counted) == 0) & (elsewhere == 0))
    return (width > 1) & ~tf.reduce_all(blank) & stands_out & (tf.reduce_sum(counted) > 2 * elsewhere)
