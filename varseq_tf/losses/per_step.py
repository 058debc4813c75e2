"""A loss for a label at every step."""

import math

import keras
import tensorflow as tf

from varseq_tf._compat import keras_training
from varseq_tf.batching import tracing
from varseq_tf.data import alignment, heads, selection
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import replicas, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, TensorLike
from varseq_tf.losses import dense_gaps, probing
from varseq_tf.losses.sequence_loss import Part, SequenceLoss, refuse_text, register

_OVER_CLASSES = (
    *("categorical_crossentropy", "categorical_focal_crossentropy", "sparse_categorical_crossentropy"),
    *("categorical_hinge", "kl_divergence", "cosine_similarity"),
)
_ROWS = 7919  # unlike any other size in a trace


@register
class PerStep(SequenceLoss):
    """Any Keras loss on the real steps: the sum of weight x loss over their number, and 0 with none.

    >>> y_true, y_pred = vs.ragged([[1.0, 1.0, 1.0], [0.0]]), vs.ragged([[1.0, 1.0, 1.0], [2.0]])
    >>> float(vs.losses.PerStep("mse")(y_true, y_pred))
    1.0

    For a plain `keras.Model` or a GradientTape loop; `vs.Model` does this by itself. Under
    tf.distribute the replicas' values add up to the loss of the whole batch.

    A step whose label is NaN, or the loss's `ignore_class`, is neither read nor counted. One of weight 0 is
    counted, but never read.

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
        flat = self._matched(loss, flat)
        self._inspect(loss, flat)
        ignored_class = keras_training.ignored_class(self.loss)
        source = heads.source_of(y_pred)
        if ignored_class is not None or (source and selection.has_dense_steps(flat)):
            flat = selection.one_label_each(flat)
        read, counted = selection.flags(flat, ignored_class)
        if source:
            flat = flat._replace(y_pred=_conditionals(source, flat, read, loss))
        kept = selection.without_weightless_labels(selection.keep(flat, read))
        has_gaps = dense_gaps.may_have(flat)
        if rank := has_gaps and dense_gaps.rank_of_steps(loss, flat):
            kept = dense_gaps.weighed_out(kept, rank)
        try:
            value = loss(kept.y_true, kept.y_pred, kept.weight)
        except ValueError as error:
            if isinstance(y_true, tf.RaggedTensor) and not sequences.has_lengths(y_pred):
                raise ValueError(
                    f"The labels are ragged, but the output has no steps. {alignment.STEPS_HINT}"
                ) from error
            raise
        count = _count(selection.keep(flat, counted).y_pred, value.dtype)
        if rank:
            count -= dense_gaps.count(flat, value.dtype)
        elif has_gaps:
            value = dense_gaps.unless_spoilt(value, loss, flat)
        if loss.reduction in (None, "none"):
            if read is not None:
                value = segments.put(value, segments.true_positions(read), tf.size(read))
            return Part.of(value, count, loss.reduction)
        value = tf.reduce_sum(value) if value.shape.rank else value  # Keras leaves an empty batch unreduced.
        is_whole = read is None and not rank
        used = count if is_whole else _count(kept.y_pred, value.dtype)
        if not keras_training.is_builtin_loss(loss):
            value = tf.where(used > 0, value, 0)  # A mean over no steps would be NaN.
        if loss.reduction == "sum":
            return Part.of(value, count, loss.reduction)
        if loss.reduction == "mean_with_sample_weight" and kept.weight is not None:
            count = tf.cast(tf.reduce_sum(kept.weight), value.dtype)
        elif not is_whole:
            value *= tf.math.divide_no_nan(used, count)
        if replicas.exist() and keras_training.is_divided_by_replicas(loss, *kept[:3]):
            value *= tf.distribute.get_strategy().num_replicas_in_sync
        return Part.of(value, count, loss.reduction)

    def _for_metrics(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Flat:
        flat = selection.without_horizon(self._flatten(y_true, y_pred, weight))
        return selection.for_metrics(flat, keras_training.ignored_class(self.loss))

    def _flatten(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Flat:
        if self._reads_classes(y_pred):
            y_pred = alignment.with_dense_classes(y_pred)
        return alignment.flatten(y_true, y_pred, weight, sparse=keras_training.is_sparse(self.loss))

    def _reads_classes(self, y_pred: Batch) -> bool:
        """Whether the last axis holds classes, and not steps."""
        name = keras_training.keras_loss_name(self.loss)
        return name in _OVER_CLASSES if name else len(getattr(y_pred, "shape", ())) > 2

    def _matched(self, loss: keras.Loss, flat: Flat) -> Flat:
        """A user's own loss may count on the shape that its labels were given in."""
        if not selection.has_horizon_of_one(flat):
            return flat
        is_keras = keras_training.is_keras_loss(self.loss)
        return selection.without_horizon(flat) if is_keras or _broadcasts_rows(loss, flat) else flat

    def _inspect(self, loss: keras.Loss, flat: Flat) -> None:
        """Warns if the loss seems misapplied. An explicit `PerStep` states the intent, so it never warns."""


class Bare(PerStep):
    """What a `vs.Model` makes of a loss that does not say whether it is for steps or for whole rows."""

    _inspected = False

    def _reads_classes(self, y_pred: Batch) -> bool:
        """A model's output is ragged only along steps, unless its input was."""
        return keras_training.keras_loss_name(self.loss) in _OVER_CLASSES

    def _inspect(self, loss: keras.Loss, flat: Flat) -> None:
        if flat.has_steps and not self._inspected:
            probing.warn_if_along_steps(loss, flat)
        self._inspected = True


def _broadcasts_rows(loss: keras.Loss, flat: Flat) -> bool:
    """Whether the labels' axis of one step makes it pair each row with every other, or fail."""

    def table_count(given: Flat) -> float:
        specs = [tracing.Spec((_ROWS, *tensor.shape[1:]), tensor.dtype) for tensor in given[:2]]
        trial = tracing.run(lambda pair: loss(*pair), specs, loss)
        if isinstance(trial, Exception):
            return math.inf
        shapes = (tensor.shape for op in trial.graph.get_operations() for tensor in op.outputs)
        return sum(list(shape).count(_ROWS) > 1 for shape in shapes if shape.rank)

    return table_count(selection.without_horizon(flat)) < table_count(flat)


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
