"""Gives each compiled metric whole rows if it asks for them, and otherwise the steps that the loss counts."""

import keras
import tensorflow as tf

from varseq_tf import losses, metrics
from varseq_tf._compat import keras_names, keras_training
from varseq_tf.data import alignment, heads, selection
from varseq_tf.data.alignment import Flat
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.losses import probing
from varseq_tf.losses.sequence_loss import SequenceLoss
from varseq_tf.models import matching
from varseq_tf.models.matching import Output


def update(model: keras.Model, y: Nested, y_pred: Nested, weight: Nested) -> None:
    if (compiled := keras_training.compiled_metrics(model)) is None:
        return
    terms, is_first = model._objective.terms(model, y_pred), not compiled.built
    outputs = list(map(_with_one_label, matching.outputs(model, terms, y, y_pred, weight)))
    by_place = {term.place: term.loss for term in terms if isinstance(term.place, int)}
    shapes = zip(*(_shapes(own, by_place.get(place)) for place, own in enumerate(outputs)), strict=True)
    packed = [keras.tree.pack_sequence_as(y_pred, list(own)) for own in shapes]
    steps: dict[int, Flat] = {}
    for place, metric, is_weighted in keras_training.metrics_by_output(compiled, *packed):
        output, loss, kind = outputs[place], by_place.get(place), type(metric)
        is_builtin = keras_names.is_builtin(kind) and kind is not keras.metrics.MeanMetricWrapper
        if isinstance(loss, losses.CTC) and is_builtin:
            raise ValueError(
                f"The metric '{metric.name}' needs a label at each step, which CTC does not have. Use "
                "vs.metrics.ErrorRate()."
            )
        if isinstance(metric, metrics.Perplexity) and heads.source_of(output.y_pred):
            raise ValueError("Perplexity needs probabilities, but a CRF gives its best path. Use exp(loss).")
        if isinstance(metric, metrics.PerSequence):
            metric.update_state(*_rows(output, loss, is_weighted))
            continue
        if isinstance(loss, losses.CTC) or isinstance(metric, metrics.ErrorRate):
            flat = Flat(output.y_true, sequences.real_steps(output.y_pred), output.weight)
        else:
            flat = steps[place] = steps.get(place) or _steps(output, loss)
            if is_builtin and getattr(metric, "axis", -1) == -1 and selection.has_dense_steps(flat):
                flat = selection.for_metrics(selection.one_label_each(flat), None)
        if (
            is_first
            and flat.has_steps
            and not is_builtin
            and not isinstance(metric, metrics.PerStep | metrics.Perplexity)
        ):
            probing.warn_if_along_steps(metric, flat)
        metric.update_state(flat.y_true, flat.y_pred, sample_weight=flat.weight if is_weighted else None)


def _steps(output: Output, loss: SequenceLoss | None) -> Flat:
    if loss:
        return loss._for_metrics(*output)
    return selection.for_metrics(selection.without_horizon(alignment.flatten(*output)), None)


def _rows(output: Output, loss: SequenceLoss | None, is_weighted: bool) -> Output:
    """Whole rows, without the steps that the loss never reads. A row that loses them all gets no weight."""
    y_true, y_pred, weight = output
    by_step = alignment.is_per_step(weight)
    if by_step and is_weighted:
        raise ValueError(
            "vs.metrics.PerSequence expected one weight for each row, got one for each step. Move it from "
            "`weighted_metrics` to `metrics`."
        )
    steps, rows = sequences.from_input(y_pred), Output(y_true, y_pred, weight if is_weighted else None)
    ignored = keras_training.ignored_class(loss.loss) if loss else None
    has_gaps = ignored is not None or by_step or _may_lack_labels(output)
    if not isinstance(loss, losses.PerStep) or not has_gaps:
        return rows
    labels = alignment.per_step(y_true, steps, "labels")
    weights = alignment.per_step(weight, steps, "weights") if by_step else None
    if isinstance(steps.values, tf.RaggedTensor) or (ignored is not None and steps.values.shape.rank > 2):
        return rows  # A step has several labels.
    flat = Flat(labels, steps.values, weights, has_steps=True)
    read = steps.to_ragged().with_values(selection.flags(flat, ignored).read)
    y_true, y_pred = (sequences.from_input(read.with_values(own), read) for own in (labels, steps.values))
    counts = tf.cast((y_pred.lengths > 0) | (steps.lengths == 0), tf.float64)
    given = 1 if rows.weight is None else tf.cast(tf.reshape(rows.weight, [-1]), tf.float64)
    return Output(y_true.to_ragged(), y_pred.to_ragged(), counts * given)


def _may_lack_labels(output: Output) -> bool:
    return output.y_true.dtype.is_floating and sequences.has_lengths(output.y_pred)


def _with_one_label(output: Output) -> Output:
    """Of several labels for one output, Keras gives a metric the first."""
    first = keras.tree.flatten(output.y_true)[0] if isinstance(output.y_true, tuple | dict) else output.y_true
    return output._replace(y_true=first if first is None else alignment.as_tensor(first))


def _shapes(output: Output, loss: SequenceLoss | None) -> tuple[tf.TensorSpec | None, tf.TensorSpec]:
    """The shapes by which Keras should tell what "accuracy" means."""
    shape = output.y_pred.shape
    shape = [*shape, 1] if shape.rank == sequences.depth(output.y_pred) + 1 > 1 else shape
    labels = None if output.y_true is None else output.y_true.shape
    if isinstance(output.y_true, tf.RaggedTensor) and len(shape) == 2:  # a table, given as a list of lists
        labels = [None, 1] if loss and keras_training.is_sparse(loss.loss) else shape
    return None if labels is None else tf.TensorSpec(labels), tf.TensorSpec(shape)
