"""Sums and products over windows of flat values, in memory that does not grow with a wide window's size."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import segments

_TAPS_AT_ONCE = 64
# From windows [outputs, taps, features] and their part of the kernel, to [outputs, columns]. Linear in each.
Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Windows(NamedTuple):
    """Positions in the values, each `[outputs, 1]`."""

    origin: tf.Tensor  # of the first tap, which may be before the row
    start: tf.Tensor  # of the row
    end: tf.Tensor
    taps: range  # the places in a window that are read

    @property
    def is_narrow(self) -> bool:
        return len(self.taps) <= _TAPS_AT_ONCE

    def places(self, taps: tf.Tensor | None = None) -> tf.Tensor:
        """`[outputs, taps]`, for `read`: one more than each position, and 0 outside the row."""
        positions = self.origin + (tf.constant(list(self.taps), tf.int64) if taps is None else taps)
        return tf.where((positions >= self.start) & (positions < self.end), positions + 1, 0)

    def bounds(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Where each window starts within its row, and its steps there. For taps with no gaps."""
        first = tf.maximum(self.origin, self.start)
        return first[:, 0], (tf.minimum(self.origin + len(self.taps), self.end) - first)[:, 0]


def read(values: tf.Tensor, places: tf.Tensor, outside: float = 0) -> tf.Tensor:
    return segments.take(
        tf.concat([tf.constant(outside, values.dtype, [1, values.shape[1]]), values], 0), places
    )


def fold(
    combine: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], neutral: float, values: tf.Tensor, windows: Windows
) -> tf.Tensor:
    """Combines each window's steps in order, from blocks of 1, 2, 4... steps: one for each bit of its size.

    Differences of running sums would be shorter, but would let one row's NaN or rounding reach the next.
    """
    position, left = windows.bounds()
    count = tf.shape(values, tf.int64)[0]
    steps, _ = segments.times(count[None])
    blocks, total = values, None
    for level in range(len(windows.taps).bit_length()):
        if level:
            later = tf.minimum(steps + 2 ** (level - 1), count - 1)
            blocks = combine(blocks, segments.take(blocks, later))
        half = segments.quotient(left, 2)
        bit = left - 2 * half
        part = read(blocks, bit * (position + 1), neutral)
        total = part if total is None else combine(total, part)
        position, left = position + bit * 2**level, half
    return total


def convolve(product: Product, values: tf.Tensor, kernel: tf.Tensor, windows: Windows) -> tf.Tensor:
    """The kernel's first axis is that of the taps. A wide one is applied in parts, one after another."""
    if windows.is_narrow or targets.current().exporting:  # The converters have no rule for the loop.
        return product(read(values, windows.places()), kernel)
    size, dilation, dtype = _TAPS_AT_ONCE, windows.taps.step, values.dtype
    wide = tf.float64 if dtype == tf.float64 else tf.float32  # for the sums over the parts
    count = -(-len(windows.taps) // size)
    # Parts that reach into no row are left out.
    first = tf.maximum(tf.reduce_min(windows.start - windows.origin), 0) // (size * dilation)
    last = tf.minimum(segments.longest((windows.end - windows.origin)[:, 0]) // (size * dilation) + 1, count)

    def places(part: tf.Tensor) -> tf.Tensor:
        taps = part * size + tf.range(size, dtype=tf.int64)
        return windows.places(taps * dilation) * tf.cast(taps < len(windows.taps), tf.int64)

    def over_parts(add: Callable[..., list[tf.Tensor]], totals: list[tf.Tensor]) -> list[tf.Tensor]:
        def body(part: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            new = add(part, *totals)
            return part + 1, [tf.ensure_shape(a, b.shape) for a, b in zip(new, totals, strict=True)]

        return tf.while_loop(lambda part, _: part < last, body, (first, totals), parallel_iterations=1)[1]

    @tf.custom_gradient  # TensorFlow's own would keep the windows of all the parts.
    def apply(values: tf.Tensor, parts: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list[tf.Tensor]]]:
        unseen = tf.stop_gradient(values), tf.stop_gradient(parts)  # An eager tape would keep them too.

        def forward(part: tf.Tensor, total: tf.Tensor) -> list[tf.Tensor]:
            return [total + product(read(unseen[0], places(part)), segments.take(unseen[1], part))]

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            def backward(part: tf.Tensor, of_values: tf.Tensor, of_parts: tf.Tensor) -> list[tf.Tensor]:
                factors = [tf.identity(values), segments.take(parts, part)]
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(factors)
                    outputs = product(read(factors[0], places(part)), factors[1])
                a, b = tape.gradient(outputs, factors, tf.convert_to_tensor(upstream))
                return [of_values + a, tf.tensor_scatter_nd_add(of_parts, part[None, None], b[None])]

            return over_parts(backward, [tf.zeros_like(values), tf.zeros_like(parts)])

        columns = product(tf.zeros([1, size, values.shape[1]], wide), tf.zeros(parts.shape[1:], wide)).shape[
            1
        ]
        zeros = tf.zeros([tf.shape(windows.origin)[0], columns], wide)
        return over_parts(forward, [zeros])[0], gradient

    padded = tf.pad(tf.cast(kernel, wide), [[0, count * size - len(windows.taps)], [0, 0], [0, 0]])
    return tf.cast(apply(tf.cast(values, wide), tf.reshape(padded, [count, size, *kernel.shape[1:]])), dtype)
