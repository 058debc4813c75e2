"""Runs code that was written for one row on a batch.

The code is traced once. Each thing that it did goes to a known layer, a rule, or the loop over rows.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_hooks, keras_names, tensorflow_names
from varseq_tf.batching import (
    aligning,
    calling,
    dataflow,
    padding_marks,
    traces,
    tracing,
    values,
    watching,
    whole_calls,
)
from varseq_tf.batching.calling import Call, Known, Visit
from varseq_tf.batching.carrying import Stream
from varseq_tf.batching.frames import Frame
from varseq_tf.batching.last_steps import LastSteps
from varseq_tf.batching.lengths import Rows
from varseq_tf.batching.refusing import HiddenShape, NoRule
from varseq_tf.batching.traces import NeedsSizes, Trace
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat.aliases import Batch, Function, Nested


class Run:
    """One pass of a model over one batch."""

    def __init__(self, known: Known, visit: Visit | None = None, stream: Stream | None = None) -> None:
        self.known, self.visit, self.rows = known, visit, Rows(stream)
        self._running: list[Call] = []
        self.is_alone = False  # Even code that gets no steps must keep the rows apart.
        self.row: tf.Tensor | None = None  # the number of the row, in the loop over them
        self.losses: list[tuple[tf.Tensor, Value]] = []  # those that traced code added
        self.needs_losses = not targets.is_inference()
        self.last_steps: LastSteps | None = None

    def visited(self, call: Call, proceed: Callable[[], Nested]) -> Nested:
        def named() -> Nested:
            self._running.append(call)
            self._name(call)
            outputs = proceed()
            self._running.pop()
            self._name(self._running[-1] if self._running else call)
            return outputs

        return named() if self.visit is None else self.visit(call, named)

    def _name(self, call: Call) -> None:
        self.rows.name = call.operation.name
        if self.rows.stream:
            self.rows.stream.title = call.title

    def call(self, call: Call) -> Nested:
        layer = call.operation
        # Keras's `__call__` applies a regularizer, so that is traced.
        call.is_whole = call.is_inner or (self.known.knows(layer) and layer.activity_regularizer is None)
        return self.visited(call, functools.partial(self.known_call if call.is_whole else self.traced, call))

    def known_call(self, call: Call) -> Nested:
        if call.training and not call.is_inner and keras_hooks.recomputes(call.operation):
            warnings.warn(traces.remat_warning(call.operation), stacklevel=2)
        try:
            return self.known.run(call)
        except NoRule:
            return self.traced(call, through=call.operation)

    def follow(
        self, inputs: Sequence[Value], outputs: Sequence[Value], main: Sequence[Value] | None = None
    ) -> None:
        """Notes which of the model's inputs the outputs follow, and what they are in a stream."""
        if (stream := self.rows.stream) is None:
            return
        has_chunk, is_late = any(value.is_chunk for value in inputs), any(value.is_late for value in inputs)
        if has_chunk and is_late:
            stream.refuse("it joins the steps to something that is known only when the row has ended")
        main = inputs if main is None else main
        sources: list[Any] = [length for value in main for length in value.lengths] or list(main)
        origins = frozenset[int]().union(*(source.origins for source in sources))
        for output in (output for output in outputs if not any(output is value for value in inputs)):
            output.origins = origins
            for length in output.lengths:
                length.origins = length.origins or (frozenset() if is_late else origins)
            output.is_late = (has_chunk or is_late) and not output.is_chunk and output.constant is None

    def traced(self, call: Call, through: keras.Operation | None = None) -> Nested:
        given = call.values
        try:
            trace = self.trace(call, through)
        except Exception as error:  # A user's code may raise anything.
            widths = [length.width for value in given for length in value.lengths]
            if widths and None not in widths and _needs_its_width(call, error):
                return self._at_full_width(call, given, through)
            if not isinstance(sized := tracing.attempt(self.trace, call, through, 7), Exception):
                bare = padding_marks.without_padding(sized, given)
                call = call.replaced(dict(zip(given, bare, strict=True)))
            elif not isinstance(error, NeedsSizes):
                raise
            cause = error if isinstance(error, NeedsSizes) else NeedsSizes(error)
            return whole_calls.for_each_length(call, bound(call), cause)
        given = padding_marks.without_padding(trace, given)
        for variable in trace.variables:
            tensorflow_names.variable_accessed(variable)
        calling.tell(call, "once for the batch")
        try:
            return Frame(self, call, trace).outputs(given)
        except HiddenShape as error:
            call = call.replaced(dict(zip(call.values, given, strict=True)))
            return whole_calls.for_each_length(call, bound(call), error)

    def trace(self, call: Call, through: keras.Operation | None = None, size: int | None = None) -> Trace:
        """`size` stands for each number of rows or steps."""
        given, owner, arguments = call.values, call.operation, (call.args, call.kwargs)
        specs = tuple(tf.TensorSpec(value.shape(size), value.dtype) for value in given)

        def make(real_variables: bool = False) -> Trace:
            trace = traces.make(bound(call), specs, owner, self.known, call.training, through, real_variables)
            return trace if dataflow.prepare(trace, is_alone=self.is_alone) else make(True)

        others = [leaf for leaf in keras.tree.flatten(arguments) if not isinstance(leaf, Value)]
        layout = keras.tree.map_structure(lambda x: given.index(x) if isinstance(x, Value) else 0, arguments)
        key = call.path, specs, call.training, through is None, repr(layout), watching.frozen(others)
        trace: Trace = call.memory.get(key, [owner, *filter(callable, others)], make)
        if trace.variables and (tf.distribute.has_strategy() or keras_names.stateless_scope()):
            trace = make()  # It holds the variables of one replica.
        if not call.is_inner:
            call.memory.latest = trace
        return trace

    def _at_full_width(self, call: Call, given: list[Value], through: keras.Operation | None) -> Nested:
        """For code that cannot take a shorter row at all. It gets zeros in place of the padding."""
        length = next(length for value in given for length in value.lengths)
        outputs = self.traced(call.replaced({x: aligning.at_full_width(x) for x in given}), through)

        def on_steps(output: Any) -> Any:
            has_steps = isinstance(output, Value) and len(output.dims) > 2 and output.dims[1] == length.width
            return aligning.on_steps_again(output, 1, length) if has_steps and not output.shared else output

        return keras.tree.map_structure(on_steps, outputs)


