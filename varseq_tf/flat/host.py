"""Keeps arithmetic on lengths and indices on the CPU of a machine that has a GPU.

TensorFlow puts every operation that it can on the GPU. But shapes, checks and cuDNN's lengths are read by
the host, which must then wait for all the work that the GPU has been given. Sending indices to the GPU needs
no such wait.

Take the shape of a tensor of values before entering `scope`: inside, the whole tensor would be copied.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from varseq_tf import targets

_Function = TypeVar("_Function", bound=Callable[..., Any])


def has_gpu() -> bool:
    """Whether this call may run on a GPU. An export is written for any machine, and names no device."""
    return bool(tf.config.list_logical_devices("GPU")) and not targets.current().exporting


def scope() -> contextlib.AbstractContextManager[object]:
    """Operations made inside run on the host. With no GPU it does nothing."""
    return tf.device("/device:CPU:0") if has_gpu() else contextlib.nullcontext()


def _inside(
    make: Callable[[], contextlib.AbstractContextManager[object]],
) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def placed(*args: Any, **kwargs: Any) -> Any:
            with make():
                return function(*args, **kwargs)

        return cast(_Function, placed)

    return decorate


pinned = _inside(scope)  # The whole function runs in `scope`.
# For a function that handles a whole data set, which TensorFlow would put on the first GPU.
for_data = _inside(lambda: tf.device("/device:CPU:0"))


def identity(tensor: tf.Tensor) -> tf.Tensor:
    """`tf.identity`, which would move row splits and masks to the GPU. Here only values go there."""
    is_index = isinstance(tensor, tf.Tensor) and not tensor.dtype.is_floating
    with scope() if is_index else contextlib.nullcontext():
        return tf.identity(tensor)
