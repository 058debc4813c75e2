"""A loss for a label at every step."""

import warnings

import keras
import tensorflow as tf

from varseq_tf._compat import keras_training
from varseq_tf.losses import probing
from varseq_tf.losses.sequence_loss import Part, SequenceLoss, refuse_text, register
from varseq_tf.ops import alignment, heads, replicas, segments, selection, sequences
from varseq_tf.ops.aliases import Batch, Nested, TensorLike
from varseq_tf.ops.alignment import Flat


@register
class PerStep(SequenceLoss):
    """Any Keras loss on the real steps: the sum of weight x loss over their number, and 0 with none.

    >>> y_true, y_pred = vs.ragged([[1.0, 1.0, 1.0], [0.0]]), vs.ragged([[1.0, 1.0, 1.0], [2.0]])
    >>> float(vs.losses.PerStep("mse")(y_true, y_pred))
    1.0

    For a plain `keras.Model` or a GradientTape loop; `vs.Model` does this by itself. Under
    tf.distribute the replicas' values add up to the loss of the whole batch.

    A step of weight 0, or of the loss's `ignore_class`, is never read. An ignored step is not counted either.

    Args:
        loss: A name, function or object, as `compile` takes them. An object keeps its `reduction`.

    Call arguments:
        y_true: Ragged or padded, `[rows, steps, ...]`.
        y_pred: Ragged, or padded with a mask.
        sample_weight: `[rows]`, or ragged or padded `[rows, steps]`.
    """

    def _part(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Part:
        flat = self._flatten(y_true, y_pred, weight)
        loss = keras_training.resolve_loss(self.loss, flat.y_true, flat.y_pred)
        if not keras_training.converts_its_own_labels(loss):
            refuse_text(flat.y_true)
        self._inspect(loss, flat)
        ignored_class = keras_training.ignored_class(self.loss)
        flat = flat if ignored_class is None else selection.one_label_each(flat)
        read, counted = selection.flags(flat, ignored_class)
        if source := heads.source_of(y_pred):
            flat = flat._replace(y_pred=_conditionals(source, flat, read, loss))
        kept = selection.without_weightless_labels(selection.keep(flat, read))
        try:
            value = loss(kept.y_true, kept.y_pred, kept.weight)
        except ValueError as error:
            if isinstance(y_true, tf.RaggedTensor) and not sequences.has_lengths(y_pred):
                raise ValueError(
                    f"The labels are ragged, but the output has no steps. {alignment.STEPS_HINT}"
                ) from error
            raise
        count = _count(selection.keep(flat, counted).y_pred, value.dtype)
        if loss.reduction in (None, "none"):
            if read is not None:
                value = segments.put(value, segments.true_positions(read), tf.size(read))
            return Part.of(value, count, loss.reduction)
        value = tf.reduce_sum(value) if value.shape.rank else value  # Keras leaves an empty batch unreduced.
        used = count if read is None else _count(kept.y_pred, value.dtype)
        if not keras_training.is_builtin_loss(loss):
            value = tf.where(used > 0, value, 0)  # A mean over no steps would be NaN.
        if loss.reduction == "sum":
            return Part.of(value, count, loss.reduction)
        if loss.reduction == "mean_with_sample_weight" and kept.weight is not None:
            count = tf.cast(tf.reduce_sum(kept.weight), value.dtype)
        elif read is not None:
            value *= tf.math.divide_no_nan(used, count)
        if replicas.exist() and keras_training.is_divided_by_replicas(loss, *kept[:3]):
            value *= tf.distribute.get_strategy().num_replicas_in_sync
        return Part.of(value, count, loss.reduction)

    def _for_metrics(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Flat:
        flat = self._flatten(y_true, y_pred, weight)
        return selection.for_metrics(flat, keras_training.ignored_class(self.loss))

    def _flatten(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Flat:
        flat = alignment.flatten(y_true, y_pred, weight, sparse=keras_training.is_sparse(self.loss))
        # A user's own loss may count on the shape that its labels were given in.
        if _has_horizon_of_one(flat) and keras_training.is_keras_loss(self.loss):
            return flat._replace(y_true=flat.y_true[:, 0])
        return flat

    def _inspect(self, loss: keras.Loss, flat: Flat) -> None:
        """Warns if the loss seems misapplied. An explicit `PerStep` states the intent, so it never warns."""


class Bare(PerStep):
    """What a `vs.Model` makes of a loss that does not say whether it is for steps or for whole rows."""

    _inspected = False

    def _inspect(self, loss: keras.Loss, flat: Flat) -> None:
        if self._inspected:
            return
        self._inspected = True
        if _has_horizon_of_one(flat):
            warnings.warn(
                f"The loss '{loss.name}' gets labels of shape {flat.y_true.shape} and outputs of shape "
                f"{flat.y_pred.shape}, so subtracting them would compare each row with every other. Give the "
                "output the labels' shape with keras.layers.Reshape. If the loss expects this, wrap it in "
                "vs.losses.PerStep.",
                stacklevel=2,
            )
        if flat.has_steps:
            probing.warn_if_along_steps(loss, flat)


def _has_horizon_of_one(flat: Flat) -> bool:
    """Labels `[rows, 1, F]`, as `vs.data.windows` gives, broadcast with `[rows, F]` to `[rows, rows, F]`."""
    if flat.has_steps or not isinstance(flat.y_true, tf.Tensor) or (flat.y_pred.shape.rank or 0) < 2:
        return False
    shape = flat.y_true.shape
    return bool(shape.rank == flat.y_pred.shape.rank + 1 and shape[1] == 1 and shape[-1] != 1)


def _count(y_pred: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The number of labels: one for each entry, or for each step of a dense output that has steps."""
    shape = tf.shape(y_pred)
    return tf.cast(shape[0] * shape[1] if y_pred.shape.rank > 2 else shape[0], dtype)


def _conditionals(source: heads.Source, flat: Flat, known: tf.Tensor | None, loss: keras.Loss) -> tf.Tensor:
    if source.head._is_constrained and keras_training.loss_options(loss).get("label_smoothing"):
        raise ValueError(
            f"CRF '{source.head.name}' forbids some tags, so `label_smoothing`, which gives every tag a "
            "share, would make the loss infinite. Leave one of the two out."
        )
    y_true, y_pred = flat.y_true, flat.y_pred
    one_hot = y_true.shape.rank == y_pred.shape.rank and y_true.shape[-1] == y_pred.shape[-1]
    tags = tf.reshape(tf.argmax(y_true, axis=-1) if one_hot else y_true, [-1])
    if known is not None and y_pred.shape.rank == 3:  # Dense scores with no mask: one flag for each row.
        known = tf.repeat(known, tf.shape(y_pred)[1])
    logits = tf.cast(source.head._conditionals(source.scores, tags, known), loss.dtype)
    logits = logits if y_pred.shape.rank == 2 else tf.reshape(logits, tf.shape(y_pred))
    return logits if keras_training.takes_logits(loss) else keras.activations.softmax(logits)
