"""Where data is kept: in host memory, and without the two copies that `tf.constant` makes of an array."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # TensorFlow copies memory that is aligned less strictly.
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def on_host(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a function that handles a whole data set, which TensorFlow would put on the first GPU."""

    @functools.wraps(function)
    def placed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with tf.device("/device:CPU:0"):
            return function(*args, **kwargs)

    return placed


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
