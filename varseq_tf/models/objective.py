"""The compiled losses and metrics of a `vs.Model`, matched to its outputs."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf import losses, metrics
from varseq_tf._compat import keras_names, keras_training
from varseq_tf.graph import plans
from varseq_tf.layers import CRF
from varseq_tf.losses import ctc, probing
from varseq_tf.losses.per_step import Bare
from varseq_tf.losses.sequence_loss import Part, SequenceLoss
from varseq_tf.models.tracker import Extra, LossTracker
from varseq_tf.ops import alignment, heads, replicas, selection, sequences
from varseq_tf.ops.aliases import Batch, LossLike, Nested
from varseq_tf.ops.alignment import Flat


class Output(NamedTuple):
    y_true: Nested
    y_pred: Batch
    weight: tf.Tensor | None


class Term(NamedTuple):
    """One compiled loss."""

    name: str
    loss: SequenceLoss
    weight: float | None
    place: Nested  # the number of its output, or a structure of them


def row_count(*structures: Nested) -> tf.Tensor:
    return sequences.row_count(next(t for t in keras.tree.flatten(structures) if t is not None), tf.int32)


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


def _pairs(
    loss: Any, place: Nested, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Nested, Any]]:
    """Each loss, after the path and the place of its output. One output may have a list of them."""
    if not keras.tree.is_nested(loss):
        yield path, place, loss
        return
    for key, own in loss.items() if isinstance(loss, dict) else enumerate(loss):
        goes_in = isinstance(loss, dict) or isinstance(place, list | tuple)
        yield from _pairs(own, place[key], (*path, key)) if goes_in else _pairs(own, place, path)


class Objective:
    """The compiled losses, and the one tracker of their epoch means."""

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        self._losses, self._loss_weights = keras.tree.map_structure(_as_sequence_loss, loss), loss_weights
        self.tracker = LossTracker()
        self._has_steps = False  # whether a loss is a mean over a number of steps that varies
        self._inspected: set[int] = set()  # the ids of what has been warned of, or needs no warning

    def _terms(self, model: keras.Model, y_pred: Nested, is_dense: bool = False) -> list[Term]:
        """With `is_dense` they have the names and the order that Keras gives them."""
        names, given = output_names(model, y_pred), self._losses
        places, flat = keras.tree.pack_sequence_as(y_pred, range(len(names))), keras.tree.flatten(given)
        if len(flat) in (1, len(names)) and (not isinstance(given, dict) or len(names) == 1):
            given = keras.tree.pack_sequence_as(y_pred, flat * (len(names) // len(flat)))
        elif isinstance(given, dict):
            places = {name: index for index, name in enumerate(names)} | (
                places if isinstance(places, dict) else {}
            )
        try:
            if not isinstance(given, dict) and len(keras.tree.flatten(given)) > len(names) == 1:
                raise IndexError(len(flat))
            pairs = list(_pairs(given, places))
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"Expected losses for the {len(names)} output(s) {names}, got {model.loss}."
            ) from error
        terms = []
        for (path, place, loss), weight in zip(pairs, self._weights(pairs, names), strict=True):
            name = names[place] if isinstance(place, int) else "/".join(map(str, path))
            if loss and is_dense and path and isinstance(path[-1], int) and isinstance(place, int):
                name = "/".join([*map(str, path[:-1]), name if hasattr(model, "output_names") else loss.name])
            terms += [Term(name, loss, weight, place)] if loss else []
        return (
            terms
            if is_dense and isinstance(y_pred, dict)
            else sorted(terms, key=lambda own: keras.tree.flatten(own.place))
        )

    def _weights(self, pairs: list[Any], names: list[str]) -> list[float | None]:
        """One for each output; or, if the losses are not one for each, in the structure of the losses."""
        weights, places = self._loss_weights, [place for _, place, _ in pairs]
        is_simple = all(isinstance(own, int) for own in places)
        if (is_simple and len(set(places)) == len(places)) or len(keras.tree.flatten(weights)) != len(pairs):
            by_output = for_each_output(weights, names, "losses")
            return [by_output[keras.tree.flatten(place)[0]] for place in places]
        by_loss = dict(
            zip(map(id, keras.tree.flatten(self._losses)), keras.tree.flatten(weights), strict=True)
        )
        return [by_loss[id(loss)] for _, _, loss in pairs]

    @staticmethod
    def _outputs(
        model: keras.Model, terms: list[Term], y: Nested, y_pred: Nested, weight: Nested
    ) -> list[Output]:
        names, used = output_names(model, y_pred), keras.tree.flatten([term.place for term in terms])
        wanted = [index in used for index in range(len(names))]
        labels, weights = (
            for_each_output(y, names, "labels", wanted),
            for_each_output(weight, names, "weights", wanted),
        )
        return list(map(Output, labels, keras.tree.flatten(y_pred), weights))

    def compute(self, model: keras.Model, x: Nested, y: Nested, y_pred: Nested, weight: Nested) -> tf.Tensor:
        """This replica's share of the total."""
        is_dense = not any(map(sequences.has_lengths, keras.tree.flatten([x, y_pred])))
        terms, rows = self._terms(model, y_pred, is_dense) if self._losses else [], row_count(x, y_pred)
        outputs = self._outputs(model, terms, y, y_pred, weight) if terms else []
        _check_heads(model, terms, outputs)
        dtype, shares = keras.config.floatx(), []
        for index, term in enumerate(terms):
            value, count, share = self._part(term, outputs, rows)
            if value.shape.rank != 0:
                value = tf.math.divide_no_nan(tf.reduce_sum(value), tf.cast(tf.size(value), value.dtype))
                share = tf.reduce_sum(share)
            self.tracker.add(index, value, count, 1.0 if term.weight is None else term.weight, term.name)
            shares.append(
                tf.cast(share, dtype) if term.weight is None else term.weight * tf.cast(share, dtype)
            )
        if penalties := model.losses:
            penalty = tf.add_n([tf.reduce_sum(tf.cast(value, dtype)) for value in penalties])
            self.tracker.add(Extra.PENALTIES, penalty, rows)
            shares.append(penalty * replicas.fraction(tf.cast(rows, dtype)))
        if not shares:
            raise ValueError("No loss to compute. Give compile() a `loss`.")
        total = shares[0] if len(shares) == 1 else tf.add_n(shares)
        if model._overrides("compute_loss"):
            self.tracker.add(Extra.ASKED, total * tf.distribute.get_strategy().num_replicas_in_sync, rows)
        return total

    def _part(self, term: Term, outputs: list[Output], rows: tf.Tensor) -> Part:
        own = [outputs[place] for place in keras.tree.flatten(term.place)]
        if own[0].y_true is None:
            title = f"Output '{term.name}'" if term.name else "The output"
            raise ValueError(f"{title} has a loss but got no labels. Pass `y`, or batches of (x, y).")
        if isinstance(term.place, int):
            is_mean = isinstance(term.loss, losses.PerStep) and term.loss.reduction not in (
                None,
                "none",
                "sum",
            )
            self._has_steps |= is_mean and sequences.has_lengths(own[0].y_pred)
            return term.loss._part(*own[0])
        y_true, y_pred, _ = (
            keras.tree.pack_sequence_as(term.place, list(part)) for part in zip(*own, strict=True)
        )
        share = keras_training.resolve_loss(term.loss.loss, y_true, y_pred)(y_true, y_pred, own[0].weight)
        return Part(share * tf.distribute.get_strategy().num_replicas_in_sync, rows, share)

    def _is_new(self, subject: object) -> bool:
        is_new = id(subject) not in self._inspected
        self._inspected.add(id(subject))
        return is_new

    def warn_of_accumulation(self, optimizer: keras.Optimizer | None) -> None:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if (
            self._has_steps
            and getattr(optimizer, "gradient_accumulation_steps", None)
            and self._is_new(optimizer)
        ):
            warnings.warn(
                "`gradient_accumulation_steps` gives each batch the same weight, whatever its number of "
                "steps. With a label at each step, that is not the update of one large batch. For that "
                'update, give the loss reduction="sum", and scale the learning rate.',
                stacklevel=2,
            )

    def update_metrics(self, model: keras.Model, y: Nested, y_pred: Nested, weight: Nested) -> None:
        """Each metric gets whole rows if it asks for them, and otherwise the steps that the loss counts."""
        if (compiled := keras_training.compiled_metrics(model)) is None:
            return
        terms = self._terms(model, y_pred) if self._losses else []
        outputs = self._outputs(model, terms, y, y_pred, weight)
        outputs = [own._replace(y_true=_first_labels(own.y_true)) for own in outputs]
        by_place = {term.place: term.loss for term in terms if isinstance(term.place, int)}
        shapes = zip(*(_shapes(own, by_place.get(place)) for place, own in enumerate(outputs)), strict=True)

        @functools.cache
        def steps(place: int) -> Flat:
            loss, output = by_place.get(place), outputs[place]
            return (
                loss._for_metrics(*output)
                if loss
                else selection.for_metrics(alignment.flatten(*output), None)
            )

        for place, metric, is_weighted in keras_training.metrics_by_output(
            compiled, *(keras.tree.pack_sequence_as(y_pred, list(own)) for own in shapes)
        ):
            is_builtin = (
                keras_names.is_builtin(type(metric)) and type(metric) is not keras.metrics.MeanMetricWrapper
            )
            is_ctc = isinstance(by_place.get(place), losses.CTC)
            if is_ctc and is_builtin:
                raise ValueError(
                    f"The metric '{metric.name}' needs a label at each step, which CTC does not have. Use "
                    "vs.metrics.ErrorRate()."
                )
            if is_ctc or isinstance(metric, metrics.ErrorRate | metrics.PerSequence):
                flat = Flat(
                    outputs[place].y_true, sequences.real_steps(outputs[place].y_pred), outputs[place].weight
                )
            elif (
                (flat := steps(place)).has_steps
                and not is_builtin
                and not isinstance(metric, metrics.PerStep)
                and self._is_new(metric)
            ):
                probing.warn_if_along_steps(metric, flat)
            metric.update_state(flat.y_true, flat.y_pred, sample_weight=flat.weight if is_weighted else None)


