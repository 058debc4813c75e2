"""What the metrics that hold another metric share."""

from typing import Self

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat.aliases import Config, MetricLike


class MetricWrapper(keras.metrics.Metric):
    def __init__(self, metric: MetricLike, name: str | None = None) -> None:
        is_accuracy = isinstance(metric, str) and metric.lower() in ("accuracy", "acc")
        resolved = _accuracy if is_accuracy else keras.metrics.get(metric)
        if resolved is None:
            raise ValueError("Expected a metric: a name, a function or a keras.metrics.Metric. Got None.")
        own_name = getattr(resolved, "name", getattr(resolved, "__name__", None))
        super().__init__(name=name or (metric if isinstance(metric, str) else own_name))
        # In closures, so that Keras does not track a metric object twice.
        self._identifier = lambda: metric if isinstance(metric, str) else resolved
        self._resolved = lambda: resolved
        self.metric = (
            resolved if isinstance(resolved, keras.Metric) else keras.metrics.MeanMetricWrapper(resolved)
        )
        keras_names.set_direction(self, "up" if is_accuracy else self.metric)

    def get_config(self) -> Config:
        return {"name": self.name, "metric": keras.saving.serialize_keras_object(self._identifier())}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["metric"]), config["name"])


def _accuracy(y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Binary, sparse or one-hot, by the shapes, as in `compile`."""
    if y_pred.shape[-1] == 1:
        return keras.metrics.binary_accuracy(y_true, y_pred)
    if y_true.shape.rank < y_pred.shape.rank or y_true.shape[-1] == 1:
        return keras.metrics.sparse_categorical_accuracy(y_true, y_pred)
    return keras.metrics.categorical_accuracy(y_true, y_pred)
