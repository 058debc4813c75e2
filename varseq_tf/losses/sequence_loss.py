"""The base of a `vs.Model`'s losses. Each receives whole rows, and returns a value and its count."""

from typing import NamedTuple, Self

import keras
import tensorflow as tf

from varseq_tf.data import alignment, heads
from varseq_tf.flat import replicas
from varseq_tf.flat.aliases import Batch, Config, LossLike, Nested, TensorLike

register = keras.saving.register_keras_serializable("varseq_tf.losses")
_FOR_STEPS = " For a weight at each step, or `class_weight` with a label at each step, use vs.losses.PerStep."


class Part(NamedTuple):
    value: tf.Tensor  # of this replica's rows
    count: tf.Tensor  # what the value is a mean over
    share: tf.Tensor  # this replica's part of the whole batch's loss: the one to differentiate

    @classmethod
    def of(cls, value: tf.Tensor, count: tf.Tensor, reduction: str | None) -> Self:
        """Scaled so that replicas of uneven size add up to the whole batch."""
        is_mean = reduction not in (None, "none", "sum")
        return cls(value, count, value * replicas.fraction(count) if is_mean and replicas.exist() else value)


class SequenceLoss(keras.losses.Loss):
    """Wraps a Keras loss. Subclasses write `_part`."""

    def __init__(self, loss: LossLike, name: str | None = None) -> None:
        by_shape = isinstance(loss, str) and loss.lower() in ("crossentropy", "ce")
        resolved = loss if by_shape else keras.losses.get(loss)
        if resolved is None:
            raise ValueError("Expected a loss: a name, a function or a keras.losses.Loss. Got None.")
        own_name = (
            loss if isinstance(loss, str) else getattr(resolved, "name", getattr(resolved, "__name__", None))
        )
        super().__init__(
            name=name or own_name, reduction=getattr(resolved, "reduction", "sum_over_batch_size")
        )
        self.loss = loss if isinstance(loss, str) else resolved

    # Not `call`: the base class would apply the weights to the ragged rows.
    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Nested, y_pred: Batch, sample_weight: TensorLike | None = None) -> tf.Tensor:
        with tf.name_scope("sequence_loss"):
            return heads.unless_cut_off(self._part(y_true, y_pred, sample_weight).share, y_pred)

    def _part(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Part:
        raise NotImplementedError

    def _for_metrics(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> alignment.Flat:
        """The entries that the metrics of the same output should count."""
        raise NotImplementedError

    def get_config(self) -> Config:
        return {"name": self.name, "loss": keras.saving.serialize_keras_object(self.loss)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["loss"]), config["name"])


class RowLoss(SequenceLoss):
    """A loss that has one value for each row."""

    def _row_weights(self, weight: TensorLike | None, rows: tf.Tensor) -> tf.Tensor | None:
        if weight is None:
            return None
        return tf.cast(alignment.row_weights(weight, rows, type(self).__name__, _FOR_STEPS), self.dtype)

    def _reduced(self, values: tf.Tensor, weight: tf.Tensor | None) -> Part:
        values = values if weight is None else values * weight
        count = tf.cast(tf.size(values), values.dtype)
        if self.reduction in (None, "none"):
            return Part.of(values, count, self.reduction)
        if self.reduction == "mean_with_sample_weight" and weight is not None:
            count = tf.reduce_sum(weight)
        total = tf.reduce_sum(values)
        return Part.of(
            total if self.reduction == "sum" else tf.math.divide_no_nan(total, count), count, self.reduction
        )


def refuse_text(y_true: object) -> None:
    if getattr(y_true, "dtype", None) == tf.string:
        raise ValueError(
            "Expected labels that are numbers, got text. Encode them first, as in "
            "`classes, y = np.unique(labels, return_inverse=True)`, or with keras.layers.StringLookup."
        )
