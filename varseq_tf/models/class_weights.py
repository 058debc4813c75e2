"""`class_weight`, for a label on each row or at each step."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import alignment
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.losses.sequence_loss import refuse_text


def weighed(model: keras.Model, batch: Nested, class_weight: dict[int, float] | None) -> Nested:
    """The batch with each weight multiplied by that of its label's class. One not listed weighs 1."""
    if not class_weight:
        return batch
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if y is None or keras.tree.is_nested(y) or keras.tree.is_nested(sample_weight):
        raise ValueError(
            "`class_weight` needs labels for one output. For several, use `sample_weight` alone."
        )
    refuse_text(y)
    try:
        classes, values = [int(key) for key in class_weight], list(map(float, class_weight.values()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"Expected `class_weight` as a dict from class numbers to weights, such as {{0: 1, 1: 2.5}}, "
            f"got {class_weight!r}."
        ) from None
    graph, labels = keras_names.graph_of(model), getattr(y, "flat_values", y)
    has_class_axis = (
        1 < y.shape.rank == len(graph.outputs[0].shape) if graph is not None else labels.shape.rank > 1
    )
    # A list of vectors, one for each sequence, arrives ragged.
    is_vectors = has_class_axis and labels.shape.rank == 1
    labels = tf.cast(y.to_tensor() if is_vectors else labels, tf.float64)
    if has_class_axis:
        likeliest = tf.cast(tf.argmax(labels, axis=-1), tf.float64)
        labels = tf.where(tf.shape(labels)[-1] == 1, labels[..., 0], likeliest)
    matches = tf.round(labels)[..., None] == tf.constant(classes, tf.float64)
    weights = tf.constant(values)
    weight = tf.where(tf.reduce_any(matches, -1), tf.reduce_sum(tf.where(matches, weights, 0), -1), 1)
    per_step = isinstance(y, tf.RaggedTensor) and not is_vectors
    weight = y.with_flat_values(weight) if per_step else weight
    return x, y, weight if sample_weight is None else _product(weight, sample_weight)


def _product(by_class: Batch, given: Batch) -> Batch:
    """Either may have a weight for each row or for each step, and be ragged or padded."""
    given = tf.cast(given, by_class.dtype)
    if isinstance(given, tf.RaggedTensor) and not isinstance(by_class, tf.RaggedTensor):
        by_class, given = given, by_class
    if isinstance(by_class, tf.RaggedTensor):
        flat = alignment.flatten(None, by_class, given)
        return by_class.with_flat_values(by_class.flat_values * tf.reshape(flat.weight, [-1]))
    rank = max(by_class.shape.rank, given.shape.rank)
    first, second = (weight[..., *[None] * (rank - weight.shape.rank)] for weight in (by_class, given))
    return first * second


def add_to(model: keras.Model, dataset: tf.data.Dataset, class_weight: dict[int, float]) -> tf.data.Dataset:
    def weigh(*batch: Any) -> Nested:
        return weighed(model, batch, class_weight)

    return dataset.map(tf.autograph.experimental.do_not_convert(weigh))
