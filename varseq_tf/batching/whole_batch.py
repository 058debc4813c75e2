"""Runs a loss or a metric. It sees whole rows, and a reduction over the rows is one over the batch."""

import tensorflow as tf

from varseq_tf.batching import sizes, traces, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.frames import Frame
from varseq_tf.batching.rules import RULES, elementwise, layout, reductions
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat.aliases import Nested


class _Frame(Frame):
    reduced: Value | None = None  # the latest that was reduced over the batch

    def _operation(self, node: Node) -> None:
        node.is_effect = True
        if RULES.get(node.type) is elementwise.elementwise and node.outputs[0].dtype.is_floating:
            node.is_alone = False  # A number of rows that it divides by is that of the batch.
        is_reduction = RULES.get(node.type) is reductions.reduce
        super()._operation(node)
        if is_reduction and not (x := self.get(node.inputs[0])).shared:
            axes = layout.axes_of(self.get(node.inputs[1]), len(x.dims))
            if any(sizes.holds_rows(x, axis, node.inputs[0].shape) for axis in axes):
                if not self.get(node.outputs[0]).shared:
                    raise ValueError("It reduces the rows but not the steps, and rows differ in length.")
                self.reduced = x


def run(call: Call) -> tuple[Nested, tf.Tensor]:
    """The values of what it returns, and the number of entries that a result for the batch stands for."""
    try:
        frame = _Frame(call.run, call, call.run.trace(call))
    except traces.NeedsSizes as error:
        raise ValueError("It needs the number of steps as a Python number.") from error
    outputs = frame.outputs(call.values)
    if frame.reduced is None:
        if any(not (value.shared or value.dims) for value in values.leaves(outputs)):
            raise ValueError("It reduces the rows inside a branch or a loop, or picks one of them.")
        return outputs, call.run.rows.count
    if any(not (value.shared or value.lengths or ROW in value.dims) for value in values.leaves(outputs)):
        raise ValueError("It joins a total of the batch to a number that differs from row to row.")
    return outputs, tf.shape(frame.reduced.data, tf.int64)[0]
