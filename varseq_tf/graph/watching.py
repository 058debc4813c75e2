"""Tells in microseconds whether the Python values that a model's code may read are as they were.

It starts from the layers, and follows each name that a user's code mentions: through attributes, classes,
modules and global variables. So `config.model.scale` is followed, and a vocabulary beside it is not.
"""

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, MutableSequence, MutableSet
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import evidence
from varseq_tf.ops import tracing

# What training and the package leave on a model. No `call` goes by these.
_UPKEEP = (
    *("history", "optimizer", "loss", "compiled", "stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function", "_compile_config", "_compile_loss"),
    *("_compile_metrics", "_loss_tracker", "_eval_epoch_iterator", "_programs", "_objective"),
)
# What a call reads by way of Keras or the package, though no code of the user's may mention it.
_READ_FOR_US = ("call", "call_flat", "compute_mask", "get_initial_state", "arguments")
_READS_ANY_NAME = {"getattr", "vars", "globals", "__dict__", "asdict", "astuple", "attrgetter"}
# Their functions give the same for the same arguments.
_LIBRARIES = {"keras", "tensorflow", "varseq_tf", "numpy", "builtins", "math", "operator", "functools", "re"}
_LIBRARIES |= {"itertools", "collections", "types", "typing", "abc", "enum", "dataclasses", "contextlib"}
# Where methods, properties, partial functions and decorators keep what they stand for.
_FUNCTIONS = ("__func__", "fget", "func", "__wrapped__")
_WRAPPED = (*_FUNCTIONS, "__self__", "args", "keywords")
_NOT_IN_A_CALL = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__")


