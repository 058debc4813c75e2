"""Pooling over windows that never leave their row."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.engines import working_dtype
from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Shape
from varseq_tf.flat.windows import Windows, fold, read
from varseq_tf.layers.base import register
from varseq_tf.layers.sliding import Windowed


class _Pooling(Windowed):
    def __init__(self, pool_size: int | Sequence[int] = 2, *args: Any, **kwargs: Any) -> None:
        super().__init__(pool_size, *args, **kwargs)
        checks.positive_integer("strides", self.strides[0])
        if str(self.padding).lower() not in ("valid", "same"):
            raise ValueError(f'Expected `padding` to be "valid" or "same", got {self.padding!r}.')
        self.padding: str = self.padding.lower()

    def _taps(self) -> range:
        return range(self.pool_size[0])

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)


@register
class MaxPooling1D(_Pooling, keras.layers.MaxPooling1D):
    """`keras.layers.MaxPooling1D` for ragged or masked input. Lengths and masks are as for `Conv1D`.

    >>> vs.layers.MaxPooling1D(2, padding="same")(vs.ragged([[[1.0], [3.0], [-2.0]], [[5.0]]])).to_list()
    [[[3.0], [-2.0]], [[5.0]]]
    """

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        if not windows.is_narrow:
            return fold(tf.maximum, float("-inf"), values, windows)
        return greatest(read(values, windows.places(), float("-inf") if self.padding == "same" else 0))


@targets.primitive
def greatest(windows: tf.Tensor) -> tf.Tensor:
    """In pairs, so that the gradient of a tie goes to the first, as in Keras."""
    return functools.reduce(tf.maximum, tf.unstack(windows, axis=1))


@register
class AveragePooling1D(_Pooling, keras.layers.AveragePooling1D):
    """`keras.layers.AveragePooling1D` for ragged or masked input. Lengths and masks are as for `Conv1D`.

    >>> vs.layers.AveragePooling1D(2, padding="same")(vs.ragged([[[1.0], [3.0], [8.0]], [[5.0]]])).to_list()
    [[[2.0], [8.0]], [[5.0]]]
    """

    def __init__(self, pool_size: int | Sequence[int], *args: Any, **kwargs: Any) -> None:
        super().__init__(pool_size, *args, **kwargs)

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        values = tf.cast(values, working_dtype(self.compute_dtype))
        if windows.is_narrow:
            total = tf.reduce_sum(read(values, windows.places()), 1)
        else:
            total = fold(tf.add, 0, values, windows)
        return tf.cast(total / tf.cast(windows.bounds()[1][:, None], total.dtype), self.compute_dtype)
