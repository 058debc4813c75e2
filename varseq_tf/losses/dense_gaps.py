"""Missing labels of an output `[rows, steps, F]` that has no lengths, such as a forecast.

The loss gets that shape, as it does in Keras. So a missing step stays in place, and gets the weight 0.
"""

import keras
import tensorflow as tf

from varseq_tf.data import selection
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import checks
from varseq_tf.losses import single_steps
from varseq_tf.losses.single_steps import ROWS, STEPS


def may_have(flat: Flat) -> bool:
    return selection.has_dense_steps(flat) and not (tf.executing_eagerly() and count(flat, tf.int32) == 0)


def count(flat: Flat, dtype: tf.DType) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(_is_missing(flat.y_true), dtype))


def rank_of_steps(loss: keras.Loss, flat: Flat) -> int | None:
    """The rank of what the loss returns, if that has a value for each step."""
    sizes = {*flat.y_true.shape[2:], *flat.y_pred.shape[2:]}
    like = [tf.TensorSpec(tensor.shape, loss.dtype) for tensor in flat[:2]]
    for steps in (STEPS, *({flat.y_pred.shape[1]} - {None} - sizes)):
        trial = single_steps.trial(
            lambda pair: tf.convert_to_tensor(loss.call(*pair)), like, (ROWS, steps), loss
        )
        if not isinstance(trial, Exception):
            shape = trial.outputs.shape
            return int(shape.rank) if shape.rank and shape[:2] == [ROWS, steps] else None
    return None


def weighed_out(flat: Flat, rank: int) -> Flat:
    """A known label stands in for each missing one, since the loss of a made-up one might not be finite."""
    missing = _is_missing(flat.y_true)
    first = tf.gather_nd(flat.y_true, tf.where(~missing)[:1])
    y_true = tf.where(_with_rank(missing, flat.y_true.shape.rank), tf.reduce_sum(first, 0), flat.y_true)
    given = tf.convert_to_tensor(1.0 if flat.weight is None else flat.weight)
    given = given[..., 0] if given.shape.rank > rank else _with_rank(given, rank)
    return flat._replace(y_true=y_true, weight=given * _with_rank(tf.cast(~missing, given.dtype), rank))


def unless_spoilt(value: tf.Tensor, loss: keras.Loss, flat: Flat) -> tf.Tensor:
    """For a loss on all of a row's steps together, which must deal with the gaps itself."""
    message = (
        f"The loss '{loss.name}' is NaN, as some steps have no label. Expected it to give a value for each "
        "step, [rows, steps], so that those can be left out. Do not reduce that axis, or fill the labels."
    )
    return checks.require(
        value, (count(flat, tf.int32) == 0) | ~tf.reduce_any(tf.math.is_nan(value)), message
    )


def _is_missing(labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_nan(labels), list(range(2, labels.shape.rank)))


def _with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor[..., *[None] * (rank - tensor.shape.rank)]
