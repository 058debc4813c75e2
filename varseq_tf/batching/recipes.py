"""Finds out, by trial traces, whether and how a call can be run on rows of equal length."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import tracing
from varseq_tf.batching.tracing import Function, Spec, Trial
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch
from varseq_tf.flat.by_length import STEPS_REMEDY, Output, Recipe

_ROWS = 101  # A size that can be recognised in the output.
# Operations that make something well defined out of no steps. A mean or a maximum does not.
_SAFE_ON_NOTHING = {"Sum", "Prod", "Any", "All", "ConcatV2", "Pad", "PadV2", "Shape", "Size", "Rank"}
_SAFE_ON_NOTHING |= {"MatMul", "BatchMatMulV2", "Einsum", "Fill"}
_KEEPS_STATE = "keeps state, which would be updated once for each length in the batch."
REMEDY = (
    "Move the part that does so into a layer of its own. Or write the layer on vs.layers.SequenceLayer, or "
    "for ragged input with `takes_ragged = True`: both get all the real steps in one call."
)


class Unfit(ValueError):
    """The call cannot be run on rows of equal length. The message continues the name of the layer."""

    def __init__(self, problem: str, remedy: str = REMEDY) -> None:
        super().__init__(problem)
        self.remedy = remedy


def group_spec(tensor: Batch) -> Spec:
    """What a group of the tensor's rows looks like."""
    if not sequences.has_lengths(tensor):
        return Spec((None, *tensor.shape[1:]), tensor.dtype)
    mask = keras_names.get_mask(tensor)
    inner_mask = mask.shape.rank if mask is not None and mask.shape.rank > 2 else 0
    steps = tensor.shape[1] if isinstance(tensor, tf.RaggedTensor) and None in tensor.shape[2:] else None
    return Spec((None, steps, *tensor.shape[2:]), tensor.dtype, mask_rank=inner_mask)


def make(
    function: Function,
    specs: Sequence[Spec],
    operation: keras.Operation,
    declared: Sequence[tuple[int | None, ...]] = (),
    *,
    alone: bool = False,
    is_users: bool = True,
) -> Recipe:
    """`declared` has Keras's shape of each output, which may know sizes that a trace does not."""
    if getattr(operation, "stateful", False):
        raise Unfit(_KEEPS_STATE)
    trial = tracing.run(
        function, [spec._replace(shape=(1 if alone else _ROWS, *spec.shape[1:])) for spec in specs], operation
    )
    sized = _sized_trials(trial, function, specs, operation) if is_users else []
    trial = sized[0] if sized else trial
    if isinstance(trial, Exception):
        raise Unfit(f"fails on rows of equal length, with no padding and no mask: {trial}") from trial
    if trial.adds_loss:
        raise Unfit("adds a loss, which would be added once for each length in the batch.")
    if trial.changes_state:
        raise Unfit(_KEEPS_STATE)
    results = keras.tree.flatten(trial.outputs)
    shapes = declared if len(declared) == len(results) else [()] * len(results)
    is_masked = any(spec.mask_rank for spec in specs)
    outputs = [_output(result, shape, is_masked) for result, shape in zip(results, shapes, strict=True)]
    for other in sized[1:]:
        outputs = list(map(_widened, outputs, keras.tree.flatten(other.outputs), shapes))
    structure = keras.tree.map_structure(lambda _: 0, trial.outputs)
    shortest = 0 if _works_on_nothing(function, specs, operation) else _shortest(operation, specs[0])
    return Recipe(operation.name, structure, outputs, shortest, alone, bool(sized))


def _sized_trials(
    general: Trial | Exception, function: Function, specs: Sequence[Spec], operation: keras.Operation
) -> list[Trial]:
    """Empty if the trace for all lengths will do. For `x + table[: x.shape[1]]` it has a wrong shape."""
    if isinstance(general, Trial):
        one = tracing.run(function, [own.sized(1, tracing.LENGTHS[1]) for own in specs], operation)
        if isinstance(one, Exception) or all(
            a.shape[1:].is_compatible_with(b.shape[1:])
            for a, b in zip(*(keras.tree.flatten(own.outputs) for own in (general, one)), strict=False)
            if isinstance(a, tf.Tensor) and isinstance(b, tf.Tensor)
        ):
            return []
    return tracing.sized(function, specs, operation)


