"""Runs a layer whose Keras hooks are overridden, by a trace of Keras's own `call`."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_hooks
from varseq_tf.layers import known


def on_rows(layer: keras.Layer, rows: tf.RaggedTensor, **options: bool | None) -> tf.RaggedTensor:
    """For a layer of one input."""
    call = keras_hooks.keras_call(layer)
    return known.run_alone(
        lambda row: call(row[0], **options), [rows], layer, options.get("training"), options
    )