def bound(call: Call) -> Function:
    """The call as a function of the tensors for its values."""

    def function(tensors: list[Batch]) -> Nested:
        layer, real = call.operation, call.replaced(dict(zip(call.values, tensors, strict=True)))
        with keras_names.own_call_context(call.training):
            if not call.is_inner:
                return (call.function or layer)(*real.args, **real.kwargs)
            with keras_names.autocast(layer):
                return (call.function or layer.call)(*real.args, **real.kwargs)

    return function


def _needs_its_width(call: Call, error: Exception) -> bool:
    """Whether it fails on rows that are one step longer, and not on those of the declared width."""

    def works(extra: int) -> bool:
        def spec(x: Value) -> tracing.Spec:
            sizes = (None if dim is ROW else dim.width + extra if dim in x.lengths else dim for dim in x.dims)
            return tracing.Spec(tuple(sizes), x.dtype)

        trial = tracing.run(bound(call), list(map(spec, call.values)), call.operation)
        return not isinstance(trial, Exception)

    return works(0) and not (isinstance(error, NeedsSizes) and works(1))


def begin(
    function: Function, inputs: Sequence[Batch], owner: Any, known: Known, training: bool | None, key: Any
) -> Call:
    """In a run of its own, on inputs that are ragged, masked, or have an entry for each row.

    `function` calls `owner`, and `key` is all else that it depends on.
    """
    this = Run(known)
    this.rows.name = owner.name
    given = [values.from_batch(this.rows, tensor, [None, *tensor.shape[1:]]) for tensor in inputs]
    for length in (length for value in given for length in value.lengths):
        length.moved = False
    call = Call(this, owner, (given,), {"key": key}, training, (), calling.memory_of(owner), [])
    call.function = lambda tensors, key: function(tensors)
    return call