def _widened(output: Output, result: tf.Tensor, declared: tuple[int | None, ...]) -> Output:
    """So that it also fits the result for another length."""
    shape = tf.TensorShape(output.shape).most_specific_compatible_shape(result.shape[1:])
    if shape.rank is None:
        raise Unfit("gives outputs of another rank for another number of steps.", "Give them one rank.")
    if any(a is None and b is not None for a, b in zip(shape, declared[1:], strict=False)):
        raise Unfit(
            f"has the output shape {declared} in this model, though that depends on the row: `x.shape[1]` is "
            "None while a model is put together.",
            STEPS_REMEDY,
        )
    return output._replace(shape=tuple(shape))


def _output(result: tf.Tensor, declared: tuple[int | None, ...], is_masked: bool) -> Output:
    if not isinstance(result, tf.Tensor):
        raise Unfit(f"returns a {type(result).__name__}, where a dense tensor was expected.")
    shape = result.shape
    if declared and shape.is_compatible_with([None, *declared[1:]]):
        shape = shape.merge_with([None, *declared[1:]])
    if shape.rank is None:
        raise Unfit("returns a tensor of unknown rank. Give it a shape with tf.ensure_shape.")
    moved = _ROWS in shape[1:].as_list() and shape.rank and shape[0] != _ROWS and _ROWS not in declared
    if not shape.rank or shape[0] not in (_ROWS, 1, None) or moved:
        got = str(tuple(shape)).replace(str(_ROWS), "rows")
        raise Unfit(f"does not keep the rows apart on its first axis: its output has shape {got}.")
    mask = keras_names.get_mask(result)
    is_kept = sequences.has_lengths(result) and (is_masked or sequences.marks_padding(result))
    mask_rank = mask.shape.rank if mask is not None and is_kept else 0
    return Output(tuple(shape[1:]), result.dtype, mask_rank)


def _works_on_nothing(function: Function, specs: Sequence[Spec], operation: keras.Operation) -> bool:
    """Whether an empty row gives something other than zeros or no steps, and may safely be run."""
    empty = [spec._replace(shape=(1, *(size or 0 for size in spec.shape[1:]))) for spec in specs]
    trial = tracing.run(function, empty, operation)
    if isinstance(trial, Exception) or all(map(_is_empty, keras.tree.flatten(trial.outputs))):
        return False
    for op in trial.graph.get_operations():
        if op.type in ("While", "StatelessWhile"):
            return False
        if op.type == "RealDiv" and not _is_empty(op.outputs[0]) and _has_zeros(op.inputs[1]):
            return False
        reads_no_steps = any(_is_empty(tensor) and tensor.shape.rank > 1 for tensor in op.inputs)
        if reads_no_steps and op.type not in _SAFE_ON_NOTHING and not all(map(_is_empty, op.outputs)):
            return False
    return True


def _has_zeros(tensor: tf.Tensor) -> bool:
    if tensor.op.type in ("Reshape", "ExpandDims", "Cast", "Sum"):
        return _is_empty(tensor.op.inputs[0]) or _has_zeros(tensor.op.inputs[0])
    value = tensorflow_names.constant_value(tensor)
    return value is not None and not value.all()


def _is_empty(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is not None and 0 in tensor.shape.as_list()


def _shortest(operation: keras.Operation, spec: Spec) -> int:
    """A row that is shorter than the window of a convolution or pooling becomes empty."""
    # The window of a ConvLSTM lies within one step.
    if not keras_names.is_builtin(type(operation)) or isinstance(operation, keras.layers.RNN):
        return 1
    if isinstance(operation, keras.layers.Cropping1D):
        return int(1 + sum(operation.cropping))
    window = getattr(operation, "kernel_size", None) or getattr(operation, "pool_size", None)
    if (
        not window
        or getattr(operation, "padding", None) != "valid"
        or "Transpose" in type(operation).__name__
    ):
        return 1
    if operation.data_format != "channels_last" or None in spec.shape[2:]:
        return 1
    return int((window[0] - 1) * getattr(operation, "dilation_rate", [1])[0] + 1)
