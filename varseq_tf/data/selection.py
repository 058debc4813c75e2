"""Leaves out the labels that must never be read: missing ones, those of weight 0, and ignored classes."""

from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.data import alignment
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import host, segments
from varseq_tf.flat.aliases import TensorLike


class Flags(NamedTuple):
    """One for each entry of the first axis. None stands for all true."""

    read: tf.Tensor | None
    counted: tf.Tensor | None  # A label of weight 0 still counts in the number that a loss is divided by.


def one_label_each(flat: Flat) -> Flat:
    """Merges the leading axes of an output of class scores, so that any one label can be left out."""
    y_true, y_pred, weight = flat.y_true, flat.y_pred, flat.weight
    if y_pred.shape.rank <= 2:
        return flat
    shape, leading = tf.shape(y_pred)[:-1], y_pred.shape.rank - 1
    if weight is not None:
        weight = tf.convert_to_tensor(weight)
        weight = weight[..., 0] if weight.shape.rank > leading else weight
        weight = tf.reshape(
            tf.broadcast_to(weight[..., *[None] * (leading - weight.shape.rank)], shape), [-1]
        )
    y_true = tf.convert_to_tensor(y_true)

    def merged(tensor: tf.Tensor) -> tf.Tensor:
        result = tf.reshape(tensor, tf.concat([[tf.reduce_prod(shape)], tf.shape(tensor)[leading:]], 0))
        return segments.with_shape(result, [None, *tensor.shape[leading:]])

    return Flat(merged(y_true), keras_names.rearranged(merged, y_pred, mask=False), weight, has_steps=True)


@host.pinned
def flags(flat: Flat, ignored_class: int | None) -> Flags:
    counted = read = None
    if ignored_class is not None:
        counted = read = tf.cast(tf.reshape(flat.y_true, [-1]), tf.float64) != ignored_class
    if flat.has_steps and may_be_missing(flat.y_true):
        known = _any_in_entry(~tf.math.is_nan(flat.y_true))
        counted = read = known if read is None else read & known
    if flat.weight is not None and (weight := tf.convert_to_tensor(flat.weight)).shape.rank:
        weighs = _any_in_entry(tf.cast(weight, tf.bool))
        read = weighs if read is None else read & weighs
    return Flags(read, counted)


def may_be_missing(labels: object) -> bool:
    """A step's label is missing if all of it is NaN."""
    return isinstance(labels, tf.Tensor) and labels.dtype.is_floating


def has_dense_steps(flat: Flat) -> bool:
    """Whether an output with no lengths has a label at each step, of which some may be missing."""
    if flat.has_steps or flat.y_pred.shape.rank != 3 or not may_be_missing(flat.y_true):
        return False
    outer = flat.y_true.shape[:2]
    # XLA cannot leave steps out.
    return (
        outer.rank == 2
        and outer.is_compatible_with(flat.y_pred.shape[:2])
        and (outer[1] != 1 or flat.y_pred.shape[1] == 1)
        and not tensorflow_names.is_compiling()
    )


def has_horizon_of_one(flat: Flat) -> bool:
    """Labels `[rows, 1, F]`, as `vs.data.windows` gives, broadcast with `[rows, F]` to `[rows, rows, F]`."""
    if flat.has_steps or not isinstance(flat.y_true, tf.Tensor) or (flat.y_pred.shape.rank or 0) < 2:
        return False
    shape = flat.y_true.shape
    return bool(shape.rank == flat.y_pred.shape.rank + 1 and shape[1] == 1)


def without_horizon(flat: Flat) -> Flat:
    """The one step of each row's labels. A row goes if that is missing."""
    if not has_horizon_of_one(flat):
        return flat
    flat = flat._replace(y_true=flat.y_true[:, 0])
    if not may_be_missing(flat.y_true) or tensorflow_names.is_compiling():
        return flat
    return keep(flat, _any_in_entry(~tf.math.is_nan(flat.y_true)))


def keep(flat: Flat, chosen: tf.Tensor | None) -> Flat:
    if chosen is None:
        return flat
    indices = segments.true_positions(chosen)

    def take(tensor: TensorLike | None) -> tf.Tensor | None:
        if tensor is None or not (tensor := tf.convert_to_tensor(tensor)).shape.rank:
            return tensor
        return keras_names.rearranged(lambda own: segments.take(own, indices), tensor)

    y_true, y_pred, weight = keras.tree.map_structure(take, (flat.y_true, flat.y_pred, flat.weight))
    return Flat(y_true, y_pred, weight, flat.has_steps)


def without_weightless_labels(flat: Flat) -> Flat:
    """Where weights vary inside an entry, which cannot be cut up, labels of weight 0 become 0."""
    if not alignment.is_per_step(flat.weight) or not tf.is_tensor(flat.y_true):
        return flat
    weight, y_true = tf.convert_to_tensor(flat.weight), flat.y_true
    if not weight.shape.is_compatible_with(y_true.shape[: weight.shape.rank]):
        return flat
    weighs = tf.cast(weight, tf.bool)[..., *[None] * (y_true.shape.rank - weight.shape.rank)]
    return flat._replace(y_true=tf.where(weighs, y_true, tf.zeros_like(y_true)))


def for_metrics(flat: Flat, ignored_class: int | None) -> Flat:
    """A row of weight 0 counts in a metric that takes no weights, as in Keras, unless its label is NaN."""
    if not tf.is_tensor(flat.y_true):
        return flat
    if ignored_class is not None or (flat.y_pred.shape.rank == 3 and alignment.is_per_step(flat.weight)):
        flat = one_label_each(flat)
    read, counted = flags(flat, ignored_class)
    if not flat.has_steps and read is not counted:
        if not flat.y_true.dtype.is_floating:
            return keep(flat, counted)
        with host.scope():
            read |= ~_any_in_entry(tf.math.is_nan(flat.y_true))
            read = read if counted is None else read & counted
    return keep(flat, read)


def _any_in_entry(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(flags, list(range(1, flags.shape.rank))) if flags.shape.rank > 1 else flags
