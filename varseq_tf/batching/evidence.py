"""Keeps an answer for just as long as what it was read from stays the same."""

import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import tracing

_Answer = TypeVar("_Answer")
_PLAIN = (type(None), bool, int, str, bytes, type(...))
_UPKEEP = ("name", "input_spec", "build", "built")  # attributes of a layer that are no settings


class Answers:
    """The latest answer to each question."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[object, Any]] = {}

    def get(self, question: Hashable, evidence: object, work_out: Callable[[], _Answer]) -> _Answer:
        kept = self._kept.get(question)
        if kept is None or kept[0] != evidence:
            kept = self._kept[question] = (evidence, work_out())
        answer: _Answer = kept[1]
        return answer


class _Itself:
    """Equal only for the very same object, which it keeps alive so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def frozen(value: Any, symbol: Callable[[keras.KerasTensor], Hashable] = _Itself) -> Any:
    """What a value is now, in a form that can be compared later."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, keras.KerasTensor):
        return symbol(value)
    if isinstance(value, float | np.generic):
        return repr(value)
    if isinstance(value, list | tuple):
        return isinstance(value, list), *(frozen(own, symbol) for own in value)
    if isinstance(value, Mapping):
        return "dict", *((key, frozen(own, symbol)) for key, own in value.items())
    if isinstance(value, slice):
        return "slice", frozen((value.start, value.stop, value.step), symbol)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
        # One that is written inside a `call` is a new object each time.
        held = [tracing.attempt(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
        held += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return _Itself(value.__code__), *(_Itself(own) if callable(own) else frozen(own) for own in held)
    return _Itself(value)


def settings(operation: keras.Operation) -> tuple[object, ...]:
    """The public attributes, which are all that one of Keras's own layers or operations goes by."""
    public = {name: own for name, own in vars(operation).items() if name[0] != "_" and name not in _UPKEEP}
    mode = (operation.trainable, operation.compute_dtype) if isinstance(operation, keras.Layer) else None
    return type(operation), mode, frozen(public)


def parts(operation: keras.Operation) -> list[keras.Operation]:
    return keras_names.all_layers(operation) or [operation]


def has_users_code(operation: keras.Operation) -> bool:
    """If so, its `settings` do not tell what it will do: the code may read any variable of the program."""
    return not all(map(_is_stock, parts(operation)))


def _is_stock(operation: keras.Operation) -> bool:
    def is_library(own: object) -> bool:
        is_keras = keras_names.is_builtin(own) or keras_names.is_builtin(type(own))
        return own is None or is_keras or tensorflow_names.is_builtin(own)

    is_keras = keras_names.is_builtin(type(operation)) and not isinstance(operation, keras.layers.Lambda)
    return is_keras and is_library(getattr(operation, "activation", None))


def of_call(operations: list[keras.Operation], trace: Callable[[], tracing.Trial | Exception]) -> object:
    """All that a call of these goes by. Only a user's code costs a trace."""
    return list(map(settings, operations)) if all(map(_is_stock, operations)) else of_trace(trace())


def of_trace(trial: tracing.Trial | Exception) -> object:
    """What a trace did. The bodies of loops have new names each time, and nothing is proved of them."""
    if isinstance(trial, Exception):
        return type(trial)

    def described(op: tf.Operation) -> object:
        attributes = {n: own for n, own in op.node_def.attr.items() if not own.HasField("func")}
        return op.type, [tensor.name for tensor in op.inputs], attributes

    outputs = [
        (getattr(own, "name", None), getattr(own, "shape", None)) for own in keras.tree.flatten(trial.outputs)
    ]
    return (
        list(map(described, trial.graph.get_operations())),
        repr(outputs),
        trial.adds_loss,
        trial.changes_state,
    )