def _first_labels(y_true: Nested) -> Nested:
    """Of several labels for one output, Keras gives a metric the first."""
    first = keras.tree.flatten(y_true)[0] if isinstance(y_true, tuple | dict) else y_true
    return first if first is None else alignment.as_tensor(first)


def _shapes(output: Output, loss: SequenceLoss | None) -> tuple[tf.TensorSpec | None, tf.TensorSpec]:
    """The shapes by which Keras should tell what "accuracy" means."""
    shape = output.y_pred.shape
    shape = [*shape, 1] if shape.rank == sequences.depth(output.y_pred) + 1 > 1 else shape
    labels = None if output.y_true is None else output.y_true.shape
    if isinstance(output.y_true, tf.RaggedTensor) and len(shape) == 2:  # a table, given as a list of lists
        labels = [None, 1] if loss and keras_training.is_sparse(loss.loss) else shape
    return None if labels is None else tf.TensorSpec(labels), tf.TensorSpec(shape)


def _as_sequence_loss(loss: LossLike | None) -> SequenceLoss | None:
    return loss if loss is None or isinstance(loss, SequenceLoss) else ctc.for_keras_loss(loss) or Bare(loss)


def _check_heads(model: keras.Model, terms: list[Term], outputs: list[Output]) -> None:
    """Raises if a loss comes after a CRF that no loss trains: a decoded path has no gradient."""
    plan, named = plans.plan_of(model), {own.place: own.name for own in terms if isinstance(own.place, int)}
    trained = [source.head for place in named if (source := heads.source_of(outputs[place].y_pred))]
    for place, name in named.items():
        for site in plan.sources(plan.outputs[place]) if plan and place < len(plan.outputs) else ():
            layer = site.operation
            if isinstance(layer, CRF) and layer.trainable and layer not in trained:
                raise ValueError(
                    f"Output '{name}' has a loss, but comes from a layer after CRF '{layer.name}', "
                    "whose decoded path has no gradient. End the output with the CRF, or with ToPadded or "
                    "ToRagged after it. To use a trained CRF inside a model, set its `trainable` to False."
                )
