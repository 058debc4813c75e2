"""Keeps a call exact that reads its number of steps in Python, as in `y[:, : x.shape[1]]`.

A graph's loop over the lengths has one trace for them all, in which that number is None. So where a trial
shows that this matters, the graph hands each group of rows back to Python, forward and backward.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import in_python, tracing, trial_runs
from varseq_tf.batching.tracing import Function, Spec, Trial
from varseq_tf.flat import by_length
from varseq_tf.flat.aliases import Nested
from varseq_tf.flat.by_length import Recipe

_LONG = (5003, 1259, 317)  # steps, well above the limits that people set, such as 4096
_LARGEST_RANK = 8  # A constant with more entries is no factor, shape or bound of a slice.


def kept(
    function: Function,
    specs: Sequence[Spec],
    operation: keras.Operation,
    recipe: Recipe,
    inference: Function | None = None,
) -> Function:
    """What to give `by_length.run` in place of `function`. `inference` is the same call, not in training."""
    if tf.executing_eagerly() or (keras_names.is_inferring_shapes() and not recipe.needs_sizes):
        return function
    problem = f"reads `x.shape[1]` or the like, which is None in a graph. {by_length.STEPS_REMEDY}"
    no_export = f"'{recipe.name}' has no export, because it {problem}"
    if targets.current().exporting and recipe.needs_sizes:
        raise ValueError(no_export)
    trials = tracing.sized(function, specs, operation) if recipe.needs_sizes else []
    if isinstance(trial := trials[0] if trials else tracing.run(function, specs, operation), Exception):
        return function
    draws = _draws(trial)
    is_read = recipe.needs_sizes or _are_read(function, specs, operation, trial)
    if draws and not is_read and inference:
        calm = tracing.run(inference, specs, operation)
        is_read = not isinstance(calm, Exception) and _are_read(inference, specs, operation, calm)
    if not is_read:
        return function
    if targets.current().exporting:
        raise ValueError(no_export)
    if draws:
        raise ValueError(f"'{recipe.name}' cannot run in a graph: it calls `tf.random`, and also {problem}")
    warnings.warn(f"'{recipe.name}' is exact but slow: it runs in Python, because it {problem}", stacklevel=2)
    return functools.partial(in_python.run, function, getattr(operation, "variables", []), recipe)


def _draws(trial: Trial) -> bool:
    """TensorFlow's own generators, unlike Keras's, cannot be made to draw the same again."""
    return any("Random" in op.type and op.op_def.is_stateful for op in trial.graph.get_operations())


def _are_read(function: Function, specs: Sequence[Spec], operation: keras.Operation, general: Trial) -> bool:
    """Whether the trace for all lengths gives other results than the call. If it draws, only shapes count."""
    draws = _draws(general)

    def compared(inputs: list[tf.Tensor]) -> Nested:
        outputs = function(inputs)
        return list(map(tf.shape, keras.tree.flatten(outputs))) if draws else outputs

    graph = tf.function(compared, [[tf.TensorSpec(own.shape, own.dtype) for own in specs]], autograph=False)

    def traced(inputs: list[tf.Tensor]) -> Nested:
        return graph.get_concrete_function()(inputs)  # Calling `graph` would warn of frequent tracing.

    def differs(sized: Sequence[Spec]) -> bool:
        rows = trial_runs.draw(operation, sized, [1])
        if isinstance(expected := trial_runs.run(operation, compared, rows), Exception):
            return False
        return not trial_runs.agree(operation, trial_runs.run(operation, traced, rows), expected)

    short = [[own.sized(1, steps) for own in specs] for steps in tracing.LENGTHS] + tracing.uneven(specs)
    # An export has its own check on short rows.
    if not targets.current().exporting and any(map(differs, short)):
        return True
    return any(map(differs, _long_rows(function, specs, operation, general)))


def _long_rows(
    function: Function, specs: Sequence[Spec], operation: keras.Operation, general: Trial
) -> list[list[Spec]]:
    """Those for which the code goes another way than for short rows, as one that keeps its last steps does.

    Traces find them, since running attention on thousands of steps would take gigabytes.
    """
    if tracing.unrolls(operation):
        return []
    short = tracing.run(function, [own.sized(1, tracing.LENGTHS[-1]) for own in specs], operation)
    short = general if isinstance(short, Exception) else short
    # What `ops.shape` gives is a constant only where the length is known, and so is not among these.
    settled = _constants(general) & _constants(short)
    found: list[list[Spec]] = []
    for steps in _LONG:
        sized = [own.sized(1, steps) for own in specs]
        if isinstance(long := tracing.run(function, sized, operation), Exception):
            continue
        if _work(long) == _work(short) and settled <= _constants(long):
            break
        found.insert(0, sized)
    return found


def _work(trial: Trial) -> list[str]:
    """TensorFlow makes large constants by another operation than small ones."""
    return [op.type for op in trial.graph.get_operations() if op.type not in ("Const", "Fill")]


def _constants(trial: Trial) -> Counter[bytes]:
    constants = (op for op in trial.graph.get_operations() if op.type == "Const")
    small = (op for op in constants if op.outputs[0].shape.num_elements() <= _LARGEST_RANK)
    return Counter(op.get_attr("value").SerializeToString() for op in small)
