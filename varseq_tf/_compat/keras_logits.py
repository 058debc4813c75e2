"""The logits that Keras keeps on the output of a softmax or sigmoid."""

import tensorflow as tf

from varseq_tf._compat.private import get


def behind(tensor: tf.Tensor) -> tf.Tensor:
    """Ask `keras_names.has_logits` first."""
    return get(tensor, "_keras_logits")