class Watch:
    """Two equal `settings` stand for the same trace, unless something is `unknown`."""

    def __init__(self, model: keras.Model) -> None:
        self.settings: list[object] = []
        self.unknown: str | None = None  # something that the code reads, and that may change unseen
        self._held: list[tuple[Callable[[], Collection[object]], list[object]]] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._mentioned: set[str] = set(_READ_FOR_US)
        self._unread: list[tuple[Mapping[str, Any], str]] = []  # until some code mentions the name
        self._classes: set[tuple[type, bool]] = set()
        self._pending: list[Any] = list(keras_names.all_layers(model))
        seen: dict[int, tuple[int, object]] = {}  # It keeps each alive, so that no other gets its id.
        while self._pending and not self.unknown:
            for value in self._pending:  # It grows.
                if id(value) in seen:
                    self.settings.append(seen[id(value)][0])
                else:
                    seen[id(value)] = len(seen), value
                    self._follow(value)
            self._pending, unread, self._unread = [], self._unread, []
            for place, name in unread:
                if name in self._mentioned or self._mentioned & _READS_ANY_NAME:
                    self._hold(functools.partial(_entry, place, name))
                else:
                    self._unread.append((place, name))

    def holds(self) -> bool:
        for read, old in self._held:
            if len(new := read()) != len(old) or not all(map(operator.is_, new, old)):
                return False
        return all(array.tobytes() == old for array, old in self._arrays)

    def _hold(self, read: Callable[[], Collection[object]], *, follow: bool = True) -> None:
        """`read` must go on giving the very same objects."""
        self._held.append((read, values := list(read())))
        self._pending += values if follow else []

    def _follow(self, value: Any) -> None:
        is_container = isinstance(value, Mapping | MutableSequence | MutableSet | tuple)
        self.settings.append((type(value), len(value)) if is_container else evidence.frozen(value))
        if tf.is_tensor(value) or isinstance(value, keras.Variable):
            return
        if isinstance(value, np.ndarray):
            self._arrays.append((value, value.tobytes()))
        elif isinstance(value, types.ModuleType):
            self._offer(vars(value) if not _is_library(value.__name__) else {})
        elif isinstance(value, type):
            self._follow_class(value, is_made=not issubclass(value, keras.Operation))
        elif isinstance(value, types.FunctionType) and not _is_library(value.__globals__.get("__name__")):
            self._follow_function(value)
        else:
            if is_container:
                self._hold(functools.partial(_contents, value))
            self._follow_object(value)

    def _follow_object(self, value: Any) -> None:
        home = getattr(value, "__objclass__", value)  # of a compiled method, its class
        is_library = _is_library(getattr(home, "__module__", type(value).__module__))
        wraps = isinstance(value, property) or inspect.isroutine(value) or type(value) is functools.partial
        inner = [getattr(value, name) for name in _WRAPPED if wraps and hasattr(value, name)]
        is_compiled = inspect.isroutine(value) and not any(hasattr(value, name) for name in _FUNCTIONS)
        if (is_compiled and not is_library) or isinstance(value, Iterator):
            self.unknown = str(getattr(value, "__qualname__", type(value).__name__))
        self._pending += inner
        if isinstance(value, keras.Layer) or type(value) is types.SimpleNamespace or not is_library:
            self._follow_attributes(value)

    def _follow_attributes(self, owner: Any) -> None:
        self._follow_class(type(owner))
        if not isinstance(place := getattr(owner, "__dict__", None), dict):
            kinds = [vars(kind).items() for kind in type(owner).__mro__]
            slots = [name for kind in kinds for name, own in kind if inspect.ismemberdescriptor(own)]
            self._hold(lambda: [getattr(owner, name, None) for name in slots if not name.startswith("__")])
            return
        self._hold(place.values, follow=False)
        for name, value in place.items():
            if isinstance(owner, keras.Layer) and _is_upkeep(owner, name):
                continue
            if not (name.startswith("_") and isinstance(value, list | dict | set)):
                self.settings.append((name, evidence.frozen(value)))
            if callable(value):  # such as an activation
                self._pending.append(value)
            else:
                self._unread.append((place, name))
        if isinstance(owner, keras.Layer):
            self.settings.append(owner.dtype_policy.name)

    def _follow_class(self, kind: type, *, is_made: bool = False) -> None:
        """`is_made` says that a call may make an object of it."""
        for base in (own for own in kind.__mro__ if not _is_library(own.__module__)):
            if (base, is_made) in self._classes:
                continue
            self._classes.add((base, is_made))
            self._offer(vars(base))
            for name, method in vars(base).items():
                is_special = name.startswith("__") and (is_made or name not in _NOT_IN_A_CALL)
                self._pending += [method] if is_special and inspect.isfunction(method) else []

    def _follow_function(self, function: types.FunctionType) -> None:
        place, instructions = function.__globals__, list(_instructions(function.__code__))
        for before, own in itertools.pairwise(instructions):
            if own.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self._mentioned.add(own.argval)
            if own.opname == "LOAD_GLOBAL":
                self._mentioned |= _READS_ANY_NAME & {own.argval}
                self._hold(functools.partial(_entry, place, own.argval))
            elif own.opname == "IMPORT_NAME":
                self._pending.append(sys.modules.get(own.argval))
            elif own.argval == "random" and before.opname == "LOAD_GLOBAL" and place.get(before.argval) is np:
                self.unknown = "numpy.random"
        cells = function.__closure__ or ()
        self._pending += [function.__defaults__, function.__kwdefaults__]
        if not isinstance(tracing.attempt(_in_cells, cells), Exception):
            self._hold(functools.partial(_in_cells, cells))

    def _offer(self, place: Mapping[str, Any]) -> None:
        self._unread += [(place, name) for name in place if not name.startswith("__")]


def _entry(place: Mapping[str, Any], name: str) -> list[object]:
    return [place.get(name)]


def _contents(container: Any) -> Collection[object]:
    return [*container, *container.values()] if isinstance(container, Mapping) else container


def _in_cells(cells: tuple[types.CellType, ...]) -> list[object]:
    return [cell.cell_contents for cell in cells]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, types.CodeType) else ()


def _is_library(module: str | None) -> bool:
    return str(module).lstrip("_").partition(".")[0] in _LIBRARIES and "numpy.random" not in str(module)


def _is_upkeep(layer: keras.Layer, name: str) -> bool:
    is_models = isinstance(layer, keras.Model) and (name in _UPKEEP or name.startswith(("_varseq", "_self_")))
    return is_models or name in _kerass_own()


@functools.cache
def _kerass_own() -> frozenset[str]:
    """The attributes that every layer has, or gets from being built and called."""
    with tf.init_scope():
        layer = keras.layers.Identity(name="identity")
        layer(keras.KerasTensor((1, 1)))
    return frozenset(vars(layer)) | {"_built_on_ragged", "_return_attention_scores", "_parent_path"}
