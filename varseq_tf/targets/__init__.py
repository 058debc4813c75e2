"""What a call is being run or traced for: this process, or an export.

A few functions are primitives. A format that lacks their operators gives its own in their place.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from varseq_tf._compat import keras_names, tensorflow_names

_Function = TypeVar("_Function", bound=Callable[..., Any])
Primitives = dict[Any, Any]  # from a primitive to the function that replaces it


@dataclasses.dataclass(frozen=True)
class Target:
    exporting: bool = False  # use only TensorFlow's own CPU ops, arranged for inference
    limits_padding: bool = False  # refuse a small request that would be padded into a huge tensor
    keeps_state: bool = True  # if not, stateful layers start from zeros and leave their state alone
    streaming: bool = False  # the input is one chunk of its rows
    learning: bool = False  # a gradient is taken of the chunk
    one_row: bool = False  # a dense input is one row, which may be too short for Keras's own layers
    traces_all: bool = False  # layers are traced even where they get no sequences, to see inside
    loses_lengths: bool = False  # the exporter gives ragged inputs a dense signature
    private: bool = False  # the trace is run by the package, and never handed to the user
    engines: tuple[str, ...] = ()  # those to try before the portable one, in an export
    primitives: Primitives = dataclasses.field(default_factory=dict)


class Unconvertible(ValueError):
    """A call has no form in the target's operators. The message ends the sentence "It ..."."""


IN_PROCESS, _PRIVATE = Target(), Target(private=True)
# `keras.Model.export` or `tf.saved_model.save`, which cannot be told a target. `serving` adds its primitives.
OTHER_EXPORTER = Target(exporting=True, limits_padding=True, loses_lengths=True)

_chosen: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def current() -> Target:
    return _chosen.get() or (OTHER_EXPORTER if tensorflow_names.is_saving() else IN_PROCESS)


@contextlib.contextmanager
def using(target: Target) -> Iterator[None]:
    """A scope and not an argument, because the call may pass through a user's own `call`."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)


def privately() -> contextlib.AbstractContextManager[None]:
    return using(_PRIVATE if current() is IN_PROCESS else current())


def primitive(default: _Function) -> _Function:
    @functools.wraps(default)
    def call(*args: Any, **kwargs: Any) -> Any:
        return current().primitives.get(call, default)(*args, **kwargs)

    return cast(_Function, call)


def is_one_row() -> bool:
    return current().one_row


def keeps_state() -> bool:
    return current().keeps_state


def is_inference() -> bool:
    """Whether this is an export or a stream, in which no gradient is taken."""
    return current().exporting or (current().streaming and not current().learning)


def is_real_call() -> bool:
    """Whether a layer is getting a user's batch, and is not being built, checked or exported."""
    return any(current() is own for own in (IN_PROCESS, _PRIVATE)) and not keras_names.is_inferring_shapes()


def loses_lengths() -> bool:
    return current().loses_lengths or keras_names.is_exporting_onnx()
