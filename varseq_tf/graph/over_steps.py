"""Keras's operations along the steps, such as a mean, a softmax or a slice, done on the flat values.

A rule gets a call on one sequence, and returns the function that does it, or None if it cannot.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.engines import working_dtype
from varseq_tf.flat import row_maths, segments
from varseq_tf.flat.aliases import Batch
from varseq_tf.flat.sequences import Sequences
from varseq_tf.graph.calls import Call, Forms

OnSteps = Callable[[Sequences], Batch]
_Rule = Callable[[Call, int], OnSteps | None]  # The number is the rank of the input.
_WHOLE = slice(None)


def function_for(call: Call, forms: Forms) -> OnSteps | None:
    operation, (tensor, *others) = call.operation, call.inputs
    rule = _RULES.get(type(operation).__name__) if keras_names.is_builtin(type(operation)) else None
    if rule is None or others or not forms[0] or forms[0].depth > 1 or None in tensor.shape[2:]:
        return None
    if (
        getattr(operation, "activity_regularizer", None)
        or getattr(operation, "data_format", "") == "channels_first"
    ):
        return None
    return rule(call, len(tensor.shape))


def _axes(call: Call, rank: int) -> list[int] | None:
    """Those of the flat values, if they include the steps and not the rows."""
    given = keras.tree.flatten(getattr(call.operation, "axis", getattr(call.operation, "axes", 1)))
    axes = sorted({axis % rank if isinstance(axis, int) else 0 for axis in given})
    return [axis - 1 for axis in axes] if axes[:1] == [1] else None


def _numeric(call: Call, function: Callable[[tf.Tensor, Sequences], Any]) -> OnSteps | None:
    """`function` gets the values in the type of the result, or a wider one for half precision."""
    dtype = (call.outputs or call.inputs)[0].dtype
    if "float" not in dtype and dtype not in ("int32", "int64"):
        return None

    def run(steps: Sequences) -> Batch:
        result = function(tf.cast(steps.values, working_dtype(dtype) if "float" in dtype else dtype), steps)
        return keras.tree.map_structure(lambda own: tf.cast(own, dtype), result)

    return run


def _reduction(*reductions: row_maths.Reduction) -> _Rule:
    def rule(call: Call, rank: int) -> OnSteps | None:
        operation = call.operation
        options = (getattr(operation, "initial", None), call.kwargs.get("weights"), *call.args[1:])
        if (axes := _axes(call, rank)) is None or any(own is not None for own in options):
            return None

        def shaped(result: tf.Tensor) -> tf.Tensor:
            if getattr(operation, "keepdims", False):
                return tf.expand_dims(result, 1)
            return tf.squeeze(result, axes[1:]) if axes[1:] else result

        def reduce(values: tf.Tensor, steps: Sequences) -> Any:
            results = tuple(shaped(own(values, steps.row_splits, axes[1:])) for own in reductions)
            return results if len(results) > 1 else results[0]

        return None if getattr(operation, "synchronized", False) else _numeric(call, reduce)

    return rule


def _at_each_step(function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> _Rule:
    def rule(call: Call, rank: int) -> OnSteps | None:
        run = _numeric(call, lambda values, steps: function(values, steps.row_splits))
        if run is None or _axes(call, rank) != [0]:
            return None
        return lambda steps: steps.restore(run(steps))

    return rule


def _flip(call: Call, rank: int) -> OnSteps | None:
    if _axes(call, rank) != [0]:
        return None
    return lambda steps: steps.restore(segments.reverse_rows(steps.values, steps.row_splits))


def _get_item(call: Call, rank: int) -> OnSteps | None:
    key = call.named_arguments()["key"]
    key = list(key) if isinstance(key, tuple | list) else [key]
    numbers = [
        n for own in key for n in ((own.start, own.stop, own.step) if isinstance(own, slice) else [own])
    ]
    if not all(own is None or own is ... or type(own) is int for own in numbers):
        return None
    if ... in key:
        place = key.index(...)
        key[place : place + 1] = [_WHOLE] * (rank + 1 - sum(own is not None for own in key))
    if len(key) < 2 or key[0] != _WHOLE or key[1] in (None, _WHOLE):
        return None
    return _selection(call, key[1], (_WHOLE, *key[2:]))


def _take(call: Call, rank: int) -> OnSteps | None:
    index = call.named_arguments()["indices"]
    return _selection(call, index) if _axes(call, rank) == [0] and type(index) is int else None


def _selection(call: Call, part: int | slice, features: tuple[Any, ...] = ()) -> OnSteps:
    def run(steps: Sequences) -> Batch:
        values = steps.values[features] if any(own != _WHOLE for own in features) else steps.values
        if isinstance(part, int):
            return row_maths.step_at(values, steps.row_splits, part, call.operation.name)
        return _refit(call, steps, row_maths.sliced(values, steps.row_splits, part))

    return run


def _cropping(call: Call, _: int) -> OnSteps:
    before, after = call.operation.cropping
    return _selection(call, slice(before, -after or None))


def _pad(call: Call, rank: int) -> OnSteps | None:
    operation, value = call.operation, call.named_arguments().get("constant_values")
    widths = keras.tree.flatten(getattr(operation, "pad_width", None) or [0, 0, operation.padding, 0, 0])
    is_plain = len(widths) == 2 * rank and all(type(own) is int and own >= 0 for own in widths)
    if (
        not is_plain
        or not any(widths[2:4])
        or any(widths[:2] + widths[4:])
        or getattr(operation, "mode", "constant") != "constant"
    ):
        return None
    if not isinstance(value, int | float | None):
        return None
    pad = functools.partial(row_maths.padded, before=widths[2], after=widths[3], value=value or 0)
    return lambda steps: _refit(call, steps, pad(steps.values, steps.row_splits))


def _refit(call: Call, steps: Sequences, rows: tf.RaggedTensor) -> Batch:
    return steps.refit(rows, call.outputs[0].shape[1] if call.outputs else None)


_RULES: dict[str, _Rule] = {
    "Sum": _reduction(row_maths.total),
    **dict.fromkeys(("Mean", "Average", "GlobalAveragePooling1D"), _reduction(row_maths.mean)),
    **dict.fromkeys(("Max", "Amax", "GlobalMaxPooling1D"), _reduction(row_maths.greatest)),
    **dict.fromkeys(("Min", "Amin"), _reduction(row_maths.least)),
    "Var": _reduction(row_maths.variance),
    "Std": _reduction(lambda *given: tf.sqrt(row_maths.variance(*given))),
    "Moments": _reduction(row_maths.mean, row_maths.variance),
    "Logsumexp": _reduction(row_maths.log_sum_exp),
    "Softmax": _at_each_step(row_maths.softmax),
    "LogSoftmax": _at_each_step(row_maths.log_softmax),
    "Cumsum": _at_each_step(row_maths.running_total),
    "Flip": _flip,
    "GetItem": _get_item,
    "Take": _take,
    "Cropping1D": _cropping,
    **dict.fromkeys(("Pad", "ZeroPadding1D"), _pad),
}
