"""Runs a layer of TensorFlow's operations, such as attention pooling, on the flat values.

Each step is given to the layer's operations as a row of one step. Where one of them works along the steps,
its results are then put together for each true row, as a sum is the sum of the sums of single steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import tracing
from varseq_tf.batching.tracing import Function, Spec, Trial
from varseq_tf.engines import working_dtype
from varseq_tf.engines.programs import replay
from varseq_tf.flat import row_maths, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import proofs
from varseq_tf.graph.operation_rules import Axis, Unproved
from varseq_tf.graph.proofs import SIZES, Kind

_ROWS = 101  # A size that can be recognised in a shape.
_TOGETHER: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    **dict.fromkeys(("Sum", "BatchMatMulV2", "Einsum"), row_maths.total),
    **{"Mean": row_maths.mean, "Max": row_maths.greatest, "Min": row_maths.least},
}
_SOFTMAXES = {"Softmax": row_maths.softmax, "LogSoftmax": row_maths.log_softmax}


class _Move(NamedTuple):
    """What to do for one operation that depends on the input."""

    steps: Axis | None  # in its outputs
    is_along: bool


class Script(NamedTuple):
    spec: Spec
    types: list[str]  # of all the operations, in order
    moves: dict[int, _Move]  # by the index of the operation


def script(function: Function, spec: Spec, operation: keras.Operation) -> Script | None:
    """None if some operation has no such form. The call must be known to keep its rows apart."""
    trials = proofs.traces(function, [[spec.sized(_ROWS, steps)] for steps in SIZES], operation)
    if trials is None or any(keras_names.get_mask(own) is not None for own in trials[0].outputs[0]):
        return None
    walk = _StepsWalk(trials)
    if proofs.obstacle(trials, walk):
        return None
    ops = trials[0].graph.get_operations()
    moves = {index: walk.moves[op.name] for index, op in enumerate(ops) if op.name in walk.moves}
    return Script(spec.sized(_ROWS, SIZES[0]), [op.type for op in ops], moves)


class _StepsWalk(proofs.Walk):
    def __init__(self, trials: list[Trial]) -> None:
        super().__init__(trials, 1)
        self.moves = {trials[0].inputs[0].op.name: _Move(Axis(1, 1), False)}
        self._along: set[str] = set()

    def is_result(self, a: tf.Tensor, b: tf.Tensor) -> bool:
        is_known = self.state(a, b) is Kind.SAME or super().is_result(a, b)
        return bool(is_known and a.op.name in self.moves and a.shape[0] == _ROWS)

    def follow(self, a: tf.Tensor, b: tf.Tensor, axes: dict[int, Axis]) -> Axis | Kind:
        if a.op.type in _TOGETHER and a.shape == b.shape and all(own.inner == 1 for own in axes.values()):
            self._along.add(a.op.name)
            return Kind.SAME
        if a.op.type in _SOFTMAXES and (a.shape[-1], b.shape[-1]) == SIZES:
            self._along.add(a.op.name)
            return axes[0]
        return super().follow(a, b, axes)

    def read(self, a: tf.Tensor, b: tf.Tensor) -> Axis | Kind:
        state, op = super().read(a, b), a.op
        pairs = list(zip(op.inputs, b.op.inputs, strict=True))[: 1 if op.type == "Reshape" else None]
        given = [pair for pair in pairs if pair[0].op.name in self.moves]
        with_rows = [size > 0 and size % _ROWS == 0 for size in a.shape]
        if not replay.can_make_again(op) or (state is not Kind.SIZE and any(with_rows[bool(given) :])):
            raise Unproved(f"its {op.type} has no flat form")
        if given:
            others = [pair for pair in pairs if pair[0].op.name not in self.moves]
            is_along, has_steps = (
                op.name in self._along,
                {self.state(*pair) is not Kind.SAME for pair in given},
            )
            needs_rows = [a, *(own for own, _ in given)] if is_along or len(has_steps) > 1 else []
            if (
                with_rows[:1] != [True]
                or any(own.shape[0] != _ROWS for own in needs_rows)
                or any(self.state(*pair) is not Kind.SAME or _counts_rows(pair[0]) for pair in others)
            ):
                raise Unproved(f"its {op.type} has no flat form")
            self.moves[op.name] = _Move(state if isinstance(state, Axis) else None, is_along)
        return state


def _counts_rows(tensor: tf.Tensor) -> bool:
    """Whether it may be a shape or a bound that holds the number of rows."""
    if not tensor.dtype.is_integer:
        return False
    value = tensorflow_names.constant_value(tensor)
    return value is None or bool(((value % _ROWS == 0) & (value != 0)).any())


def run(
    function: Function, own: Script, operation: keras.Operation, x: Batch, *, runs_empty_rows: bool
) -> Nested | None:
    """None if the call no longer makes the operations of its script."""
    recording = replay.Recording()
    with tracing.Effects(), keras_names.own_call_context(), recording.graph.as_default():
        placeholder = own.spec.placeholder()
        outputs = function([placeholder])
    ops = recording.graph.get_operations()
    if [op.type for op in ops] != own.types:
        return None
    steps = sequences.from_input(x)
    rows = None if runs_empty_rows else segments.true_positions(steps.lengths)
    splits = steps.row_splits if rows is None else segments.splits_of(tf.gather(steps.lengths, rows))
    moves = {ops[index].name: move for index, move in own.moves.items()}
    values = {placeholder.name: tf.expand_dims(tf.cast(steps.values, placeholder.dtype), 1)}
    for op in (op for op in ops if op.name in moves and op is not placeholder.op):
        move, inputs = moves[op.name], []
        for tensor in op.inputs[: 1 if op.type == "Reshape" else None]:
            value = values[tensor.name] if tensor.name in values else recording.compute(tensor)
            is_repeated = (
                tensor.name in values and not moves[tensor.op.name].steps and (move.steps or move.is_along)
            )
            inputs.append(segments.repeat_rows(value, splits) if is_repeated else value)
        results = _flat_form(recording, op, move, inputs, splits)
        values |= zip((tensor.name for tensor in op.outputs), results, strict=True)

    def finish(output: tf.Tensor) -> Batch:
        value = values[output.name]
        if moves[output.op.name].steps:
            return steps.restore(tf.squeeze(value, 1))
        return value if rows is None else segments.put(value, rows, steps.rows)

    return keras.tree.map_structure(finish, outputs)


def _flat_form(
    recording: replay.Recording, op: tf.Operation, move: _Move, inputs: list[tf.Tensor], splits: tf.Tensor
) -> list[tf.Tensor]:
    if op.type == "Reshape":
        shape = op.outputs[0].shape.as_list()
        if move.steps:
            shape[move.steps.position] //= SIZES[0]
        return [tf.reshape(inputs[0], [-1, *shape[1:]])]
    if op.type == "BatchMatMulV2" and inputs[1].shape.rank == 2 and not op.get_attr("adj_x"):
        # One product with the weight, and not one for each step.
        return [tf.tensordot(*inputs, [[inputs[0].shape.rank - 1], [int(op.get_attr("adj_y"))]])]
    if not move.is_along:
        return recording.made_again(op, inputs)
    value = inputs[0] if op.type in _SOFTMAXES else recording.made_again(op, inputs)[0]
    wide = tf.cast(value, working_dtype(value.dtype.name)) if value.dtype.is_floating else value
    return [tf.cast((_TOGETHER | _SOFTMAXES)[op.type](wide, splits), value.dtype)]
