"""A compiled loss that gets several outputs at once."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_training
from varseq_tf.data import alignment, heads, selection
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import checks, replicas, sequences
from varseq_tf.losses import PerStep, per_step, single_steps, whole_rows
from varseq_tf.losses.sequence_loss import Part
from varseq_tf.models.matching import Output, Term


def part(term: Term, outputs: list[Output], rows: tf.Tensor) -> Part:
    """Each step of outputs that have steps is a row of its own, or flat inside `PerStep`."""
    with_steps = [sequences.has_lengths(output.y_pred) for output in outputs]
    if any(with_steps):
        _refuse_unless_per_step(term, outputs, with_steps)
        flats, count = _real_steps(term, outputs)
        if isinstance(term.loss, per_step.Bare):
            flats = _as_rows(term, outputs, flats)
    else:
        flats, count = [Flat(*output) for output in outputs], rows
    y_true = keras.tree.pack_sequence_as(term.place, [flat.y_true for flat in flats])
    y_pred = keras.tree.pack_sequence_as(term.place, [flat.y_pred for flat in flats])
    loss = keras_training.resolve_loss(term.loss.loss, y_true, y_pred)
    value = loss(y_true, y_pred, flats[0].weight)
    if any(with_steps) and loss.reduction not in (None, "none"):
        value = tf.where(count > 0, tf.reduce_sum(value), 0)  # Keras leaves an empty batch unreduced.
    if replicas.exist() and keras_training.is_divided_by_replicas(loss, y_true, y_pred, flats[0].weight):
        value *= (
            1
            if loss.reduction in (None, "none", "sum")
            else tf.distribute.get_strategy().num_replicas_in_sync
        )
    if loss.reduction == "mean_with_sample_weight" and flats[0].weight is not None:
        count = tf.reduce_sum(flats[0].weight)
    return Part.of(value, tf.cast(count, value.dtype), loss.reduction)


def _refuse_unless_per_step(term: Term, outputs: list[Output], with_steps: list[bool]) -> None:
    is_decoded = any(heads.source_of(output.y_pred) for output in outputs)
    if not all(with_steps) or is_decoded or not isinstance(term.loss, PerStep):
        raise ValueError(
            f"The loss '{term.loss.name}' is over the outputs '{term.name}' together, so expected them all "
            "to have one value for each row, or all a label at the same steps, with no CRF. Give each output "
            "its own loss, or compute this one in `compute_loss`."
        )


def _as_rows(term: Term, outputs: list[Output], flats: list[Flat]) -> list[Flat]:
    like = [spec for output in outputs for spec in whole_rows.as_shaped(output.y_true, output.y_pred)]

    def function(given: list[tf.Tensor]) -> tf.Tensor:
        pair = [keras.tree.pack_sequence_as(term.place, given[side::2]) for side in (0, 1)]
        loss = keras_training.resolve_loss(term.loss.loss, *pair)
        return (
            loss(*pair) if keras_training.converts_its_own_labels(loss) else per_step.unreduced(loss, *pair)
        )

    if (shown := single_steps.show(function, like, sequences.depth(outputs[0].y_pred), term.loss)) is None:
        raise ValueError(
            f"The loss '{term.loss.name}' is over the outputs '{term.name}' together, so expected it to "
            "treat each step of [rows, steps, ...] by itself. Give each output its own loss, or wrap it in "
            "vs.losses.PerStep if it is written for [steps, ...]."
        )
    return [
        single_steps.as_rows(flat, labels.shape.rank, output.shape.rank, shown.rank)
        for flat, labels, output in zip(flats, like[::2], like[1::2], strict=True)
    ]


def _real_steps(term: Term, outputs: list[Output]) -> tuple[list[Flat], tf.Tensor]:
    """The steps at which every output has a label."""
    lengths = [sequences.from_input(output.y_pred).lengths for output in outputs]
    flats = [alignment.flatten(*output) for output in outputs]
    message = (
        f"The loss '{term.loss.name}' expected outputs of one length, but row {{}} has {{}} and {{}} steps."
    )
    for number, other in enumerate(lengths[1:], 1):
        y_pred = checks.require_rows(flats[number].y_pred, other == lengths[0], message, lengths[0], other)
        flats[number] = flats[number]._replace(y_pred=y_pred)
    flags = [selection.flags(flat._replace(weight=None), None).counted for flat in flats]
    known = [flag for flag in flags if flag is not None]
    flats = [selection.keep(flat, tf.reduce_all(known, 0) if known else None) for flat in flats]
    return flats, tf.shape(flats[0].y_pred)[0]
