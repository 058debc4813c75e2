"""Finds a dilated convolution in a trace. TensorFlow deals its steps out to more rows, and back again."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from varseq_tf.batching.copying import Node

LAST = "BatchToSpaceND"
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


class Dilated(Node):
    """Stands for the last operation. Its inputs are the steps, the kernel, the paddings and the crops."""

    def __init__(self, first: tf.Operation, between: list[tf.Operation], last: tf.Operation) -> None:
        super().__init__(last)
        self.type, self.rates = "Dilated", tf.get_static_value(first.inputs[1]).tolist()
        self._between = list(map(Node, between))
        kernel = between[len(between) // 2].inputs[1]
        self.inputs = [first.inputs[0], kernel, first.inputs[2], last.inputs[2]]

    def again(self, inputs: Sequence[tf.Tensor], **attributes: Any) -> list[tf.Tensor]:
        x, kernel, paddings, crops = inputs
        x = tf.space_to_batch_nd(x, self.rates, paddings)
        for node in self._between:
            others = [kernel] if node.type in _CONVOLUTIONS else map(tf.get_static_value, node.inputs[1:])
            (x,) = node.again([x, *others])
        return [tf.batch_to_space(x, self.rates, crops)]


def recognized(node: Node) -> Node:
    """The node itself, unless it ends such a convolution."""
    if node.type != LAST:
        return node
    between = [op := node.inputs[0].op]
    if op.type == "Squeeze" and op.inputs[0].op.type == "Conv2D":  # One axis is made two for a while.
        between = [op.inputs[0].op.inputs[0].op, op.inputs[0].op, op]
        if between[0].type != "ExpandDims" or tf.get_static_value(between[0].inputs[1]) not in (1, -3):
            return node
    convolution = between[len(between) // 2]
    if convolution.type not in _CONVOLUTIONS or (first := between[0].inputs[0].op).type != "SpaceToBatchND":
        return node
    steps = {*convolution.get_attr("strides"), *convolution.get_attr("dilations")}
    is_plain = steps == {1} and convolution.get_attr("padding") == b"VALID"
    rates, undone = (tf.get_static_value(op.inputs[1]) for op in (first, node.op))
    is_undone = rates is not None and undone is not None and rates.tolist() == undone.tolist()
    is_whole = is_undone and first.inputs[0].shape.rank == node.outputs[0].shape.rank == len(rates) + 2
    has_channels_last = convolution.get_attr("data_format").endswith(b"C")
    return Dilated(first, between, node.op) if is_plain and is_whole and has_channels_last else node
