"""Convolutions and pools over the steps, with any number of further axes.

The rows are laid end to end with gaps, so that no window reaches into two, and the operation runs once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.batching import sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.dilations import Dilated
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import features, layout, slicing
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import grid, host, segments


class _Window(NamedTuple):
    axis: int
    span: int
    stride: int
    is_same: bool

    @property
    def before(self) -> int:
        """What the operation puts in front of a whole number of strides."""
        return max(self.span - self.stride, 0) // 2 * self.is_same

    @property
    def gap(self) -> int:
        """In strides."""
        return math.ceil((self.span + self.before) / self.stride)

    def count(self, lengths: tf.Tensor) -> tf.Tensor:
        lost = 0 if self.is_same else self.span - 1
        return segments.quotient(tf.maximum(lengths - lost, 0) + self.stride - 1, self.stride)

    @host.pinned
    def starts(self, wide: Length, narrow: Length) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Where each row begins among the windows and among their results, and the size of those."""
        splits = segments.splits_of(narrow.lengths + self.gap) + self.gap
        spare = tf.maximum((narrow.lengths - 1) * self.stride + self.span - wide.lengths, 0)
        before = segments.quotient(spare, 2) * int(self.is_same)
        return splits[:-1] * self.stride - self.before + before, splits[:-1], splits[-1]


def _window(node: Node, x: Value, kernel: Value | None) -> _Window:
    need(x.dims[0] in (ROW, 1) and len(x.lengths) == 1 and node.attribute("padding") in (b"SAME", b"VALID"))
    need(node.attribute("data_format") in (b"NHWC", b"NDHWC", b"CHANNELS_LAST"))
    need(kernel is None or kernel.shared)
    (axis,) = x.step_axes
    need(0 < axis < len(x.dims) - 1 and all(isinstance(d, int) for d in x.dims[1:] if d is not x.lengths[0]))
    if kernel is None:
        span = node.attribute("ksize")[axis]
    else:
        span = (kernel.dims[axis - 1] - 1) * (node.attribute("dilations") or [1] * len(x.dims))[axis] + 1
    return _Window(axis, span, node.attribute("strides")[axis], node.attribute("padding") == b"SAME")


def _spaced(x: Value, axis: int, starts: tf.Tensor, size: tf.Tensor, filler: float) -> tf.Tensor:
    """As the operation takes it: one long row, with each row of the batch at its start."""
    length, steps = x.lengths[0], values.reshaped(x, [ROW, *x.dims[1:]]).data
    with host.scope():
        bounds = tf.concat([[0], tf.reshape(tf.stack([starts, starts + length.lengths], 1), [-1]), [size]], 0)
        parts = segments.row_ids(bounds)  # Gaps and rows take turns.
        rows = segments.quotient(parts, 2)
        shifts = tf.gather(tf.concat([length.splits[:-1] - starts, [0]], 0), rows)
        places = tf.where(parts > 2 * rows, tf.range(size) + shifts, length.total)
    spaced = tf.expand_dims(segments.take(grid.with_filler(steps, filler), places), 0)
    order = [0, *range(2, axis + 1), 1, *range(axis + 1, len(x.dims))]
    return tf.transpose(spaced, order) if axis > 1 else spaced


def _picked(x: Value, result: tf.Tensor, axis: int, starts: tf.Tensor, length: Length, node: Node) -> Value:
    shape = node.outputs[0].shape.merge_with([None, *result.shape[1:axis], None, *result.shape[axis + 1 :]])
    need(None not in (dims := [x.dims[0], *shape[1:axis], length, *shape[axis + 1 :]]))
    order = [0, axis, *range(1, axis), *range(axis + 1, len(dims))]
    steps = tf.transpose(result, order) if axis > 1 else result
    with host.scope():
        places = length.at_steps(starts) + length.times
    return x.like(segments.take(tf.reshape(steps, [-1, *values.fixed(dims)]), places), dims)


@rule("Conv Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D")
def slide(call: Call, node: Node, x: Value, *kernel: Value) -> Value:
    if all(isinstance(dim, int) for dim in x.dims[1:]):
        return features.on_images(call, node, x, *kernel)
    window = _window(node, x, next(iter(kernel), None))
    return _slid(node, x, window, lambda spaced: node.again([spaced, *(value.data for value in kernel)])[0])


