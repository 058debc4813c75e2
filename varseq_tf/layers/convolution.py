"""Convolutions whose windows never leave their row."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf.engines.native import step_ops
from varseq_tf.flat.windows import Windows, convolve
from varseq_tf.layers import fused
from varseq_tf.layers.base import register
from varseq_tf.layers.sliding import Windowed

_MOST_NATIVE_TAPS = 2**14  # The op reads every tap, even those that reach into no row.


@register
class Conv1D(Windowed, keras.layers.Conv1D):
    """`keras.layers.Conv1D` for ragged or masked input: each row is convolved as if it were alone.

    >>> x = vs.ragged([np.ones((7, 3)), np.ones((2, 3))])
    >>> vs.layers.Conv1D(4, 3, padding="same", strides=2)(x).row_lengths().numpy()
    array([4, 1])
    >>> vs.layers.Conv1D(4, 3)(x).row_lengths().numpy()  # a row shorter than the window becomes empty
    array([5, 0])

    The arguments and weights are Keras's. Where the lengths change, padded input gives output that is
    padded on the right, with a new mask.
    """

    def __init__(self, filters: int, kernel_size: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(filters, kernel_size, *args, **kwargs)

    def _features_in(self) -> int:
        return int(self.kernel.shape[1] * self.groups)

    def _features_out(self, features: int) -> int:
        return int(self.filters)

    def _slide(
        self, values: tf.Tensor, row_splits: tf.Tensor, padding: str, training: bool | None
    ) -> tf.Tensor:
        window = step_ops.Window(self.kernel_size[0], self.dilation_rate[0], self.strides[0], padding)
        fits = self.groups == 1 and window.taps <= _MOST_NATIVE_TAPS and fused.is_flat(self, values)
        outputs = fused.convolve(self, values, training, row_splits, window) if fits else None
        return super()._slide(values, row_splits, padding, training) if outputs is None else outputs

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        return _activated(self, convolve(self._product, values, tf.convert_to_tensor(self.kernel), windows))

    def _product(self, windows: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        depth = kernel.shape[0] * kernel.shape[1]
        groups = zip(*(tf.split(own, self.groups, axis=2) for own in (windows, kernel)), strict=True)
        return tf.concat([tf.reshape(a, [-1, depth]) @ tf.reshape(b, [depth, -1]) for a, b in groups], 1)


class _MayBeCausal(Windowed):
    """For a Keras layer that lacks padding="causal". Its first argument after the strides is the padding."""

    def __init__(
        self, sizes: tuple[Any, ...], strides: Any = 1, padding: str = "valid", *args: Any, **kwargs: Any
    ) -> None:
        is_causal = isinstance(padding, str) and padding.lower() == "causal"
        super().__init__(*sizes, strides, "valid" if is_causal else padding, *args, **kwargs)
        if is_causal:
            self.padding = "causal"


@register
class DepthwiseConv1D(_MayBeCausal, keras.layers.DepthwiseConv1D):
    """`keras.layers.DepthwiseConv1D` for ragged or masked input. It pads as `Conv1D` does.

    >>> vs.layers.DepthwiseConv1D(3, depth_multiplier=2)(vs.ragged([np.ones((7, 3)), np.ones((2, 3))])).shape
    TensorShape([2, None, 6])
    """

    def __init__(self, kernel_size: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        super().__init__((kernel_size,), *args, **kwargs)

    def _features_in(self) -> int:
        return int(self.kernel.shape[1])

    def _features_out(self, features: int) -> int:
        return int(features * self.depth_multiplier)

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        return _activated(self, convolve(_depthwise, values, tf.convert_to_tensor(self.kernel), windows))


@register
class SeparableConv1D(_MayBeCausal, keras.layers.SeparableConv1D):
    """`keras.layers.SeparableConv1D` for ragged or masked input. It pads as `Conv1D` does.

    >>> vs.layers.SeparableConv1D(4, 3)(vs.ragged([np.ones((7, 3)), np.ones((2, 3))])).shape
    TensorShape([2, None, 4])
    """

    def __init__(self, filters: int, kernel_size: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        super().__init__((filters, kernel_size), *args, **kwargs)

    def _features_in(self) -> int:
        return int(self.depthwise_kernel.shape[1])

    def _features_out(self, features: int) -> int:
        return int(self.filters)

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        mixing = tf.reshape(tf.convert_to_tensor(self.pointwise_kernel), [-1, self.filters])
        kernel = tf.convert_to_tensor(self.depthwise_kernel)
        return _activated(self, convolve(_depthwise, values, kernel, windows) @ mixing)


def _depthwise(windows: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    _, features, multiplier = kernel.shape
    filters = tf.unstack(kernel, axis=2)
    outputs = tf.stack([tf.reduce_sum(windows * own, 1) for own in filters], 2)
    return tf.reshape(outputs, [-1, features * multiplier])


def _activated(layer: Windowed, outputs: tf.Tensor) -> tf.Tensor:
    return layer.activation(outputs + tf.convert_to_tensor(layer.bias) if layer.use_bias else outputs)
