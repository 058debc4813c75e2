"""The lengths route for one dense row, as LiteRT takes it: there is no loop, but short rows need care."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf.ops import basic, targets
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.by_length import Output, Recipe
from varseq_tf.ops.tracing import Function


def is_wanted() -> bool:
    return targets.current().format == "litert"


def run(function: Function, inputs: Sequence[tf.Tensor], recipe: Recipe) -> Nested:
    """A row that is too short to run is lengthened, and then gives zeros or no steps."""
    sizes = [tf.reduce_prod([tf.shape(x)[axis] for axis in axes]) for x in inputs if (axes := _varying(x))]
    if not sizes or not recipe.shortest:
        return function(list(inputs))
    runs = tf.reduce_max(sizes) >= recipe.shortest
    least = recipe.shortest * tf.cast(~runs, tf.int32)
    outputs = function([_lengthened(x, least) for x in inputs])
    pairs = zip(keras.tree.flatten(outputs), recipe.outputs, strict=True)
    return keras.tree.pack_sequence_as(outputs, [_kept_if(runs, *pair) for pair in pairs])


def _varying(tensor: tf.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if axis and size is None]


def _lengthened(tensor: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    for axis in _varying(tensor):
        shape = tf.unstack(tf.shape(tensor))
        shape[axis] = tf.maximum(least - shape[axis], 0)
        tensor = basic.with_shape(tf.concat([tensor, tf.zeros(shape, tensor.dtype)], axis), tensor.shape)
    return tensor


def _kept_if(runs: tf.Tensor, result: tf.Tensor, output: Output) -> tf.Tensor:
    if not output.varying:
        return tf.where(runs, result, tf.zeros_like(result))
    ends = [
        slice(None if size else tf.shape(result)[axis] * tf.cast(runs, tf.int32))
        for axis, size in enumerate([1, *output.shape])
    ]
    return result[tuple(ends)]
