"""One step of training or testing."""

import warnings
from collections.abc import Callable

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.engines import adam
from varseq_tf.graph import plans
from varseq_tf.layers import statistics
from varseq_tf.models import metric_updates, objective, truncation
from varseq_tf.models.tracker import Extra
from varseq_tf.models.truncation import Predicted
from varseq_tf.ops import replicas
from varseq_tf.ops.aliases import Nested


def step(model: keras.Model, data: Nested, *, training: bool) -> dict[str, tf.Tensor]:
    logs: list[dict[str, tf.Tensor]] = []

    def use(predict: Callable[[], Predicted]) -> None:
        # Someone may compile this step with XLA or save it, so it keeps to TensorFlow's own operations.
        x, y, y_pred, sample_weight = _run(model, data, predict, training, fused=False)
        logs.append(model.compute_metrics(x, y, y_pred, sample_weight=sample_weight))

    _on_each_chunk(model, data, training, use)
    return dict(model.get_metrics_result()) if truncation.steps_of(model) else logs[0]


def step_without_logs(model: keras.Model, data: Nested, *, training: bool) -> None:
    """Among many steps in one call, only the last one's running means are ever read."""

    def use(predict: Callable[[], Predicted]) -> None:
        metric_updates.update(model, *_run(model, data, predict, training, fused=True)[1:])

    _on_each_chunk(model, data, training, use)


def _on_each_chunk(model: keras.Model, data: Nested, training: bool, use: truncation.Use) -> None:
    """Unless `fit` was given `chunk_steps`, the batch is one chunk."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if truncation.steps_of(model):
        truncation.run(model, x, y, sample_weight, training, use)
    else:
        mode = {"training": training} if keras_names.takes(model, "training") else {}
        use(lambda: Predicted(x, y, model(x, **mode), sample_weight))


def _run(
    model: keras.Model, data: Nested, predict: Callable[[], Predicted], training: bool, *, fused: bool
) -> Predicted:
    def forward() -> tuple[Predicted, tf.Tensor]:
        predicted = predict()
        keras_names.refuse_dropped_steps(model)
        loss = keras_training.call_compute_loss(model, *predicted, training=training)
        if model._overrides("compute_loss"):
            total = tf.reduce_mean(loss) * tf.distribute.get_strategy().num_replicas_in_sync
            model._objective.tracker.add(
                Extra.RETURNED, total, objective.row_count(predicted.x, predicted.y_pred)
            )
        if training:
            model._objective.warn_of_accumulation(model.optimizer)
        return predicted, loss

    x = keras.utils.unpack_x_y_sample_weight(data)[0]
    return _train(model, forward, x, fused) if training else forward()[0]


def _train(
    model: keras.Model, forward: Callable[[], tuple[Predicted, tf.Tensor]], x: Nested, fused: bool
) -> Predicted:
    # A model with no graph has no routes to keep BatchNormalization finite on a replica with no rows.
    exposed = (
        statistics.normalizers(model) if replicas.are_several() and plans.graph_of(model) is None else []
    )
    idle = objective.row_count(x) == 0 if exposed else None
    any_idle = replicas.total(tf.cast(idle, tf.int32)) > 0 if exposed else False
    with statistics.unchanged_if(any_idle, exposed), tf.GradientTape() as tape:
        predicted, loss = forward()
        loss = loss if model.optimizer is None else model.optimizer.scale_loss(loss)
    if not (weights := model.trainable_weights):
        warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return predicted
    gradients = tape.gradient(loss, weights)
    if exposed:
        gradients = [
            tf.where(idle, tf.zeros_like(g), g) if isinstance(g, tf.Tensor) else g for g in gradients
        ]
    optimizer = model.optimizer
    if fused:
        optimizer = keras_training.with_fused_update(optimizer, weights, adam.update)
    optimizer.apply_gradients(zip(gradients, weights, strict=True))
    return predicted
