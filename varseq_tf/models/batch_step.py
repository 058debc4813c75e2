"""One step of training or testing."""

from collections.abc import Callable

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.engines import adam
from varseq_tf.flat import replicas, sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import plans
from varseq_tf.layers import statistics
from varseq_tf.models import accumulation, metric_updates, nan_guard, objective, truncation
from varseq_tf.models.tracker import Extra
from varseq_tf.models.truncation import Predicted


def step(model: keras.Model, data: Nested, *, training: bool) -> dict[str, tf.Tensor]:
    logs: list[dict[str, tf.Tensor]] = []
    guard = _guard(model, data, training)

    def use(predict: Callable[[], Predicted]) -> None:
        # Someone may compile this step with XLA or save it, so it keeps to TensorFlow's own operations.
        x, y, y_pred, sample_weight = _run(model, data, predict, guard, fused=False)
        logs.append(model.compute_metrics(x, y, y_pred, sample_weight=sample_weight))

    _on_each_chunk(model, data, training, use)
    return dict(model.get_metrics_result()) if truncation.steps_of(model) else logs[0]


def step_without_logs(model: keras.Model, data: Nested, *, training: bool) -> None:
    """Among many steps in one call, only the last one's running means are ever read."""
    guard = _guard(model, data, training)

    def use(predict: Callable[[], Predicted]) -> None:
        metric_updates.update(model, *_run(model, data, predict, guard, fused=True)[1:])

    _on_each_chunk(model, data, training, use)


def _on_each_chunk(model: keras.Model, data: Nested, training: bool, use: truncation.Use) -> None:
    """Unless `fit` was given `chunk_steps`, the batch is one chunk."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if truncation.steps_of(model):
        truncation.run(model, x, y, sample_weight, training, use)
    else:
        mode = {"training": training} if keras_names.takes(model, "training") else {}
        use(lambda: Predicted(x, y, model(x, **mode), sample_weight))


def _guard(model: keras.Model, data: Nested, training: bool) -> nan_guard.Guard | None:
    """None for testing. A user's own `train_step` is guarded from outside."""
    return nan_guard.Guard(model, None if model._overrides("train_step") else data) if training else None


def _run(
    model: keras.Model,
    data: Nested,
    predict: Callable[[], Predicted],
    guard: nan_guard.Guard | None,
    *,
    fused: bool,
) -> Predicted:
    def forward() -> tuple[Predicted, tf.Tensor]:
        predicted = predict()
        keras_names.refuse_dropped_steps(model)
        loss = keras_training.call_compute_loss(model, *predicted, training=guard is not None)
        if model._overrides("compute_loss"):
            total = tf.reduce_mean(loss) * tf.distribute.get_strategy().num_replicas_in_sync
            model._objective.tracker.add(
                Extra.RETURNED, total, objective.row_count(predicted.x, predicted.y_pred)
            )
        return predicted, loss

    x = keras.utils.unpack_x_y_sample_weight(data)[0]
    return forward()[0] if guard is None else _train(model, forward, x, guard, fused)


def _train(
    model: keras.Model,
    forward: Callable[[], tuple[Predicted, tf.Tensor]],
    x: Nested,
    guard: nan_guard.Guard,
    fused: bool,
) -> Predicted:
    # Nothing keeps BatchNormalization finite in a model that is not batched, on a replica with no rows.
    exposed = (
        statistics.normalizers(model) if replicas.are_several() and plans.graph_of(model) is None else []
    )
    idle = objective.row_count(x) == 0 if exposed else None
    any_idle = replicas.total(tf.cast(idle, tf.int32)) > 0 if exposed else False
    if_harmless, accumulates = (
        guard.watch(nan_guard.statistics(model)),
        accumulation.is_wanted(model.optimizer),
    )
    with (
        statistics.unchanged_if(any_idle, exposed),
        accumulation.collecting() as shares,
        tf.GradientTape(persistent=accumulates) as tape,
    ):
        predicted, loss = forward()
        scaled = loss if model.optimizer is None else model.optimizer.scale_loss(loss)
    if not (weights := model.trainable_weights):
        raise ValueError(
            "Expected a model with trainable weights, but it has none. Set `trainable = True` on a layer and "
            "compile again, or use `evaluate`."
        )
    # Dense data is accumulated as in Keras.
    is_exact = accumulates and any(map(sequences.has_lengths, keras.tree.flatten([x, predicted.y_pred])))
    if is_exact:
        found = accumulation.gradients(
            model.optimizer, tape, loss, shares, _rest(model, predicted, shares), weights
        )
    else:
        found = [accumulation.Gradients(tape.gradient(scaled, weights), None)]
    if exposed:
        found = [part._replace(values=[_unless(idle, value) for value in part.values]) for part in found]

    def update() -> None:
        optimizer = model.optimizer
        gradients = (
            model._objective.accumulator.add(optimizer, found, weights) if is_exact else found[0].values
        )
        if fused:
            optimizer = keras_training.with_fused_update(optimizer, weights, adam.update)
        optimizer.apply_gradients(zip(gradients, weights, strict=True))

    # A LossScaleOptimizer expects gradients to overflow now and then, and skips those.
    is_scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    with if_harmless(loss if is_scaled else [part.values for part in found]):
        truncation.update_if_labelled(model, predicted, update)
    return predicted


def _unless(idle: tf.Tensor, gradient: Nested) -> Nested:
    return tf.where(idle, tf.zeros_like(gradient), gradient) if isinstance(gradient, tf.Tensor) else gradient


def _rest(model: keras.Model, predicted: Predicted, shares: list[accumulation.Share]) -> tf.Tensor | None:
    """What a user's `compute_loss` adds is taken as a mean over rows, as it is in the logs."""
    if not model._overrides("compute_loss"):
        return None
    if not shares and any(map(sequences.has_lengths, keras.tree.flatten(predicted.y_pred))):
        raise ValueError(
            "`gradient_accumulation_steps` must know what the loss is a mean over, which a `compute_loss` of "
            "your own does not say. Give the loss to `compile`, or use a larger batch."
        )
    return objective.row_count(predicted.x, predicted.y_pred)
