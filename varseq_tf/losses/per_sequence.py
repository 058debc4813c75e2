"""A loss that sees whole rows."""

import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training
from varseq_tf.data import alignment, heads, selection
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, TensorLike
from varseq_tf.layers import known
from varseq_tf.losses.sequence_loss import Part, RowLoss, refuse_text, register


@register
class PerSequence(RowLoss):
    """Any Keras loss on whole rows, `[rows, steps, ...]`, never on padding. The result is a mean over rows.

    >>> def worst_step(y_true, y_pred):
    ...     return keras.ops.max(keras.ops.abs(y_true - y_pred), axis=1)
    >>> y_true, y_pred = vs.ragged([[0.0, 0.0, 0.0], [0.0]]), vs.ragged([[1.0, 5.0, 2.0], [1.0]])
    >>> float(vs.losses.PerSequence(worst_step)(y_true, y_pred))
    3.0

    A row's loss is the mean of what the loss gives for that row alone. A row with no steps has loss 0.

    Args:
        loss: A name, function or object, as `compile` takes them. An object keeps its `reduction`.

    Call arguments:
        y_true: Ragged, with lengths of its own; or padded like the output; or `[rows]` or `[rows, 1]`.
        y_pred: Ragged, or padded with a mask.
        sample_weight: `[rows]`. A row of weight 0 is never read.
    """

    def _part(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> Part:
        if source := heads.source_of(y_pred):
            raise ValueError(
                f"PerSequence cannot train the CRF '{source.head.name}', whose output is a decoded path. "
                "Use a cross-entropy, by itself or in vs.losses.PerStep."
            )
        return self._reduced(*self._row_values(y_true, y_pred, weight))

    def _row_values(
        self, y_true: Nested, y_pred: Batch, weight: TensorLike | None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The value and the weight of each row."""
        steps = sequences.from_input(alignment.as_tensor(y_pred))
        y_true = alignment.whole_rows(y_true, steps)
        refuse_text(y_true)
        read, weight = steps.lengths > 0, self._row_weights(weight, steps.rows)
        rows = tf.where(read if weight is None else read & (weight != 0))[:, 0]
        kept = [segments.take_rows(tensor, rows) for tensor in (y_true, steps.to_ragged())]
        return segments.put(self._each_row(*kept), rows, steps.rows), weight

    def _for_metrics(self, y_true: Nested, y_pred: Batch, weight: TensorLike | None) -> alignment.Flat:
        flat = alignment.flatten(y_true, y_pred, weight)
        return selection.for_metrics(flat, keras_training.ignored_class(self.loss))

    def _each_row(self, y_true: Batch, y_pred: tf.RaggedTensor) -> tf.Tensor:
        loss = keras_training.resolve_loss(self.loss, y_true, y_pred)

        def unreduced(group: list[Batch]) -> tf.Tensor:
            return tf.convert_to_tensor(loss.call(*(tf.cast(tensor, loss.dtype) for tensor in group)))

        def function(row: list[Batch]) -> tf.Tensor:
            values = unreduced(row)
            mask = keras_names.get_mask(values)  # as for an ignored class
            total = tf.reduce_sum(values)
            count = tf.reduce_sum(tf.ones_like(values) if mask is None else tf.cast(mask, values.dtype))
            value = total if self.reduction == "sum" else tf.math.divide_no_nan(total, count)
            return tf.fill(tf.shape(row[1])[:1], tf.cast(value, self.dtype))

        return known.run_alone(function, [y_true, y_pred], loss, None, self.reduction)
