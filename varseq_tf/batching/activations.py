"""Finds GELU in a trace. TensorFlow makes it from several operations, and an engine needs one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.batching.copying import Node

_Function = Callable[[tf.Tensor], tf.Tensor]
# In the order of the C++ enum Gate.
FUNCTIONS: dict[str, _Function] = {
    "gelu": keras.activations.gelu,
    "gelu_approximate": functools.partial(keras.activations.gelu, approximate=True),
    "silu": keras.activations.silu,
}
# SiLU is not looked for: it has a custom gradient, which a trace cannot tell from a user's.
_SOUGHT = ("gelu", "gelu_approximate")
GATES = ("Erf", "Erfc", "Tanh")  # Each of those has one of these operations.


class Activation(Node):
    """Stands for the last of those operations. The others then lead nowhere, unless something reads them."""

    def __init__(self, op: tf.Operation, source: tf.Tensor, function: _Function) -> None:
        super().__init__(op)
        self.type, self._function = "Activation", function
        self.inputs, self.outputs = [source], op.outputs[:1]

    def again(self, inputs: Sequence[tf.Tensor], **attributes: Any) -> list[tf.Tensor]:
        return [self._function(inputs[0])]


def recognized(node: Node, activate: Callable[[str, tf.Tensor], tf.Tensor]) -> Node:
    """The node itself, unless it ends just the operations that one of the functions makes."""
    for name in _SOUGHT:
        sources: list[tf.Tensor] = []
        pattern = _pattern(name)
        if pattern.op.type == node.type and _matches(pattern, node.outputs[0], sources):
            return Activation(node.op, sources[0], functools.partial(activate, name))
    return node


@functools.cache
def _pattern(name: str) -> tf.Tensor:
    function = tf.function(lambda x: FUNCTIONS[name](x), autograph=False)
    with tf.init_scope():
        return function.get_concrete_function(tf.TensorSpec([None])).outputs[0].op.inputs[0]


def _matches(pattern: tf.Tensor, tensor: tf.Tensor, sources: list[tf.Tensor]) -> bool:
    if pattern.dtype != tensor.dtype:
        return False
    if pattern.op.type == "Placeholder":
        sources.append(tensor)
        return tensor is sources[0]
    if (pattern.op.type, pattern.value_index) != (tensor.op.type, tensor.value_index):
        return False
    if pattern.op.type == "Const":
        return bool(np.array_equal(tf.get_static_value(pattern), tf.get_static_value(tensor)))
    return len(pattern.op.inputs) == len(tensor.op.inputs) and all(
        _matches(*pair, sources) for pair in zip(pattern.op.inputs, tensor.op.inputs, strict=True)
    )
