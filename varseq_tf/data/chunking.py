"""Chunks for truncated backpropagation."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data import components, reader
from varseq_tf.flat import checks, segments, sequences


def chunks(x: Any, y: Any = None, sample_weight: Any = None, *, steps: int) -> tf.data.Dataset:
    """A Dataset of successive chunks of one batch of sequences.

    >>> [chunk.to_list() for chunk in vs.data.chunks([[1, 2, 3, 4, 5], [6, 7]], steps=2)]
    [[[1, 2], [6, 7]], [[3, 4], []], [[5], []]]

    Every chunk has all the rows in their places, so states line up from one to the next. A row that has
    ended is empty, and keeps its state. It also takes the tensors of a batch inside `Dataset.flat_map`.

    Args:
        x, y, sample_weight: As in `batches`. Ragged components are cut; dense ones come whole each time.
        steps: The most steps of a row in one chunk.
    """
    steps = min(checks.positive_integer("steps", steps), 2**62)  # No row is longer, and int64 holds it.
    if tf.executing_eagerly():
        element, _ = reader.element(x, y, sample_weight)
    else:  # The rows cannot be counted yet.
        parts = (
            tf.nest.map_structure(lambda t: t if t is None else sequences.real_steps(t), own)
            for own in (x, y, sample_weight)
        )
        element = keras.utils.pack_x_y_sample_weight(*parts)
    ragged = [part for part in tf.nest.flatten(element) if isinstance(part, tf.RaggedTensor)]
    if not ragged:
        raise ValueError(
            "Expected sequences to cut, got only dense arrays. Convert a padded array with vs.ragged."
        )

    def chunk(element: Any, start: tf.Tensor) -> Any:
        return tf.nest.map_structure(
            lambda t: segments.cut_rows(t, start, start + steps) if isinstance(t, tf.RaggedTensor) else t,
            element,
        )

    longest = tf.reduce_max([tf.cast(segments.longest(own.row_lengths()), tf.int64) for own in ragged])
    starts = tf.data.Dataset.range(0, tf.maximum(longest, 1), steps)
    return tensorflow_names.keeping_features(starts.map(components.for_map(element, chunk)))
