"""Lets a graph hand a call on one group of rows back to Python, forward and backward."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.batching.tracing import Function
from varseq_tf.flat import by_length
from varseq_tf.flat.aliases import Nested
from varseq_tf.flat.by_length import Recipe

_Flat = Callable[..., list[tf.Tensor]]


def run(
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
            back = functools.partial(backward, len(tensors))
            found = iter(_call(back, [*tensors, *given], _floats(tensors)))
            return [next(found) if own.dtype.is_floating else None for own in tensors]

        return _call(function, tensors, specs), gradient

    return call


def _call(function: _Flat, tensors: Sequence[tf.Tensor], like: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    def on_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
        results = function(*(tf.constant(a, own.dtype) for a, own in zip(arrays, tensors, strict=True)))
        return [
            np.asarray(tf.convert_to_tensor(own), spec.dtype.as_numpy_dtype)
            for own, spec in zip(results, like, strict=True)
        ]

    results = tf.numpy_function(
        on_arrays, list(map(tf.convert_to_tensor, tensors)), [own.dtype for own in like]
    )
    # Without this, a second derivative would be left out in silence.
    return [
        tf.ensure_shape(tf.raw_ops.PreventGradient(input=own, message=by_length.STEPS_REMEDY), spec.shape)
        for own, spec in zip(results, like, strict=True)
    ]


def _floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [own for own in tensors if own.dtype.is_floating]
