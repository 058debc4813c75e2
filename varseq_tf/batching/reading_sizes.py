"""In a trace, `x.shape[1]` is None, and `x / (x.shape[1] or 1)` would be wrong in silence.

So when a user's code reads an unknown size of one of our trace's tensors, it gets that size as a tensor. The
tensors get a class of ours for this. TensorFlow's classes stay as they are, and libraries read None.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

_LIBRARIES = ("tensorflow", "keras", "varseq_tf")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Reader:
    """What one trace knows of such reads. A test of a size in Python is answered from a list."""

    def __init__(self, answers: list[bool]) -> None:
        self.has_read = False
        self.answers = list(answers)
        self.tests: list[tf.Tensor] = []

    def answer(self, test: tf.Tensor) -> bool:
        self.tests.append(test)
        self.answers += [False] * (len(self.tests) - len(self.answers))
        return self.answers[len(self.tests) - 1]


def watch(op: tf.Operation) -> None:
    """Its graph must have a `reader`, which may be None."""
    for tensor in op.outputs:
        tensor.__class__ = _classes(tensor.__class__)[0]


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and "legacy" not in module.split(".")


def _is_for_user() -> bool:
    """Whether the caller's caller is a user's code, while the trace is being made."""
    return not is_library(sys._getframe(2).f_globals.get("__name__", ""))


class _Shape(tf.TensorShape):
    """Some axes of a tensor. To a library it is their usual shape."""

    def __init__(self, tensor: tf.Tensor, shape: tf.TensorShape, axes: range) -> None:
        super().__init__([shape[axis] for axis in axes])
        self._tensor, self._whole, self._axes = tensor, shape, axes

    def _size(self, axis: int) -> Any:
        if (size := self._whole[axis]) is not None or self._tensor.graph.reader is None:
            return size
        self._tensor.graph.reader.has_read = True
        with self._tensor.graph.as_default():
            return _as(tf.shape(self._tensor)[axis], 1, self._tensor)

    def __getitem__(self, key: Any) -> Any:
        if not _is_for_user():
            return super().__getitem__(key)
        axes = self._axes[key]
        return _Shape(self._tensor, self._whole, axes) if isinstance(key, slice) else self._size(axes)

    def __iter__(self) -> Iterator[Any]:
        return map(self._size, self._axes) if _is_for_user() else super().__iter__()

    def as_list(self) -> list[Any]:
        return list(map(self._size, self._axes)) if _is_for_user() else list(super().as_list())

    def num_elements(self) -> Any:
        if not _is_for_user():
            return super().num_elements()
        return functools.reduce(lambda a, b: a * b, map(self._size, self._axes), 1)

    def __add__(self, other: Any) -> Any:
        return (*map(self._size, self._axes), *other) if _is_for_user() else super().__add__(other)

    def __eq__(self, other: object) -> bool:
        return _equal(self, other) if _is_for_user() else bool(super().__eq__(other))

    def __ne__(self, other: object) -> bool:
        return not (_equal(self, other) if _is_for_user() else super().__eq__(other))

    __hash__ = tf.TensorShape.__hash__


def _equal(shape: _Shape, other: object) -> bool:
    if not isinstance(other, tf.TensorShape | tuple | list):
        return False
    theirs = list(map(other._size, other._axes)) if isinstance(other, _Shape) else list(other)
    return list(map(shape._size, shape._axes)) == theirs


def _as(tensor: Any, kind: int, like: tf.Tensor) -> Any:
    """Gives it the class of a size (1) or of a test of one (2)."""
    if isinstance(tensor, tf.Tensor) and tensor.graph is like.graph and tensor.shape.rank == 0:
        tensor.__class__ = type(like).kinds[kind]
    return tensor


def _is_true(size: tf.Tensor) -> bool:
    """An empty row gives zeros or no steps anyway, so a plain size counts as true. `size % 2` does not."""
    return size.op.type == "StridedSlice" or bool(size != 0)


def _first_size(tensor: tf.Tensor) -> int | None:
    size = tensor.shape[0] if tensor.shape.rank else None
    if size is None and tensor.graph.reader:
        tensor.graph.reader.has_read = True
    return size


def _may_repeat(count: tf.Tensor, other: object) -> bool:
    """`[2] * ops.shape(x)[1]` repeats the list for a row alone, and would multiply its entries here."""
    if not isinstance(other, list | tuple) or not count.dtype.is_integer or count.shape.rank != 0:
        return False
    is_tensorflows = sys._getframe(2).f_globals.get("__name__", "").startswith("tensorflow")
    if is_tensorflows or count.graph.reader is None or tf.get_static_value(count) is not None:
        return False
    count.graph.reader.has_read = True
    return True


def _undoes_a_shift(tensor: tf.Tensor, name: str, other: Any) -> bool:
    """In GPT-2's mask `i >= j - keys + queries`, the sizes cancel only if they are subtracted first."""
    if (tensor.op.type, name) not in (("Sub", "__add__"), ("AddV2", "__sub__")) or not tensor.shape.rank:
        return False
    is_alike = isinstance(other, tf.Tensor) and other.dtype == tensor.dtype and tensor.dtype.is_integer
    return is_alike and other.shape.rank == tensor.op.inputs[1].shape.rank == 0