@rule("Dilated", sizes=[2, 3])
def dilated(call: Call, node: Dilated, x: Value, kernel: Value, paddings: Value, crops: Value) -> Value:
    if all(isinstance(dim, int) for dim in x.dims[1:]):
        return features.on_images(call, node, x, kernel, paddings, crops)
    need(kernel.shared and x.dims[0] in (ROW, 1) and len(x.lengths) == 1 and ROW not in x.dims[1:])
    need((axis := x.step_axes[0]) < len(x.dims) - 1)
    # What only makes the length a multiple of the rate is cropped again.
    given = zip(sizes.read(paddings), sizes.read(crops), strict=True)
    ends: list[Any] = [sizes.compute("Sub", *pair) for pair in given]
    need(all(isinstance(end, int) and end >= 0 for end in ends))
    pairs = list(zip(ends[::2], ends[1::2], strict=True))
    rate, pair = node.rates[axis - 1], pairs[axis - 1]
    reach = (kernel.dims[axis - len(pairs) - 3] - 1) * rate
    need((is_same := pair == (reach // 2, reach - reach // 2)) or pair == (0, 0))
    # The steps will be a multiple of the rate, so the margins are constants.
    sides = zip([size or 0 for size in x.shape()[1:-1]], pairs, node.rates, strict=True)
    cropped = np.array([(0, -(size + sum(added)) % times) for size, added, times in sides], np.int32)
    margins = [tf.constant(cropped + pairs, tf.int32), tf.constant(cropped)]
    window = _Window(axis, reach + 1, 1, is_same)
    return _slid(node, x, window, lambda spaced: node.again([spaced, kernel.data, *margins])[0], rate)


def _slid(
    node: Node, x: Value, window: _Window, function: Callable[[tf.Tensor], tf.Tensor], multiple: int = 1
) -> Value:
    length = x.lengths[0]
    need(not length.parent)
    if (stream := length.stream) and (window.span, window.stride) != (1, 1):
        if window.is_same or window.stride > window.span:
            stream.refuse('its window looks ahead, or skips steps. Its padding must be "causal" or "valid"')
        data, length = stream.with_earlier(x.data, length, lambda n: window.count(n) * window.stride)
        x = x.same_numbers(data, x.with_dim(window.axis, length))
    keeps = window.stride == 1 and (window.is_same or window.span == 1)
    new = length if keeps else length.derive(window[1:], window.count)
    wide, narrow, size = window.starts(length, new)
    size = size if multiple == 1 else segments.quotient(size + multiple - 1, multiple) * multiple
    spaced = _spaced(x, window.axis, wide, size * window.stride, -math.inf if "MaxPool" in node.type else 0)
    result = function(spaced)
    found = _picked(x, result, window.axis, narrow, new, node)
    if "AvgPool" not in node.type or not window.is_same:
        return found
    # The gaps were counted as steps.
    ones = values.filled(x.rows, [*x.dims[:-1], 1], 1, x.dtype)
    ones = _spaced(ones, window.axis, wide, size * window.stride, 0)
    shares = tf.reduce_max(node.again([ones])[0], -1, keepdims=True) + tf.zeros_like(result)
    return found.like(found.data / _picked(x, shares, window.axis, narrow, new, node).data)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2", sizes=[0])
def transposed_convolution(call: Call, node: Node, shape: Value, kernel: Value, x: Value) -> Value:
    if all(isinstance(dim, int) for dim in x.dims[1:]):
        return features.on_images(call, node, values.filled(x.rows, [], 0, tf.int32), kernel, x, place=2)
    window = _window(node, x, kernel)
    length = x.lengths[0]
    dims = [sizes.dim_of(entry) for entry in layout.shape_of(shape, node.outputs[0])]
    new = dims[window.axis]
    need(values.lengths_in(dims) == [new] and not length.parent)
    if window.span > window.stride:
        slicing.whole_length(x, window.axis, "each step adds to the output of later ones")
    if new is not sizes.times(length, window.stride):
        new = new.derive("of steps", lambda numbers, steps: tf.where(steps > 0, numbers, 0 * numbers), length)
    wide, narrow, size = window.starts(new, length)
    total = size * window.stride + (0 if window.is_same else max(window.span - window.stride, 0))
    whole = tf.cast(tf.stack([1, *(total if isinstance(dim, Length) else dim for dim in dims[1:])]), tf.int32)
    result = node.again([whole, kernel.data, _spaced(x, window.axis, narrow, size, 0)])[0]
    return _picked(x, result, window.axis, wide, new, node)
