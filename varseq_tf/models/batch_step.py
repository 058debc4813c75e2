"""One step of training or testing."""

import warnings
from collections.abc import Callable

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.engines import adam
from varseq_tf.graph import sites
from varseq_tf.layers import statistics
from varseq_tf.ops import replicas, sequences
from varseq_tf.ops.aliases import Nested


def row_count(*structures: Nested) -> tf.Tensor:
    return sequences.row_count(next(t for t in keras.tree.flatten(structures) if t is not None), tf.int32)


def step(model: keras.Model, data: Nested, *, training: bool) -> dict[str, tf.Tensor]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    # Someone may compile this step with XLA or save it, so it keeps to TensorFlow's own operations.
    y_pred = _run(model, x, y, sample_weight, training, fused=False)
    logs: dict[str, tf.Tensor] = model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)
    return logs


def step_without_logs(model: keras.Model, data: Nested, *, training: bool) -> None:
    """Among many steps in one call, only the last one's running means are ever read."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    update_metrics(model, y, _run(model, x, y, sample_weight, training, fused=True), sample_weight)


def is_standard(model: keras.Model, mode: str) -> bool:
    """Whether the user overrides no part of a step, so that `step_without_logs` may replace it."""
    methods = (getattr(model, f"{mode}_step"), model.compute_metrics)
    return all(
        getattr(getattr(own, "__func__", None), "__module__", "") == "varseq_tf.models.model"
        for own in methods
    )


def update_metrics(model: keras.Model, y: Nested, y_pred: Nested, sample_weight: Nested) -> None:
    if (metrics := keras_training.compiled_metrics(model)) is None:
        return
    flat = model._objective.for_metrics(model._objective.outputs(model, y, y_pred, sample_weight))
    y, y_pred, weights = (keras.tree.pack_sequence_as(y_pred, [own[i] for own in flat]) for i in range(3))
    metrics.update_state(y, y_pred, None if sample_weight is None else weights)


def _run(
    model: keras.Model, x: Nested, y: Nested, sample_weight: Nested, training: bool, *, fused: bool
) -> Nested:
    def forward() -> tuple[Nested, tf.Tensor]:
        y_pred = model(x, training=training) if keras_names.takes(model, "training") else model(x)
        return y_pred, model._tracked_loss(x, y, y_pred, sample_weight, training)

    return _train(model, forward, x, fused) if training else forward()[0]


def _train(
    model: keras.Model, forward: Callable[[], tuple[Nested, tf.Tensor]], x: Nested, fused: bool
) -> Nested:
    # A model with no graph has no routes to keep BatchNormalization finite on a replica with no rows.
    exposed = (
        statistics.normalizers(model) if replicas.are_several() and sites.graph_of(model) is None else []
    )
    idle = row_count(x) == 0 if exposed else None
    any_idle = replicas.total(tf.cast(idle, tf.int32)) > 0 if exposed else False
    with statistics.unchanged_if(any_idle, exposed), tf.GradientTape() as tape:
        y_pred, loss = forward()
        loss = loss if model.optimizer is None else model.optimizer.scale_loss(loss)
    if not (weights := model.trainable_weights):
        warnings.warn("The model does not have any trainable weights.", stacklevel=2)
        return y_pred
    gradients = tape.gradient(loss, weights)
    if exposed:
        gradients = [
            tf.where(idle, tf.zeros_like(g), g) if isinstance(g, tf.Tensor) else g for g in gradients
        ]
    optimizer = model.optimizer
    if fused:
        optimizer = keras_training.with_fused_update(optimizer, weights, adam.update)
    optimizer.apply_gradients(zip(gradients, weights, strict=True))
    return y_pred
