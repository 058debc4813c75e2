"""Metrics for a label at every step."""

import keras
import tensorflow as tf

from varseq_tf.ops import alignment, selection
from varseq_tf.ops.aliases import Config, MetricLike, TensorLike


@keras.saving.register_keras_serializable("varseq_tf.metrics")
class PerStep(keras.metrics.Metric):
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

    def __init__(self, metric: MetricLike, name: str | None = None) -> None:
        is_accuracy = isinstance(metric, str) and metric.lower() in ("accuracy", "acc")
        resolved = _accuracy if is_accuracy else keras.metrics.get(metric)
        if resolved is None:
            raise ValueError("Expected a metric: a name, a function or a keras.metrics.Metric. Got None.")
        own_name = (
            metric
            if isinstance(metric, str)
            else getattr(resolved, "name", getattr(resolved, "__name__", None))
        )
        super().__init__(name=name or own_name)
        # In a closure, so that Keras does not track a metric object twice.
        self._identifier = lambda: metric if isinstance(metric, str) else resolved
        self.metric = (
            resolved if isinstance(resolved, keras.Metric) else keras.metrics.MeanMetricWrapper(resolved)
        )

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> None:
        flat = selection.for_metrics(alignment.flatten(y_true, y_pred, sample_weight), None)
        self.metric.update_state(flat.y_true, flat.y_pred, sample_weight=flat.weight)

    def result(self) -> tf.Tensor | dict[str, tf.Tensor]:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> Config:
        return {"name": self.name, "metric": keras.saving.serialize_keras_object(self._identifier())}

    @classmethod
    def from_config(cls, config: Config) -> "PerStep":
        metric = config["metric"]
        return cls(
            metric if isinstance(metric, str) else keras.saving.deserialize_keras_object(metric),
            config["name"],
        )


def _accuracy(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Binary, sparse or one-hot, by the shapes, as in `compile`."""
    if y_pred.shape[-1] == 1:
        return keras.metrics.binary_accuracy(y_true, y_pred)
    if y_true.shape.rank < y_pred.shape.rank or y_true.shape[-1] == 1:
        return keras.metrics.sparse_categorical_accuracy(y_true, y_pred)
    return keras.metrics.categorical_accuracy(y_true, y_pred)
