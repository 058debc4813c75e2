"""Tells from its values on a made-up row whether a loss or metric works along the time axis."""

import warnings

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import hard_rows, tracing
from varseq_tf.data.alignment import Flat

_STEPS = 7


def warn_if_along_steps(measure: keras.Loss | keras.Metric, flat: Flat) -> None:
    """`flat` gives only shapes and types. A metric must not have counted anything yet: it is reset."""
    y_true, y_pred = flat.y_true, flat.y_pred
    if (
        not tf.is_tensor(y_true)
        or None in [*y_true.shape[1:], *y_pred.shape[1:]]
        or y_true.dtype == tf.string
    ):
        return
    with tf.init_scope(), warnings.catch_warnings(action="ignore"), keras_names.own_call_context():
        is_along_steps = any(_depends_on_grouping(measure, *own) for own in _rows(y_true, y_pred))
    if is_along_steps:
        kind, module = ("loss", "losses") if isinstance(measure, keras.Loss) else ("metric", "metrics")
        warnings.warn(
            f"The {kind} '{measure.name}' seems to work along the time axis, but is given the steps of all "
            f"the rows together, as [steps, ...]. Wrap it in vs.{module}.PerSequence to give it whole rows, "
            f"or in vs.{module}.PerStep if it is meant for single steps.",
            stacklevel=2,
        )


def _rows(y_true: tf.Tensor, y_pred: tf.Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
    """Labels and predictions, for classes and for real numbers. All but the last two steps are right."""
    shape = (_STEPS, *y_true.shape[1:])
    noise = hard_rows.draw(tf.TensorSpec(y_pred.shape), [1] * _STEPS).numpy()
    classes, is_wrong = np.arange(_STEPS) % 2, np.arange(_STEPS) >= _STEPS - 2

    def spread(classes: np.ndarray, shape: tuple[int, ...], one_hot: bool) -> np.ndarray:
        column = classes.reshape(-1, *[1] * (len(shape) - 1))
        return np.broadcast_to(np.arange(shape[-1]) == column if one_hot else column, shape)

    has_classes = noise.shape[-1] > 1
    labels = spread(classes, shape, has_classes and shape == noise.shape)
    rows = [(labels, 0.05 + 0.8 * spread(classes ^ is_wrong, noise.shape, has_classes) + noise / 10)]
    if y_true.dtype.is_floating and np.prod(shape) == noise.size:
        rows.append(
            (noise.reshape(shape), np.where(spread(is_wrong, noise.shape, False), noise[::-1], noise))
        )
    return rows


def _depends_on_grouping(
    measure: keras.Loss | keras.Metric, labels: np.ndarray, predicted: np.ndarray
) -> bool:
    def value(*parts: slice | None) -> float:
        pairs = [
            [tf.constant(own[part].astype(measure.dtype)) for own in (labels, predicted)] for part in parts
        ]
        if isinstance(measure, keras.Loss):
            return float(np.mean([np.mean(measure.call(*pair)) for pair in pairs]))
        with keras.StatelessScope():  # Variables that were made in a trace have no values yet.
            try:
                measure.reset_state()
                for pair in pairs:
                    measure.update_state(*pair)
                return sum(float(np.mean(own)) for own in keras.tree.flatten(measure.result()))
            finally:
                measure.reset_state()  # It may keep state outside Keras's variables.

    # One that works only on a whole row needs it. A random one says nothing at all.
    flat, *again = (tracing.attempt(value, slice(None)) for _ in range(3))
    if isinstance(flat, Exception):
        return isinstance(tracing.attempt(value, None), float)
    if any(hard_rows.difference(own, flat, 0) for own in again):
        return False
    others = tracing.attempt(value, None), tracing.attempt(value, *(slice(i, i + 1) for i in range(_STEPS)))
    return any(isinstance(own, float) and hard_rows.difference(own, flat, 1e-2, 1e-8) for own in others)
