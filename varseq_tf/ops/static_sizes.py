"""Keeps a call exact that reads its number of steps in Python, as in `y[:, : x.shape[1]]`.

A graph's loop over the lengths has one trace for them all, in which that number is None. So where a trial
shows that this matters, the graph hands each group of rows back to Python, forward and backward.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.ops import by_length, targets, tracing, trial_runs
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.by_length import Recipe
from varseq_tf.ops.tracing import Function, Spec, Trial

_Flat = Callable[..., list[tf.Tensor]]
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
    problem = f"reads `x.shape[1]` or the like, which is None in a graph. {by_length.STEPS_REMEDY}"
    if tf.executing_eagerly() or (keras_names.is_inferring_shapes() and not recipe.needs_sizes):
        return function
    if targets.current().exporting and recipe.needs_sizes:
        raise ValueError(f"'{recipe.name}' has no export, because it {problem}")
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
        raise ValueError(f"'{recipe.name}' has no export, because it {problem}")
    if draws:
        raise ValueError(f"'{recipe.name}' cannot run in a graph: it calls `tf.random`, and also {problem}")
    warnings.warn(f"'{recipe.name}' is exact but slow: it runs in Python, because it {problem}", stacklevel=2)
    return functools.partial(_in_python, function, getattr(operation, "variables", []), recipe)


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


def _in_python(
    function: Function, variables: list[keras.Variable], recipe: Recipe, inputs: list[tf.Tensor]
) -> Nested:
    """The variables go in and out as tensors, so the backward pass can make the same draws again."""
    masks = list(map(keras_names.get_mask, inputs))
    seeds = [own for own in variables if tracing.is_seed(own)]
    specs = [tf.TensorSpec([None, *own.shape], own.dtype) for own in recipe.outputs]
    specs += [tf.TensorSpec([None] * own.mask_rank, tf.bool) for own in recipe.outputs if own.mask_rank]

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        given = iter(tensors)
        values = [next(given) for _ in inputs]
        values = [
            keras_names.with_mask(v, m if m is None else next(given))
            for v, m in zip(values, masks, strict=True)
        ]
        with tracing.Effects(list(zip(variables, given, strict=True))) as effects:
            outputs = by_length.with_their_masks(function(values), recipe)
        if any(all(own is not seed for seed in seeds) for own, _ in effects.updates):
            raise ValueError(f"'{recipe.name}' draws with no `seed`. {by_length.STEPS_REMEDY}")
        return [*outputs, *map(effects.get_current_value, seeds)]

    given = [*inputs, *(own for own in masks if own is not None)]
    given += [tf.identity(tf.cast(own.value, own.dtype)) for own in variables]
    results = iter(
        _differentiable(flat, specs + [tf.TensorSpec(own.shape, own.dtype) for own in seeds])(*given)
    )
    outputs = [next(results) for _ in recipe.outputs]
    for output, own in zip(outputs, recipe.outputs, strict=True):
        keras_names.with_mask(output, next(results) if own.mask_rank else None)
    for seed, value in zip(seeds, results, strict=True):
        seed.assign(value)
    return outputs


def _differentiable(function: _Flat, specs: list[tf.TensorSpec]) -> _Flat:
    """`tf.py_function` keeps one tape for each operation, and so gives wrong gradients in a loop."""

    def backward(count: int, *tensors: tf.Tensor) -> list[tf.Tensor]:
        sources = _floats(tensors[:count])
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = _floats(function(*tensors[:count]))
        if any(own.dtype.is_floating for own in tape.watched_variables()):
            raise ValueError(f"A layer reads a weight that it does not hold. {by_length.STEPS_REMEDY}")
        return tape.gradient(outputs, sources, list(tensors[count:]), tf.UnconnectedGradients.ZERO)

    @tf.custom_gradient
    def call(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor | None]]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            given = [own for own, spec in zip(upstream, specs, strict=True) if spec.dtype.is_floating]
            run = functools.partial(backward, len(tensors))
            found = iter(_call(run, [*tensors, *given], _floats(tensors)))
            return [next(found) if own.dtype.is_floating else None for own in tensors]

        return _call(function, tensors, specs), gradient

    return call


def _call(function: _Flat, tensors: Sequence[tf.Tensor], like: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        results = function(*(tf.constant(a, own.dtype) for a, own in zip(arrays, tensors, strict=True)))
        return [
            np.asarray(tf.convert_to_tensor(own), spec.dtype.as_numpy_dtype)
            for own, spec in zip(results, like, strict=True)
        ]

    results = tf.numpy_function(run, list(map(tf.convert_to_tensor, tensors)), [own.dtype for own in like])
    # Without this, a second derivative would be left out in silence.
    return [
        tf.ensure_shape(tf.raw_ops.PreventGradient(input=own, message=by_length.STEPS_REMEDY), spec.shape)
        for own, spec in zip(results, like, strict=True)
    ]


def _floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [own for own in tensors if own.dtype.is_floating]
