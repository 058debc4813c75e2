"""The share of labels that a transcription gets wrong."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import alignment, reader
from varseq_tf.engines.ctc import ctc_paths
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Config, TensorLike

_MOST_PAIRS = 10**10  # of a predicted label and a true one, in one row


@keras.saving.register_keras_serializable("varseq_tf.metrics")
class ErrorRate(keras.metrics.Metric):
    """Insertions, deletions and substitutions, over the number of true labels in all the rows so far.

    >>> metric = vs.metrics.ErrorRate(blank=None)
    >>> metric.update_state([[1, 2, 3], [4]], [[1, 3], [4]])
    >>> float(metric.result())
    0.25

    It can exceed 1. With no true labels at all, it is the number of edits. A weight is for a whole row.

    Args:
        blank: The prediction is CTC scores with this blank, and is decoded greedily. With None it is a
            sequence of labels already, or of scores whose best class is the label.
    """

    def __init__(self, blank: int | None = 0, name: str = "error_rate") -> None:
        super().__init__(name=name)
        self.blank = None if blank is None else ctc_paths.checked_blank(blank)
        keras_names.set_direction(self, "down")
        self.edits = self.add_variable((), "zeros", "float64", name="edits")
        self.labels = self.add_variable((), "zeros", "float64", name="labels")

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        y_pred, blank = reader.read(y_pred, "y_pred"), self.blank
        if blank is not None:
            scores, blank = ctc_paths.read_scores(y_pred, blank)
            y_pred = ctc_paths.greedy(scores, blank)
        elif y_pred.shape.rank == 3 and y_pred.shape[2] != 1:
            scores = sequences.to_ragged(y_pred)
            y_pred = scores.with_values(tf.argmax(scores.values, 1))
        found = ctc_paths.read_labels(y_pred, blank)
        truth = ctc_paths.read_labels(reader.read(y_true, "y_true"), blank, found.nrows())
        truth = ctc_paths.within_limit(truth, found.row_lengths(), _MOST_PAIRS, "ErrorRate")
        edits = tf.edit_distance(ctc_paths.as_sparse(found), ctc_paths.as_sparse(truth), normalize=False)[:-1]
        weight = 1 if sample_weight is None else sample_weight
        weight = tf.cast(alignment.row_weights(weight, tf.size(edits), "ErrorRate"), tf.float64)
        for total, counts in ((self.edits, edits), (self.labels, truth.row_lengths())):
            total.assign_add(tf.reduce_sum(tf.cast(counts, tf.float64) * weight))

    def result(self) -> tf.Tensor:
        edits, labels = tf.convert_to_tensor(self.edits), tf.convert_to_tensor(self.labels)
        return tf.cast(edits / tf.where(labels > 0, labels, 1), self.dtype)

    def get_config(self) -> Config:
        return {"blank": self.blank, "name": self.name}
