"""Layers whose output is not what a loss should see: a CRF gives a path, and learns from its scores."""

from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.data import alignment
from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Batch, TensorLike
from varseq_tf.flat.sequences import Sequences

_CUT_OFF = (
    "Expected a CRF's output as the layer gave it, got its decoded path alone. The loss needs the scores, "
    "which do not survive `predict`, a cast, a slice or the return from a tf.function. Call the model and "
    "the loss in one function with nothing between them, or use `evaluate` or the CRF's `log_likelihood`."
)


class Head(Protocol):
    name: str

    @property
    def _is_constrained(self) -> bool:
        """Whether some tags may have a probability of 0."""

    def _conditionals(self, steps: Sequences, tags: tf.Tensor, known: tf.Tensor | None = None) -> tf.Tensor:
        """`[N, tags]`: the logits of each step's tag, given all the scores and the known tags before."""


class Source(NamedTuple):
    """Where an output came from."""

    head: Head
    scores: Sequences


def attach(outputs: Batch, source: Source | None) -> Batch:
    """Sets `source` as an attribute, like a mask: nothing else reaches a loss in a user's own loop.

    Any copy of the one-hot path loses that. So its zeros become -0.0, which equals 0 and does survive.
    """
    if source is None:
        return outputs
    if not targets.current().exporting:
        marked = tf.ragged.map_flat_values(_with_negative_zeros, outputs)
        outputs = keras_names.with_mask(marked, keras_names.get_mask(outputs))
    outputs._varseq_source = source
    return outputs


def source_of(outputs: Batch) -> Source | None:
    return getattr(outputs, "_varseq_source", None)


def unless_cut_off(loss: tf.Tensor, *outputs: TensorLike) -> tf.Tensor:
    """The loss, or an error if one of the outputs is a path that has lost its source."""
    for output in outputs:
        if source_of(output) or keras_names.has_logits(output) or tensorflow_names.is_compiling():
            continue
        output = alignment.as_tensor(output)
        values = getattr(output, "flat_values", output)
        if values.dtype.is_floating and (values.shape.rank or 0) > 1 and (values.shape[-1] or 0) > 1:
            loss = checks.require(loss, ~_is_path(values), _CUT_OFF)
    return loss


def _with_negative_zeros(path: tf.Tensor) -> tf.Tensor:
    # As an array, since TensorFlow's cache of Python numbers may take it for 0.
    return tf.where(path > 0, path, tf.cast(np.array([-0.0], "float32"), path.dtype))


def _is_path(values: tf.Tensor) -> tf.Tensor:
    """Whether each step but padding is a 1 among negative zeros."""
    peaks = tf.reduce_max(values, -1)
    steps = tf.cast(tf.gather_nd(values, tf.where(peaks == 1)), tf.float32)
    marks = tf.reduce_sum(tf.cast((steps == 0) & (1 / steps < 0), tf.int32), 1)
    is_hard = tf.reduce_all((peaks == 0) | (peaks == 1))
    return is_hard & (tf.size(marks) > 0) & tf.reduce_all(marks == values.shape[-1] - 1)
