"""The usual measure of a language model."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import alignment, reader, selection
from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Config, TensorLike


@keras.saving.register_keras_serializable("varseq_tf.metrics")
class Perplexity(keras.metrics.Metric):
    """exp of the mean cross-entropy over all real steps, whatever their rows and batches.

    >>> metric = vs.metrics.Perplexity()
    >>> metric.update_state([[0, 3, 1], [2]], [np.full((3, 4), 0.25), np.full((1, 4), 0.25)])
    >>> round(float(metric.result()), 3)
    4.0

    Labels are the numbers of classes, or one-hot. With sample weights the mean is weighted.

    Args:
        from_logits: Whether the outputs are logits, and not probabilities.
    """

    def __init__(self, from_logits: bool = False, name: str = "perplexity", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.from_logits = bool(from_logits)
        self._sums = self.add_variable(shape=(2,), initializer="zeros", dtype="float64", name="sums")
        keras_names.set_direction(self, "down")

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        given = map(reader.read, (y_true, y_pred, sample_weight), ("y_true", "y_pred", "sample_weight"))
        flat = selection.for_metrics(selection.one_label_each(alignment.flatten(*given, sparse=True)), None)
        labels, scores, classes = flat.y_true, flat.y_pred, flat.y_pred.shape[-1]
        if scores.shape.rank != 2 or (classes or 0) < 2:
            raise ValueError(
                f"Perplexity expected a score for each of two or more classes, got {scores.shape}."
            )
        scores = tf.cast(scores, tf.float64 if scores.dtype == tf.float64 else tf.float32)
        if self.from_logits:
            logarithms = tf.nn.log_softmax(scores)
        else:
            message = "Perplexity expected probabilities, got a negative number. Pass from_logits=True."
            logarithms = tf.math.log(checks.require(scores, ~tf.reduce_any(scores < 0), message))
        if labels.shape[1:] == [classes]:
            chances = tf.reduce_sum(tf.math.multiply_no_nan(logarithms, tf.cast(labels, scores.dtype)), 1)
        else:
            labels = tf.cast(tf.reshape(labels, [-1]), tf.int32)
            message = f"Perplexity expected labels from 0 to {classes - 1}, but step {{}} has {{}}."
            labels = checks.require_rows(labels, (labels >= 0) & (labels < classes), message, labels)
            chances = tf.gather(logarithms, labels, batch_dims=1)
        chances = tf.cast(chances, tf.float64)
        weights = tf.ones_like(chances) * (
            1 if flat.weight is None else tf.cast(tf.reshape(flat.weight, [-1]), tf.float64)
        )
        self._sums.assign_add(tf.reduce_sum(tf.stack([-chances * weights, weights]), 1))

    def result(self) -> tf.Tensor:
        return tf.cast(tf.exp(tf.math.divide_no_nan(*tf.unstack(self._sums.value, 2))), self.dtype)

    def get_config(self) -> Config:
        return {**super().get_config(), "from_logits": self.from_logits}
