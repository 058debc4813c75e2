"""The compiled losses of a `vs.Model`, matched to its outputs."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph.plans import Plan
from varseq_tf.layers import CRF
from varseq_tf.losses import ctc
from varseq_tf.losses.per_step import Bare
from varseq_tf.losses.sequence_loss import SequenceLoss
from varseq_tf.metrics import ErrorRate, PerStep
from varseq_tf.models.tracker import Extra, LossTracker
from varseq_tf.ops import alignment, heads, replicas, selection, sequences
from varseq_tf.ops.aliases import LossLike, MetricLike, Nested
from varseq_tf.ops.alignment import Flat
from varseq_tf.ops.sequences import Batch

_totals: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar("totals", default=None)


class Output(NamedTuple):
    name: str
    loss: SequenceLoss | None
    y_true: Nested
    y_pred: Batch
    weight: tf.Tensor | None


def output_names(model: keras.Model, y_pred: Nested) -> list[str]:
    paths = ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(y_pred)]
    declared = getattr(model, "output_names", None)
    return list(declared) if declared and not isinstance(y_pred, dict) else paths


def for_each_output(value: Any, names: Sequence[str], what: str, wanted: Sequence[bool] = ()) -> list[Any]:
    """One item for each output, from one item for all, a list, or a dict by name.

    A shorter list is spread over the `wanted` outputs.
    """
    if isinstance(value, dict):
        named = {"/".join(map(str, path)): item for path, item in keras.tree.flatten_with_path(dict(value))}
        if len(names) == 1 and names[0] not in named and (what == "labels" or len(named) == 1):
            return [value] if len(named) > 1 else list(named.values())
        if unknown := sorted(set(named) - set(names)):
            raise ValueError(
                f"Expected {what} for the outputs {list(names)}, got the unknown names {unknown}."
            )
        return [named.get(name) for name in names]
    items = keras.tree.flatten(value)
    if len(items) == len(names):
        return list(items)
    if len(items) == sum(wanted):
        remaining = iter(items)
        return [next(remaining) if flag else None for flag in wanted]
    if len(items) == 1:
        return list(items) * len(names)
    if len(names) == 1 and what == "labels":
        return [value]
    raise ValueError(f"Expected {what} for the {len(names)} output(s) {list(names)}, got {len(items)}.")


class Objective:
    """The compiled losses, and the one tracker of their epoch means."""

    def __init__(self, loss: Any, loss_weights: Any, metrics: Sequence[Any]) -> None:
        self._losses = keras.tree.map_structure(_as_sequence_loss, loss)
        self._loss_weights, self._metrics = loss_weights, [own for own in metrics if own]
        self.tracker = LossTracker()

    def losses(self, names: Sequence[str]) -> list[SequenceLoss | None]:
        return for_each_output(self._losses, names, "losses")

    def outputs(self, model: keras.Model, y: Nested, y_pred: Nested, sample_weight: Nested) -> list[Output]:
        names = output_names(model, y_pred)
        losses = self.losses(names)
        wanted = [loss is not None for loss in losses]
        labels = for_each_output(y, names, "labels", wanted)
        weights = for_each_output(sample_weight, names, "weights", wanted)
        return list(map(Output, names, losses, labels, keras.tree.flatten(y_pred), weights))

    def compute(
        self, outputs: Sequence[Output], penalties: Sequence[tf.Tensor], rows: tf.Tensor
    ) -> tf.Tensor:
        """This replica's share of the total."""
        dtype, terms = keras.config.floatx(), []
        weights = for_each_output(self._loss_weights, [output.name for output in outputs], "losses")
        for output, weight in zip(outputs, weights, strict=True):
            if output.loss is None:
                continue
            if output.y_true is None:
                title = f"Output '{output.name}'" if output.name else "The output"
                raise ValueError(f"{title} has a loss but got no labels. Pass `y`, or batches of (x, y).")
            part = output.loss._part(output.y_true, output.y_pred, output.weight)
            value, share = part.value, part.share
            if value.shape.rank != 0:
                value = tf.math.divide_no_nan(tf.reduce_sum(value), tf.cast(tf.size(value), value.dtype))
                share = tf.reduce_sum(share)
            self.tracker.add(output.name, value, part.count, 1.0 if weight is None else weight)
            terms.append(tf.cast(share, dtype) if weight is None else weight * tf.cast(share, dtype))
        if penalties:
            penalty = tf.add_n([tf.reduce_sum(tf.cast(value, dtype)) for value in penalties])
            self.tracker.add(Extra.PENALTIES, penalty, rows)
            terms.append(penalty * replicas.fraction(tf.cast(rows, dtype)))
        if not terms:
            raise ValueError("No loss to compute. Give compile() a `loss`.")
        total = terms[0] if len(terms) == 1 else tf.add_n(terms)
        if (totals := _totals.get()) is not None:
            totals.append(total)
        return total

    def track_override(self, compute_loss: Callable[[], tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
        """Runs a subclass's `compute_loss`, and tracks what it adds to the totals that it asks of ours."""
        totals: list[tf.Tensor] = []
        token = _totals.set(totals)
        try:
            loss = compute_loss()
        finally:
            _totals.reset(token)
        added = tf.cast(tf.reduce_mean(loss), keras.config.floatx())
        if totals:
            tracked = tf.add_n(totals) / len(totals)
            added = tf.where(tf.math.is_finite(tracked), added - tracked, 0)
        self.tracker.add(Extra.OVERRIDE, added * tf.distribute.get_strategy().num_replicas_in_sync, rows)
        return loss

    def for_metrics(self, outputs: Sequence[Output]) -> list[Flat]:
        """What each output's metrics count. An output that has none is left as it is."""
        found = []
        for index, output in enumerate(outputs):
            given = (output.y_true, output.y_pred, output.weight)
            own = [metric for metrics in self._metrics for metric in _metrics_of(metrics, index, outputs)]
            if not own:
                found.append(Flat(*given))
            elif _want_whole_rows(own, output.loss):
                found.append(Flat(output.y_true, sequences.real_steps(output.y_pred), output.weight))
            elif output.loss is None:
                found.append(selection.for_metrics(alignment.flatten(*given), None))
            else:
                found.append(output.loss._for_metrics(*given))
        return found


def _as_sequence_loss(loss: LossLike | None) -> SequenceLoss | None:
    return loss if loss is None or isinstance(loss, SequenceLoss) else ctc.for_keras_loss(loss) or Bare(loss)


def _metrics_of(metrics: Any, index: int, outputs: Sequence[Output]) -> list[MetricLike]:
    if len(outputs) > 1 and isinstance(metrics, dict) and set(metrics) <= {output.name for output in outputs}:
        metrics = metrics.get(outputs[index].name)
    elif isinstance(metrics, list | tuple) and len(metrics) == len(outputs) > 1:
        metrics = metrics[index]
    return [metric for metric in keras.tree.flatten(metrics) if metric is not None]


def _want_whole_rows(metrics: list[MetricLike], loss: SequenceLoss | None) -> bool:
    """Keras gives all the metrics of an output the same tensors: whole rows, or else single steps."""
    if isinstance(loss, ctc.CTC):
        builtin = [own for own in metrics if isinstance(own, str) or keras_names.is_builtin(type(own))]
        if builtin:
            raise ValueError(
                f"The metrics {builtin} need a label at each step, which CTC does not have. Use "
                "vs.metrics.ErrorRate()."
            )
        return True
    if not any(isinstance(metric, ErrorRate) for metric in metrics):
        return False
    if others := [own for own in metrics if not isinstance(own, ErrorRate | PerStep)]:
        raise ValueError(
            f"ErrorRate takes whole rows, so beside it the metrics {others} must say that they take steps. "
            'Wrap each, as in vs.metrics.PerStep("accuracy").'
        )
    return True


def check_heads(plan: Plan, outputs: Sequence[Output]) -> None:
    """Raises if a loss comes after a CRF that no loss trains: a decoded path has no gradient."""
    trained = [source.head for o in outputs if o.loss is not None and (source := heads.source_of(o.y_pred))]
    for output, tensor in zip(outputs, plan.outputs, strict=False):
        for site in plan.sources(tensor) if output.loss is not None else ():
            layer = site.operation
            if isinstance(layer, CRF) and layer.trainable and layer not in trained:
                raise ValueError(
                    f"Output '{output.name}' has a loss, but comes from a layer after CRF '{layer.name}', "
                    "whose decoded path has no gradient. End the output with the CRF, or with ToPadded or "
                    "ToRagged after it. To use a trained CRF inside a model, set its `trainable` to False."
                )