def _is_below_zero(test: tf.Tensor) -> bool:
    """Whether it asks that of a size, as Keras's `tri` does in Python."""
    if test.op.type != "Less" or test.shape.rank != 0:
        return False
    size, limit = test.op.inputs[0].op, tf.get_static_value(test.op.inputs[1])
    is_size = size.type == "StridedSlice" and size.inputs[0].op.type == "Shape"
    return is_size and limit is not None and bool(limit <= 0)


@functools.cache
def _classes(base: type) -> list[type]:
    usual: Any = base

    def shape(self: tf.Tensor) -> tf.TensorShape:
        found = usual.shape.fget(self)
        if _is_for_user() and found.rank and not found.is_fully_defined():
            return _Shape(self, found, range(found.rank))
        return found

    def length(self: tf.Tensor) -> int:
        return size if _is_for_user() and (size := _first_size(self)) is not None else usual.__len__(self)

    def entries(self: tf.Tensor) -> Iterator[tf.Tensor]:
        """As in `rows, steps, features = tf.shape(x)`."""
        is_counted = _is_for_user() and _first_size(self) is not None
        return iter(tf.unstack(self)) if is_counted else usual.__iter__(self)

    def operator(name: str) -> Callable[..., Any]:
        def apply(self: tf.Tensor, other: Any) -> Any:
            """A size joins in arithmetic as a Python number does, whatever the other's type."""
            pair: Any = [self, other]
            if "mul" in name and _may_repeat(self, other):
                raise TypeError("A list is repeated a number of times that differs from row to row.")
            if _undoes_a_shift(self, name, other):
                entries, shift = self.op.inputs
                return entries + (other - shift if name == "__add__" else shift - other)
            if not any(isinstance(one, kinds[1]) for one in pair):
                return getattr(usual, name)(self, other)
            tensors = [one for one in pair if tf.is_tensor(one) and not isinstance(one, kinds[1])]
            has_floats = any(one.dtype.is_floating for one in pair if isinstance(one, kinds[1]))
            is_float = "truediv" in name or has_floats or isinstance(other, float)
            dtype = tensors[0].dtype if tensors else tf.float32 if is_float else tf.int32
            first, second = (tf.cast(one, dtype) if isinstance(one, kinds[1]) else one for one in pair)
            result = getattr(usual, name)(first, second)
            return result if tensors else _as(result, 2 if name.strip("_") in _COMPARISONS else 1, self)

        return apply

    names = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")]
    names += [f"__{name}__" for name in _COMPARISONS]
    members = {"__slots__": (), "__hash__": base.__hash__, "__module__": base.__module__}
    kinds: list[Any] = []
    of_tensor = {"shape": property(shape), "get_shape": shape, "kinds": kinds}
    of_tensor |= {"__len__": length, "__iter__": entries}
    of_tensor["__bool__"] = lambda self: False if _is_below_zero(self) else usual.__bool__(self)
    of_size = {"__bool__": _is_true, "__neg__": lambda self: _as(tf.negative(self), 1, self)}
    of_test = {"__bool__": lambda self: self.graph.reader.answer(self)}
    kinds.append(type(base.__name__, (base,), members | of_tensor | {name: operator(name) for name in names}))
    kinds += [type(base.__name__, (kinds[0],), members | more) for more in (of_size, of_test)]
    return kinds
