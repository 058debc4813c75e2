"""The total of a `vs.Model`'s compiled losses."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import heads
from varseq_tf.flat import replicas, sequences
from varseq_tf.flat.aliases import LossLike, Nested
from varseq_tf.graph import running
from varseq_tf.layers import CRF
from varseq_tf.losses import ctc
from varseq_tf.losses.per_step import Bare
from varseq_tf.losses.sequence_loss import Part, SequenceLoss
from varseq_tf.models import accumulation, joint_loss, matching, truncation
from varseq_tf.models.matching import Output, Term
from varseq_tf.models.tracker import Extra, LossTracker


def row_count(*structures: Nested) -> tf.Tensor:
    return sequences.row_count(next(t for t in keras.tree.flatten(structures) if t is not None), tf.int32)


class Objective:
    """The compiled losses, and the one tracker of their epoch means."""

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        self._losses, self._loss_weights = keras.tree.map_structure(_as_sequence_loss, loss), loss_weights
        self.tracker = LossTracker()
        self.accumulator = accumulation.Accumulator()

    def terms(self, model: keras.Model, y_pred: Nested) -> list[Term]:
        return matching.terms(model, self._losses, self._loss_weights, y_pred) if self._losses else []

    def compute(self, model: keras.Model, x: Nested, y: Nested, y_pred: Nested, weight: Nested) -> tf.Tensor:
        """This replica's share of the total."""
        # Read first: at a sum over replicas the next replica runs, and replaces the layers' losses.
        penalties, terms, rows = model.losses, self.terms(model, y_pred), row_count(x, y_pred)
        outputs = matching.outputs(model, terms, y, y_pred, weight) if terms else []
        _check_heads(model, terms, outputs)
        # The logs of dense data have Keras's names and order. Others follow the outputs.
        is_dense = not any(map(sequences.has_lengths, keras.tree.flatten([x, y_pred])))
        numbered, dtype, shares = list(enumerate(terms)), keras.config.floatx(), []
        if not (is_dense and isinstance(y_pred, dict)):
            numbered.sort(key=lambda pair: keras.tree.flatten(pair[1].place))
        for number, term in numbered:
            value, count, share = self._part(term, outputs, rows)
            if value.shape.rank != 0:
                value = tf.math.divide_no_nan(tf.reduce_sum(value), tf.cast(tf.size(value), value.dtype))
                share = tf.reduce_sum(share)
            name = matching.name_in_keras(model, term) if is_dense else term.name
            self.tracker.add(number, value, count, 1.0 if term.weight is None else term.weight, name)
            share = tf.cast(share, dtype)
            shares.append(share if term.weight is None else term.weight * share)
            accumulation.note(shares[-1], None if term.loss.reduction in (None, "none", "sum") else count)
        if penalties:
            penalty = tf.add_n([tf.reduce_sum(tf.cast(value, dtype)) for value in penalties])
            if not truncation.steps_of(model):  # That logs them once for all of a batch's chunks.
                self.tracker.add(Extra.PENALTIES, penalty, rows)
            shares.append(penalty * replicas.fraction(tf.cast(rows, dtype)))
            accumulation.note(shares[-1], rows)
        if not shares:
            raise ValueError("No loss to compute. Give compile() a `loss`.")
        total = shares[0] if len(shares) == 1 else tf.add_n(shares)
        if any(isinstance(layer, CRF) for layer in keras_names.all_layers(model)):
            scored = [outputs[place].y_pred for term in terms for place in keras.tree.flatten(term.place)]
            total = heads.unless_cut_off(total, *scored)
        if model._overrides("compute_loss"):
            self.tracker.add(Extra.ASKED, total * tf.distribute.get_strategy().num_replicas_in_sync, rows)
        return total

    def _part(self, term: Term, outputs: list[Output], rows: tf.Tensor) -> Part:
        own = [outputs[place] for place in keras.tree.flatten(term.place)]
        if own[0].y_true is None:
            title = f"Output '{term.name}'" if term.name else "The output"
            raise ValueError(f"{title} has a loss but got no labels. Pass `y`, or batches of (x, y).")
        if isinstance(term.place, int):
            return term.loss._part(*own[0])
        return joint_loss.part(term, own, rows)


def _as_sequence_loss(loss: LossLike | None) -> SequenceLoss | None:
    return loss if loss is None or isinstance(loss, SequenceLoss) else ctc.for_keras_loss(loss) or Bare(loss)


def _check_heads(model: keras.Model, terms: list[Term], outputs: list[Output]) -> None:
    """Raises if a loss comes after a CRF that no loss trains: a decoded path has no gradient."""
    named = {own.place: own.name for own in terms if isinstance(own.place, int)}
    trained = [source.head for place in named if (source := heads.source_of(outputs[place].y_pred))]
    for place, name in named.items():
        for layer in running.sources(model, place):
            if isinstance(layer, CRF) and layer.trainable and layer not in trained:
                raise ValueError(
                    f"{f'Output {name!r}' if name else 'The output'} has a loss, but comes from a layer "
                    f"after CRF '{layer.name}', whose decoded path has no gradient. End the output with the "
                    "CRF, or with ToPadded or ToRagged after it. To use a trained CRF inside a model, "
                    "set its `trainable` to False."
                )
