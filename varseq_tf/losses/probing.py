"""Tells from a loss's values on a made-up row whether it works along the time axis."""

import warnings

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.ops.aliases import Nested

_STEPS = 7


def reads_across_steps(loss: keras.Loss, y_true: Nested, y_pred: tf.Tensor) -> bool:
    """True if the loss of a row is not the mean loss of its steps. The tensors give only shapes and types."""
    if (
        not tf.is_tensor(y_true)
        or None in [*y_true.shape[1:], *y_pred.shape[1:]]
        or y_true.dtype == tf.string
    ):
        return False
    random = np.random.default_rng(0)
    predicted = random.uniform(0.1, 0.9, (_STEPS, *y_pred.shape[1:]))
    size = (_STEPS, *y_true.shape[1:])
    is_class = y_true.dtype.is_integer or y_true.shape[1:].num_elements() < y_pred.shape[1:].num_elements()
    labels = (
        random.permutation(np.prod(size)).reshape(size) % 2 if is_class else random.uniform(0.1, 0.9, size)
    )

    def mean(index: slice | None) -> float | None:
        try:
            values = loss.call(*(tf.constant(own[index].astype(loss.dtype)) for own in (labels, predicted)))
            return float(np.mean(values)) if np.size(values) else np.nan
        except Exception:  # A loss that cannot take this shape says nothing about it.
            return None

    with tf.init_scope(), warnings.catch_warnings(action="ignore"), keras_names.own_call_context():
        flat, as_row = mean(slice(None)), mean(None)
        singly = [mean(slice(step, step + 1)) for step in range(_STEPS)]
    if flat is None:
        return False
    others = [as_row, None if None in singly else np.mean(np.array(singly))]
    return any(
        other is not None and not np.isclose(other, flat, rtol=1e-2, equal_nan=True) for other in others
    )
