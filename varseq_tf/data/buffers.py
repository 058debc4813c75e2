"""Turns an array into a tensor without the two copies that `tf.constant` makes."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # TensorFlow copies memory that is aligned less strictly.


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def adopt(array: np.ndarray) -> tf.Tensor:
    """A tensor that may share the array's memory, which must never be written again."""
    return tf.constant(_Disguised(array) if tf.executing_eagerly() else array)


class _Disguised:
    """TensorFlow makes a defensive copy of an ndarray, but not of what `__array__` returns."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._array if dtype is None else self._array.astype(dtype, copy=False)
