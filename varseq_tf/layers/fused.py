"""Runs Keras's Dense, LayerNormalization and Dropout on flat values, each as one native op."""

import keras
import tensorflow as tf

from varseq_tf import engines
from varseq_tf.engines.native import step_ops
from varseq_tf.flat.aliases import Batch

# Past the size of a core's cache, as in the last layer of a language model, TensorFlow's product is quicker.
MOST_DENSE_WEIGHTS = 2**18


def call(layer: keras.Operation, values: Batch, training: bool | None) -> tf.Tensor | None:
    """The layer's result on `[steps, features]`, or None if it must be called as usual."""
    # By exact type: a subclass may compute something else.
    function = _FUNCTIONS.get(type(layer))
    if function is None or not layer.built:
        return None
    return function(layer, values, training) if is_flat(layer, values) else None


def is_flat(layer: keras.Layer, values: Batch) -> bool:
    """Whether the values and the layer's arithmetic are what the native ops take."""
    if not isinstance(values, tf.Tensor) or values.shape.rank != 2 or not values.shape[1]:
        return False
    return values.dtype == tf.float32 and layer.compute_dtype == "float32" and layer.quantization_mode is None


def convolve(
    layer: keras.Layer,
    values: tf.Tensor,
    training: bool | None,
    row_splits: tf.Tensor | None = None,
    window: step_ops.Window = step_ops.Window(),  # noqa: B008
) -> tf.Tensor | None:
    """For a layer with a `kernel`, a `bias` and an `activation`. None if the native op cannot serve."""
    kernel = tf.convert_to_tensor(layer.kernel)
    fits = (size := kernel.shape.num_elements()) > 0 and (window.taps > 1 or size <= MOST_DENSE_WEIGHTS)
    if not fits or not engines.may_fuse([values, kernel], layer, training):
        return None
    bias = None if layer.bias is None else tf.convert_to_tensor(layer.bias)
    relu = layer.activation is keras.activations.relu
    outputs = step_ops.convolve(values, kernel, bias, relu=relu, row_splits=row_splits, window=window)
    return outputs if relu else layer.activation(outputs)


def _dense(layer: keras.layers.Dense, values: tf.Tensor, training: bool | None) -> tf.Tensor | None:
    # Keras has the better message for a wrong width.
    return convolve(layer, values, training) if values.shape[1] == layer.input_spec.axes[-1] else None


def _normalize(
    layer: keras.layers.LayerNormalization, values: tf.Tensor, training: bool | None
) -> tf.Tensor | None:
    weights = [tf.convert_to_tensor(own) for own in (layer.gamma, layer.beta) if own is not None]
    fits = all(own.shape == values.shape[1:] for own in weights) and _is_number(layer.epsilon, 0, 1e30)
    if layer.rms_scaling or not fits or not engines.may_fuse([values, *weights], layer, training):
        return None
    gamma = tf.ones(values.shape[1:]) if layer.gamma is None else weights[0]
    beta = tf.zeros(values.shape[1:]) if layer.beta is None else weights[-1]
    return step_ops.normalize(values, gamma, beta, layer.epsilon)


def _drop(layer: keras.layers.Dropout, values: tf.Tensor, training: bool | None) -> tf.Tensor | None:
    if training is False:
        return values
    if not (training and layer.noise_shape is None and is_rate(layer.rate)) or not engines.may_fuse(
        [], layer, training
    ):
        return None
    return step_ops.drop(values, next_seed(layer), layer.rate)


def is_rate(rate: object) -> bool:
    """A rate that follows a schedule is a variable, which no attribute of an op can hold."""
    return _is_number(rate, 0, 1)


def _is_number(value: object, above: float, below: float) -> bool:
    return isinstance(value, float) and above < value < below


def next_seed(layer: keras.layers.Dropout) -> tf.Tensor:
    return tf.cast(layer.seed_generator.next(), tf.int64)


_FUNCTIONS = {
    keras.layers.Dense: _dense,
    keras.layers.LayerNormalization: _normalize,
    keras.layers.Dropout: _drop,
}
