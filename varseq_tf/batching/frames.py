"""Goes through the steps of one trace, with a value for each of its tensors."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import custom_gradients, loop, operations, padding_marks, traces, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.refusing import CannotStream, NoRule
from varseq_tf.batching.rules import RULES, reductions
from varseq_tf.batching.traces import Inner, Loss, Read, Step, Trace, Update
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Nested

if TYPE_CHECKING:
    from varseq_tf.batching.interpreter import Run


class Frame:
    def __init__(self, run: "Run", call: Call, trace: Trace) -> None:
        self.run, self.call, self.trace = run, call, trace  # The call is the innermost that is running.
        self.found: dict[int, Value] = {}
        # Neighbouring operations that have no rule share one loop, which waits until a result is needed.
        self._waiting: list[Node] = []
        self._awaited: set[int] = set()
        self._cause = call

    def outputs(self, given: Sequence[Value]) -> Nested:
        self.put(self.trace.inputs, given)
        self.steps(self.trace.steps, is_outermost=True)
        self._loop()
        outputs = keras.tree.map_structure(self._output, self.trace.outputs)
        for test, answer, error in self.trace.checks:
            outputs = self._checked(outputs, values.for_each_row(self.get(test)).data == answer, error)
        for attributes, name, note in self.trace.notes:
            # A note is only for looking at, so one that has no form for a batch is left out.
            with contextlib.suppress(NoRule, CannotStream, ValueError):
                if not targets.is_inference() and not keras_names.is_inferring_shapes():
                    attributes[name] = keras.tree.map_structure(values.to_batch, self._values(note))
        return outputs

    def _checked(self, outputs: Nested, holds: tf.Tensor, error: str) -> Nested:
        first = values.leaves(outputs)[0]
        message = f"'{self.call.operation.name}' refuses the length of row {{}}: " + error.replace("{}", "")
        self.run.follow([first], [new := first.like(self.run.rows.require(first.data, holds, message))])
        return keras.tree.map_structure(lambda output: new if output is first else output, outputs)

    def _output(self, tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        value, logits = self.get(tensor), keras_names.logits(tensor)
        if logits is not None and value.batch is None and value.dims[-1:] == tuple(value.fixed[-1:]) != ():
            with contextlib.suppress(KeyError):
                if (source := self.get(logits)).dims == value.dims and len(value.lengths) < 2:
                    keras_names.with_logits(value.data, source.data)
        if sequences.has_lengths(tensor) and sequences.marks_padding(tensor):
            return padding_marks.masked(value, self.get(keras_names.get_mask(tensor)))
        return value

    def put(self, tensors: Sequence[tf.Tensor], found: Sequence[Value]) -> None:
        self.found.update(zip(map(id, tensors), found, strict=True))

    def get(self, tensor: tf.Tensor) -> Value:
        if id(tensor) in self._awaited:
            self._loop()
        if id(tensor) not in self.found:
            is_inside = tf.is_symbolic_tensor(tensor) and getattr(tensor, "graph", None) is self.trace.graph
            source = self.trace.outside[tensor.name] if is_inside else tensor
            self.found[id(tensor)] = values.shared(self.run.rows, source)
        return self.found[id(tensor)]

    def _values(self, structure: Nested) -> Nested:
        return keras.tree.map_structure(lambda x: self.get(x) if isinstance(x, tf.Tensor) else x, structure)

    def steps(self, steps: Sequence[Step], *, is_outermost: bool = False) -> None:
        skips_losses, number = not self.run.needs_losses, 0
        for step in steps:
            if isinstance(step, Node):
                if not (skips_losses and step.is_for_loss):
                    self._operation(step)
            elif isinstance(step, Inner):
                self._inner(step, number := number + 1, is_outermost and step.layer is self.call.operation)
            elif isinstance(step, Read):
                with keras_names.no_autocast():
                    weight = tf.convert_to_tensor(step.variable.value)
                self.put([step.tensor], [values.shared(self.run.rows, weight)])
            elif isinstance(step, Update):
                self._update(step)
            elif not skips_losses:
                self._add_loss(step)

    def _inner(self, inner: Inner, number: int, is_this_call: bool) -> None:
        outer, run = self.call, self.run
        if inner.steps is not None and is_this_call:
            return self.steps(inner.steps)
        shapes, path = [output.shape for output in traces.tensors(inner.outputs)], (*outer.path, number)
        call = Call(run, inner.layer, (), {}, inner.training, path, outer.memory, shapes, is_inner=True)
        if inner.steps is None or run.visit:
            call.args, call.kwargs = self._values((inner.args, inner.kwargs))
        if inner.steps is None:
            return self._known(inner, call, is_this_call)

        def proceed() -> Nested:
            self.call = call
            self.steps(inner.steps or ())
            self.call = outer
            return self._values(inner.outputs) if run.visit else None

        run.visited(call, proceed)
        return None

    def _known(self, inner: Inner, call: Call, is_this_call: bool) -> None:
        outputs = self.run.known_call(call) if is_this_call else self.run.call(call)
        for tensor, value in zip(*map(keras.tree.flatten, (inner.outputs, outputs)), strict=True):
            if tensor is not None and value.dtype != tensor.dtype:
                self.run.follow([value], [value := value.like(tf.cast(value.data, tensor.dtype))])
            self.put([tensor], [value])
        if inner.mask is not None and outputs.lengths and outputs.dims[0] is ROW:  # No masked step is left.
            self.put([inner.mask], [values.filled(self.run.rows, outputs.dims[:-1], True, tf.bool)])
        elif inner.mask is not None:
            given = call.values[0]
            self.put([inner.mask], [given.like(inner.layer.compute_mask(given.data), outputs.dims[:-1])])

    def _update(self, update: Update) -> None:
        if not (value := self.get(update.tensor)).shared and not value.is_dense:
            raise ValueError(
                f"{self.call.title} would give '{update.variable.path}' another value for each row. Use "
                "keras.layers.BatchNormalization for statistics of the batch, or write the layer on "
                "vs.layers.SequenceLayer, which gets all the real steps in one call."
            )
        update.variable.assign(value.data)

    def _add_loss(self, loss: Loss) -> None:
        """One that each row has for itself is averaged over the rows that have steps."""
        value, rows = self.get(loss.tensor), self.run.rows
        value.require_whole()
        total = value.data
        if not value.shared and (value.lengths or ROW in value.dims):
            total = tf.reduce_sum(total)
        elif not value.shared:
            counts = ~rows.empty() if rows.pooled else tf.ones([rows.count], tf.bool)
            total = tf.reduce_sum(segments.where_rows(counts, total, tf.zeros([], total.dtype)))
            total = tf.math.divide_no_nan(total, tf.reduce_sum(tf.cast(counts, total.dtype)))
        self.run.losses.append((total, value))
        self.call.operation.add_loss(total)

    def _operation(self, node: Node) -> None:
        if node.is_effect and (RULES.get(node.type) is reductions.reduce or node.type in ("Shape", "Size")):
            self._loop()  # It is for the whole batch, and would see one row in the loop.
        awaited = [tensor for tensor in node.reads if id(tensor) in self._awaited]
        # After pooling the rules take over again, so that an empty row gets their results, and not zeros.
        if all(
            x.dtype.is_floating and (x.shape.rank or 0) > 1 and x.shape[1:].is_fully_defined()
            for x in awaited
        ):
            with contextlib.suppress(NoRule):
                inputs = list(map(self.get, node.inputs))
                if node.backward:
                    return self.put(node.outputs, custom_gradients.apply(self, node, inputs))
                return self.put(node.outputs, operations.apply(self.call, node, inputs))
        self._cause = self._cause if self._waiting else self.call
        self._waiting.append(node)
        self._awaited.update(map(id, node.outputs))
        return None

    def _loop(self) -> None:
        if self._waiting:
            nodes, self._waiting, self._awaited = self._waiting, [], set()
            loop.run(self, self._cause, nodes)

    def beside(self, run: "Run") -> "Frame":
        """An empty one for the same trace."""
        return Frame(run, dataclasses.replace(self.call, run=run), self.trace)
