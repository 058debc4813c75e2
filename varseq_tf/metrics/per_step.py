"""Metrics for a label at every step."""

import keras
import tensorflow as tf

from varseq_tf.data import alignment, selection
from varseq_tf.flat.aliases import TensorLike
from varseq_tf.metrics import bare
from varseq_tf.metrics.wrapping import MetricWrapper


@keras.saving.register_keras_serializable("varseq_tf.metrics")
class PerStep(MetricWrapper):
    """Any Keras metric on the real steps, each counting once whatever its row.

    >>> metric = vs.metrics.PerStep("accuracy")
    >>> metric.update_state(vs.ragged([[1, 1, 1], [1]]), vs.ragged([[0.9, 0.8, 0.7], [0.1]]))
    >>> float(metric.result())
    0.75

    For a plain `keras.Model` or a GradientTape loop; `vs.Model` does this by itself. The arguments of
    `update_state` are those of a call to `vs.losses.PerStep`.

    Args:
        metric: A name, function or object, as `compile` takes them.
    """

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        if self._reads_classes(y_pred):
            y_pred = alignment.with_dense_classes(y_pred)
        flat = selection.without_horizon(alignment.flatten(y_true, y_pred, sample_weight))
        flat = selection.for_metrics(flat, None)
        self.metric.update_state(flat.y_true, flat.y_pred, sample_weight=flat.weight)

    def _reads_classes(self, y_pred: TensorLike) -> bool:
        """Whether the last axis holds classes, and not steps."""
        metric = self._resolved()
        return (
            bare.reads_classes(metric) if bare.keras_name(metric) else len(getattr(y_pred, "shape", ())) > 2
        )

    def result(self) -> tf.Tensor | dict[str, tf.Tensor]:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()
