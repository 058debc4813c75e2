"""Keeps BatchNormalization finite when it gets no steps or no rows, as a replica may.

The statistics of nothing are NaN, and would stay in the moving averages for good.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat import host, replicas
from varseq_tf.flat.aliases import Batch, Nested


def normalizers(operation: keras.Operation) -> list[keras.layers.BatchNormalization]:
    layers = keras_names.all_layers(operation)
    return [own for own in layers if isinstance(own, keras.layers.BatchNormalization) and own.trainable]


def needs_care(operation: keras.Operation, training: bool | None) -> bool:
    """Whether it holds such a layer, which may get no rows since there are several replicas."""
    return bool(training and replicas.are_several() and normalizers(operation))


def call(
    operation: keras.Operation, function: Callable[[Batch], Nested], values: Batch, training: bool | None
) -> Nested:
    """`function(values)`, which calls the operation and keeps the first axis.

    A replica with no values runs on those of the others, so that it gets their statistics. If no replica has
    any, the moving averages stay as they are.
    """
    found = normalizers(operation) if training else []
    if not found or isinstance(values, tf.RaggedTensor):
        return function(values)
    count = tf.shape(values)[0]
    used, total = values, replicas.total(count)
    if replicas.are_several() and not all(own.synchronized for own in found):
        is_needed = (replicas.total(tf.cast(count == 0, tf.int32)) > 0) & (total > 0)
        # TensorFlow ends the process if it is to gather nothing at all.
        lent = _filled(values[: tf.where(is_needed, count, 0)], ~is_needed)
        borrowed = tf.distribute.get_replica_context().all_gather(tf.stop_gradient(lent), axis=0)
        used = tf.concat([values, borrowed[: tf.where(count == 0, total, 0)]], 0)
    used = _filled(used, total == 0)
    if (mask := keras_names.get_mask(values)) is not None:
        extra = [[0, tf.shape(used)[0] - count], *[[0, 0]] * (mask.shape.rank - 1)]
        keras_names.with_mask(used, tf.pad(mask, extra, constant_values=True))
    with unchanged_if(total == 0, found):
        outputs = function(used)
    return keras.tree.map_structure(
        functools.partial(keras_names.rearranged, lambda own: own[:count]), outputs
    )


def _filled(values: tf.Tensor, condition: tf.Tensor) -> tf.Tensor:
    """With one more entry, of zeros, if the condition holds."""
    with host.scope():
        missing = tf.where(condition, 1, 0)
    filler = tf.zeros(tf.concat([[missing], tf.shape(values)[1:]], 0), values.dtype)
    return tf.ensure_shape(tf.concat([values, filler], 0), [None, *values.shape[1:]])


@contextlib.contextmanager
def unchanged_if(condition: tf.Tensor, layers: list[keras.layers.BatchNormalization]) -> Iterator[None]:
    """Undoes what the block does to the layers' moving averages, if the condition holds."""
    variables = [variable for layer in layers for variable in layer.non_trainable_weights]
    before = [tf.identity(variable.value) for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(condition, value, variable.value))
