"""An operation of a trace, which can be made again on other tensors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from varseq_tf._compat import tensorflow_names

OWN_GRADIENT = "_gradient_op_type"
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class Node:
    def __init__(self, op: tf.Operation) -> None:
        self.op, self.type = op, op.type
        self.is_alone = False  # Even where it has no steps, it must not see the other rows.
        self.is_effect = False  # It leads only to a loss or to a variable's new value.
        self.is_for_loss = False  # It leads only to a loss.
        self.backward: Any = None  # the trace of its custom gradient
        self._attributes: dict[str, Any] = {}
        self._functions: dict[object, Callable[..., list[tf.Tensor]]] = {}

    @functools.cached_property
    def inputs(self) -> list[tf.Tensor]:
        return list(self.op.inputs)

    @property
    def reads(self) -> list[tf.Tensor]:
        return self.inputs + self.backward.reads if self.backward else self.inputs

    @functools.cached_property
    def outputs(self) -> list[tf.Tensor]:
        return list(self.op.outputs)

    @functools.cached_property
    def is_stateful(self) -> bool:
        return bool(self.op.op_def.is_stateful)

    @functools.cached_property
    def has_functions(self) -> bool:
        """As a loop, a branch or the call of a `tf.function` does."""
        return any("func" in attribute.type for attribute in self.op.op_def.attr)

    @functools.cached_property
    def constant(self) -> np.ndarray:
        return np.asarray(tf.get_static_value(self.outputs[0]), self.outputs[0].dtype.as_numpy_dtype)

    def attribute(self, name: str) -> Any:
        if name not in self._attributes:
            self._attributes[name] = self.op.get_attr(name)
        return self._attributes[name]

    def key(self, rank: int, begins: Sequence[Any], ends: Sequence[Any], strides: Sequence[int]) -> list[Any]:
        """Of a StridedSlice, as in `x[key]`: a slice or an index for each axis, and None for a new one."""
        key: list[Any] = []
        for place, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
            from_start, to_end, dots, new, single = (self.attribute(name) >> place & 1 for name in _MASKS)
            part = slice(None if from_start else begin, None if to_end else end, stride)
            key.append(... if dots else None if new else begin if single else part)
        place = next((place for place, part in enumerate(key) if part is ...), len(key))
        missing = rank - sum(part is not None and part is not ... for part in key)
        return [*key[:place], *[slice(None, None, 1)] * missing, *key[place + 1 :]]

    def again(self, inputs: Sequence[tf.Tensor], **attributes: Any) -> list[tf.Tensor]:
        if self.has_functions or not hasattr(tf.raw_ops, self.type):
            return self._in_a_function(inputs)
        function, input_names, attribute_names = _signature(self.type)
        arguments, remaining = {}, iter(inputs)
        for name, definition in zip(input_names, self.op.op_def.input_arg, strict=True):
            if definition.number_attr or definition.type_list_attr:
                is_only = len(input_names) == 1
                listed = self.attribute(definition.number_attr or definition.type_list_attr)
                count = len(inputs) if is_only else listed if definition.number_attr else len(listed)
                arguments[name] = [next(remaining) for _ in range(count)]
            else:
                arguments[name] = next(remaining)
        for name in attribute_names:
            stored = "squeeze_dims" if (self.type, name) == ("Squeeze", "axis") else name
            arguments[name] = attributes[name] if name in attributes else self.attribute(stored)
        results = function(**arguments)
        return list(tf.nest.flatten(results)) if self.outputs else []

    def _in_a_function(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Such an operation has a gradient only inside a graph. That must capture the variables."""
        is_eager = tf.executing_eagerly()
        held = {place: x for place, x in enumerate(inputs) if x.dtype == tf.resource or not is_eager}

        def copy(*given: tf.Tensor) -> list[tf.Tensor]:
            remaining = iter(given)
            full = [held[place] if place in held else next(remaining) for place in range(len(self.inputs))]
            return tensorflow_names.copy_operation(self.op, full)

        passed = [x for place, x in enumerate(inputs) if place not in held]
        if not is_eager:
            return list(tf.function(copy, autograph=False).get_concrete_function()())
        key = (*map(id, held.values()), *(x.shape.rank for x in passed))
        if key not in self._functions:
            specs = [tf.TensorSpec(x.shape, x.dtype) for n, x in enumerate(self.inputs) if n not in held]
            self._functions[key] = tf.function(copy, autograph=False).get_concrete_function(*specs)
        return list(self._functions[key](*passed))


@functools.cache
def _signature(kind: str) -> tuple[Callable[..., Any], list[str], list[str]]:
    function = getattr(tf.raw_ops, kind)
    names, count = list(inspect.signature(function).parameters), tensorflow_names.count_of_inputs(kind)
    return function, names[:count], names[count:-1]
