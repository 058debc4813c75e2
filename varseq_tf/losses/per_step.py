"""A loss for a label at every step."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.data import alignment, heads, selection
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import replicas, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, TensorLike
from varseq_tf.losses import dense_gaps, single_steps, whole_rows
from varseq_tf.losses.sequence_loss import Part, SequenceLoss, refuse_text, register
from varseq_tf.losses.whole_rows import OVER_CLASSES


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
        return self._on_steps(y_true, y_pred, weight, lambda flat: flat)

    def _on_steps(
        self, y_true: Nested, y_pred: Batch, weight: TensorLike | None, arranged: Callable[[Flat], Flat]
    ) -> Part:
        """`arranged` gives the steps the shape that the loss expects."""
        flat = self._flatten(y_true, y_pred, weight)
        loss = keras_training.resolve_loss(self.loss, flat.y_true, flat.y_pred)
        if not keras_training.converts_its_own_labels(loss):
            refuse_text(flat.y_true)
        flat = self._matched(loss, flat)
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
        given = arranged(kept)[:3]
        try:
            value = loss(*given)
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
        if replicas.exist() and keras_training.is_divided_by_replicas(loss, *given):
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
        return name in OVER_CLASSES if name else len(getattr(y_pred, "shape", ())) > 2

    def _matched(self, loss: keras.Loss, flat: Flat) -> Flat:
        """A user's own loss may count on the shape that its labels were given in."""
        if not selection.has_horizon_of_one(flat):
            return flat
        is_keras = keras_training.is_keras_loss(self.loss)
        return selection.without_horizon(flat) if is_keras or _broadcasts_rows(loss, flat) else flat


class Bare(PerStep):
    """What a `vs.Model` makes of a loss that does not say whether it is for steps or for whole rows.

    It sees `[rows, steps, ...]`. If it cannot tell where a row ends, each step is a row of its own.
    """

    def _part(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Part:
        # A dense output is passed as it is, unless steps are taken out of it.
        is_cut_up = keras_training.ignored_class(self.loss) is not None and y_pred.shape.rank > 2
        if not (sequences.has_lengths(y_pred) or is_cut_up) or self._takes_flat_steps(y_pred):
            return super()._part(y_true, y_pred, weight)
        if (shown := self._shown(y_true, y_pred)) is None:
            return self._on_rows(y_true, y_pred, weight)
        ranks = alignment.as_tensor(y_true).shape.rank, y_pred.shape.rank, shown.rank
        return self._on_steps(y_true, y_pred, weight, lambda flat: single_steps.as_rows(flat, *ranks))

    def _needs_rows(self, y_true: Nested, y_pred: Batch) -> bool:
        """For an output whose second axis holds steps."""
        return not self._takes_flat_steps(y_pred) and self._shown(y_true, y_pred) is None

    def _reads_classes(self, y_pred: Batch) -> bool:
        """A model's output is ragged only along steps."""
        return False

    def _reads_last_axis(self) -> bool:
        """Whether it is one of Keras's that has its classes there."""
        axis = keras_training.loss_options(self.loss).get("axis", -1)
        return keras_training.keras_loss_name(self.loss) in OVER_CLASSES and axis == -1

    def _takes_flat_steps(self, y_pred: Batch) -> bool:
        """Whether it is one of Keras's that reads only the features of a step, or adds everything up."""
        if not (name := keras_training.keras_loss_name(self.loss)):
            return isinstance(self.loss, str)  # "crossentropy", which stands for one by the shapes
        axis = keras_training.loss_options(self.loss).get("axis", -1 if name in OVER_CLASSES else None)
        return axis is None or (axis == -1 and y_pred.shape.rank > max(sequences.depth(y_pred), 1) + 1)

    def _shown(self, y_true: Nested, y_pred: Batch) -> single_steps.Shown | None:
        like, depth = whole_rows.as_shaped(y_true, y_pred), max(sequences.depth(y_pred), 1)
        loss = keras_training.resolve_loss(self.loss, *like)
        if not keras_training.converts_its_own_labels(loss):
            return single_steps.show(lambda pair: unreduced(loss, *pair), like, depth, self)
        shown = single_steps.show(lambda pair: loss(*pair), like, depth, self)
        return shown and single_steps.Shown(depth + 1)

    def _on_rows(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Part:
        loss = keras_training.resolve_loss(self.loss, *whole_rows.as_shaped(y_true, y_pred))
        if source := heads.source_of(y_pred):
            raise ValueError(
                f"The loss '{self.name}' cannot train the CRF '{source.head.name}', since it does not "
                "treat each step of [rows, steps, ...] by itself. Use a cross-entropy, or vs.losses.PerStep "
                "if it is written for [steps, ...]."
            )
        ignored, reduces_itself = (
            keras_training.ignored_class(loss),
            keras_training.converts_its_own_labels(loss),
        )
        rows = whole_rows.prepared(self, y_true, y_pred, weight, ignored, on_last=self._reads_last_axis())

        def function(y_true: tf.Tensor, y_pred: tf.Tensor, weight: tf.Tensor | None) -> Nested:
            if reduces_itself:
                return loss(y_true, y_pred, weight), None, None
            found = unreduced(loss, y_true, y_pred)
            # A mask leaves values out, as for an ignored class.
            return tf.identity(found), weight, keras_names.get_mask(found)

        if reduces_itself and replicas.exist():
            raise ValueError(
                f"The loss '{self.name}' works along the steps and has its own `__call__`, so its share of "
                "several replicas is unknown. Write it in `call`."
            )
        (value, weights, mask), count = whole_rows.run(function, whole_rows.unread_if_weightless(rows), self)
        data = tf.cast(whole_rows.entries(value), loss.dtype)
        counted, weighs = (
            tf.ones_like(data) if x is None else tf.cast(whole_rows.weights_for(value, x, self), data.dtype)
            for x in (mask, weights)
        )
        weighs *= counted * tf.cast(rows.y_pred.nrows() > 0, data.dtype)
        data = tf.where(weighs == 0, tf.zeros_like(data), data) * weighs
        divisor = tf.reduce_sum(weighs if loss.reduction == "mean_with_sample_weight" else counted)
        count = tf.cast(count, data.dtype) if value.shared else divisor
        if loss.reduction in (None, "none"):
            return Part.of(data, count, loss.reduction)
        total = tf.reduce_sum(data)
        mean = tf.math.divide_no_nan(total, divisor)
        return Part.of(total if loss.reduction == "sum" else mean, count, loss.reduction)


def unreduced(loss: keras.Loss, y_true: Nested, y_pred: Nested) -> tf.Tensor:
    def cast(tensor: tf.Tensor) -> tf.Tensor:
        return keras_names.rearranged(lambda x: tf.cast(x, loss.dtype), tensor, mask=False)

    return tf.convert_to_tensor(loss.call(*keras.tree.map_structure(cast, (y_true, y_pred))))


def _broadcasts_rows(loss: keras.Loss, flat: Flat) -> bool:
    """Whether the labels' axis of one step makes it pair each row with every other, or fail."""

    def table_count(given: Flat) -> float:
        trial = single_steps.trial(lambda pair: loss(*pair), given[:2], [single_steps.ROWS], loss)
        if isinstance(trial, Exception):
            return math.inf
        shapes = (tensor.shape for op in trial.graph.get_operations() for tensor in op.outputs)
        return sum(list(shape).count(single_steps.ROWS) > 1 for shape in shapes if shape.rank)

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
