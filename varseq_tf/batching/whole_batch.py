"""Runs a loss or a metric. It sees whole rows, and a reduction over the rows is one over the batch."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf.batching import calling, interpreter, sizes, traces, values
from varseq_tf.batching.calling import Call, Known
from varseq_tf.batching.copying import Node
from varseq_tf.batching.frames import Frame
from varseq_tf.batching.rules import RULES, elementwise, layout, reductions
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat.aliases import Batch, Function, Nested


class _Call(Call):
    @property
    def title(self) -> str:
        return f"{'Loss' if isinstance(self.operation, keras.Loss) else 'Metric'} '{self.operation.name}'"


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


def run(
    function: Function, inputs: Sequence[Batch], owner: Any, known: Known, key: Any
) -> tuple[Nested, tf.Tensor]:
    """The values of what it returns, and the number of entries that a result for the batch stands for.

    `key` is all that `function` depends on, besides the owner.
    """
    this = interpreter.Run(known)
    this.rows.name = owner.name
    given = [values.from_batch(this.rows, tensor, [None, *tensor.shape[1:]]) for tensor in inputs]
    for length in (length for value in given for length in value.lengths):
        length.moved = False
    memory = calling.memory_of(owner)
    call = _Call(
        this, owner, (given,), {"key": key}, None, (), memory, [], function=lambda x, key: function(x)
    )
    try:
        frame = _Frame(this, call, this.trace(call, given))
    except traces.NeedsSizes as error:
        raise ValueError("It needs the number of steps as a Python number.") from error
    outputs = frame.outputs(given)
    if frame.reduced is None:
        if any(not (value.shared or value.dims) for value in values.leaves(outputs)):
            raise ValueError("It reduces the rows inside a branch or a loop, or picks one of them.")
        return outputs, this.rows.count
    if any(not (value.shared or value.lengths or ROW in value.dims) for value in values.leaves(outputs)):
        raise ValueError("It joins a total of the batch to a number that differs from row to row.")
    return outputs, tf.shape(frame.reduced.data, tf.int64)[0]
