"""Tells in microseconds whether the Python values that a model's code may read are as they were."""

import dis
import functools
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import evidence
from varseq_tf.ops import attributes, tracing

# What training and the package leave on a model. No `call` goes by these.
_UPKEEP = (
    *("history", "optimizer", "loss", "compiled", "stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function", "_compile_config", "_compile_loss"),
    *("_compile_metrics", "_loss_tracker", "_eval_epoch_iterator", "_programs", "_objective"),
)
_CHANGEABLE = (list, dict, set, np.ndarray)


class Watch:
    """Follows the attributes of the layers, of their classes and of the plain objects that they hold, and the
    global variables that their methods name. Two equal `settings` stand for the same trace."""

    def __init__(self, model: keras.Model) -> None:
        self._places: list[tuple[Mapping[str, Any], list[object]]] = []
        self._names: list[tuple[Mapping[str, Any], str, object]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._contents: list[tuple[object, object]] = []
        self._seen: set[int] = set()
        self.settings: list[object] = []
        for layer in keras_names.all_layers(model):
            names = [name for name in vars(layer) if name not in _kerass_own()]
            if isinstance(layer, keras.Model):
                names = [
                    name
                    for name in names
                    if name not in _UPKEEP and not name.startswith(("_varseq", "_self_"))
                ]
            self.settings.append(layer.dtype_policy.name)
            self._follow_object(layer, names)

    def holds(self) -> bool:
        return (
            all(
                len(own) == len(old) and all(map(operator.is_, own.values(), old))
                for own, old in self._places
            )
            and all(own.get(name) is old for own, name, old in self._names)
            and all(cell.cell_contents is old for cell, old in self._cells)
            and all(_frozen(own) == old for own, old in self._contents)
        )

    def _follow_object(self, owner: object, names: Iterable[str]) -> None:
        self._places.append((vars(owner), list(vars(owner).values())))
        is_users = attributes.is_users_class(type(owner))
        for name in names:
            value = vars(owner)[name]
            if is_users or not name.startswith("_") or not isinstance(value, _CHANGEABLE):
                self.settings.append(name)
                self._follow(value, may_change=is_users or name == "arguments")
        for kind in filter(attributes.is_users_class, type(owner).__mro__[:-1]):
            self._follow(kind)

    def _follow(self, value: Any, *, may_change: bool = True) -> None:
        self.settings.append(_frozen(value))
        if (
            id(value) in self._seen
            or isinstance(value, keras.Operation | keras.Variable)
            or tf.is_tensor(value)
        ):
            return
        self._seen.add(id(value))
        if isinstance(value, _CHANGEABLE):
            if may_change:
                self._contents.append((value, self.settings[-1]))
        elif isinstance(value, types.MethodType):
            self._follow(value.__func__)
        elif isinstance(value, property):
            self._follow(value.fget)
        elif isinstance(value, types.FunctionType) and _is_users(value.__module__):
            self._follow_names(value.__globals__, _globals_of(value.__code__))
            for cell in value.__closure__ or ():
                if not isinstance(held := tracing.attempt(getattr, cell, "cell_contents"), Exception):
                    self._cells.append((cell, held))
                    self._follow(held)
        elif isinstance(value, type):
            if _is_users(value.__module__):
                self._follow_names(vars(value), [own for own in vars(value) if not own.startswith("__")])
        elif _is_users(type(value).__module__) and hasattr(value, "__dict__") and not callable(value):
            self._places.append((vars(value), list(vars(value).values())))
            self.settings.append(
                evidence.frozen({n: own for n, own in vars(value).items() if np.isscalar(own)})
            )

    def _follow_names(self, place: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if name in place and not isinstance(place[name], types.ModuleType):
                self._names.append((place, name, place[name]))
                self._follow(place[name])


def _globals_of(code: types.CodeType) -> list[str]:
    names = [own.argval for own in dis.get_instructions(code) if own.opname == "LOAD_GLOBAL"]
    return names + [
        name for own in code.co_consts if isinstance(own, types.CodeType) for name in _globals_of(own)
    ]


def _frozen(value: Any) -> object:
    return frozenset(value) if isinstance(value, set) else evidence.frozen(value)


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in ("keras", "tensorflow", "varseq_tf", "numpy", "builtins")


@functools.cache
def _kerass_own() -> frozenset[str]:
    """The attributes that every layer has, or gets from being built and called."""
    with tf.init_scope():
        layer = keras.layers.Identity(name="identity")
        layer(keras.KerasTensor((1, 1)))
    return frozenset(vars(layer)) | {"_built_on_ragged", "_return_attention_scores", "_parent_path"}
