"""Traces a call in a graph of its own, so that its operations can be made again on other tensors."""

from collections.abc import Sequence

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.batching.copying import OWN_GRADIENT, Node


class Recording:
    def __init__(self) -> None:
        self.outside: dict[str, tf.Tensor] = {}  # what each captured tensor stands for, by its name
        self._variables: list[tf.Variable] = []
        self.graph = tensorflow_names.capturing_graph(self.outside, self._variables)
        self._computed: dict[str, list[tf.Tensor]] = {}

    def compute(self, tensor: tf.Tensor) -> tf.Tensor:
        """A tensor that comes from no placeholder. It is made here and now, and so has its usual gradient."""
        op = tensor.op
        if tensor.name in self.outside:
            return self.outside[tensor.name]
        if op.name not in self._computed:
            self._computed[op.name] = self.made_again(op, list(map(self.compute, op.inputs)))
        return self._computed[op.name][tensor.value_index]

    def made_again(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if op.type == "Const":
            return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
        if op.type == "ReadVariableOp":  # Through the variable, so that a tape sees it.
            return [next(own for own in self._variables if own.handle is inputs[0]).read_value()]
        return Node(op).again(inputs)


def can_make_again(op: tf.Operation) -> bool:
    attributes = op.node_def.attr
    if OWN_GRADIENT in attributes or any(own.HasField("func") for own in attributes.values()):
        return False
    return hasattr(tf.raw_ops, op.type) and (op.type == "ReadVariableOp" or not op.op_def.is_stateful)


def slices(op: tf.Operation, begins: list[int], ends: list[int], strides: Sequence[int] = ()) -> list[slice]:
    """What a Slice or StridedSlice takes of each axis of its input. A single index has no stride."""
    if op.type == "Slice":
        return [slice(a, None if size < 0 else a + size, 1) for a, size in zip(begins, ends, strict=True)]
    key = Node(op).key(op.inputs[0].shape.rank, begins, ends, strides)
    return [x if isinstance(x, slice) else slice(x, x + 1 or None) for x in key if x is not None]
