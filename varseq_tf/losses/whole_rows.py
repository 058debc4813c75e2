"""Gives whole rows to a loss or metric that works along the steps, and lines its values up with weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, private
from varseq_tf.batching import interpreter, tracing, values, whole_batch
from varseq_tf.batching.values import Value
from varseq_tf.data import alignment, selection
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, TensorLike
from varseq_tf.layers import known
from varseq_tf.losses import single_steps
from varseq_tf.losses.sequence_loss import refuse_text

OVER_CLASSES = (
    *("categorical_crossentropy", "categorical_focal_crossentropy", "sparse_categorical_crossentropy"),
    *("categorical_hinge", "kl_divergence", "cosine_similarity"),
)


class Rows(NamedTuple):
    y_true: Batch
    y_pred: tf.RaggedTensor
    weight: Batch | None  # for each row, or ragged


def ends_in_steps(y_pred: Batch) -> bool:
    return bool(y_pred.shape.rank == sequences.depth(y_pred) + 1 > 1)


def as_shaped(y_true: Nested, y_pred: Batch) -> list[tf.TensorSpec]:
    """The shapes of the labels and the output, whose features a list may have left ragged."""
    y_true = alignment.as_tensor(y_true)
    shape = list(y_true.shape)
    if len(shape) == y_pred.shape.rank and shape[-1] is None:
        shape[-1] = y_pred.shape[-1]
    return [tf.TensorSpec(shape, y_true.dtype), tf.TensorSpec(y_pred.shape, y_pred.dtype)]


def _names(owner: Any) -> tuple[str, str]:
    is_loss = isinstance(owner, keras.Loss)
    return f"The {'loss' if is_loss else 'metric'} '{owner.name}'", "vs.losses" if is_loss else "vs.metrics"


def prepared(
    owner: Any,
    y_true: Nested,
    y_pred: Batch,
    weight: TensorLike | None,
    ignored: int | None,
    *,
    on_last: bool,
) -> Rows:
    """Without the rows that have no steps or no label. `on_last` says that it reads only the last axis."""
    y_true, steps = alignment.as_tensor(y_true), sequences.from_input(y_pred)
    refuse_text(y_true)
    y_pred = sequences.to_ragged(y_pred)
    if y_true.shape.rank == y_pred.shape.rank and not ends_in_steps(y_pred):
        y_true = alignment.with_dense_classes(y_true)
    if steps.is_ragged and steps.mask is not None and y_true.shape.rank > 1:
        y_true = y_pred.with_values(alignment.per_step(y_true, steps, "labels"))
    else:
        y_true = alignment.whole_rows(y_true, steps)
    if isinstance(weight, tf.RaggedTensor) or alignment.is_per_step(weight):
        weight = y_pred.with_values(alignment.per_step(weight, steps, "weights"))
    elif weight is not None:
        weight = alignment.row_weights(weight, steps.rows)
    while on_last and y_pred.ragged_rank > 1:  # Each outer step of a table is then a row.
        steps = sequences.from_input(y_pred)
        y_true, y_pred = alignment.per_step(y_true, steps, "labels"), steps.values
        y_true = alignment.whole_rows(y_true, sequences.from_input(y_pred))
        weight = None if weight is None else alignment.step_weights(weight, steps)

    labels: tf.Tensor = getattr(y_true, "flat_values", y_true)
    has_label = selection.flags(alignment.Flat(labels, labels, None, True), None).read
    if ignored is not None:
        is_other = tf.cast(labels, tf.float64) != ignored
        is_other = tf.reduce_all(is_other, list(range(1, labels.shape.rank)))
        has_label = is_other if has_label is None else has_label & is_other
    title, module = _names(owner)
    read = y_pred.row_lengths() > 0
    gaps: list[Batch] = [] if has_label is None else [_like(y_true, has_label)]
    if (
        weight is not None and isinstance(weight, tf.RaggedTensor) and module == "vs.metrics"
    ):  # A metric skips steps of weight 0.
        gaps.append(tf.cast(weight, tf.bool))
    for flags in gaps:
        axes = list(range(1, flags.shape.rank))
        some, every = tf.reduce_any(flags, axes), tf.reduce_all(flags, axes)
        if weight is not None and not isinstance(weight, tf.RaggedTensor):
            every |= tf.reshape(weight, [-1]) == 0
        message = (
            f"{title} works along the steps, so none can be left out, but row {{}} has steps whose label is "
            f"missing or ignored. Fill them in, or wrap it in {module}.PerSequence, or in {module}.PerStep "
            "if it is written for [steps, ...]."
        )
        read = checks.require_rows(read, every | ~some, message) & (some | every)
    rows = segments.true_positions(read)

    def taken(tensor: Batch | None) -> Any:
        return None if tensor is None else segments.take_rows(tensor, rows)

    kept = taken(y_pred)
    if (logits := keras_names.logits(y_pred.flat_values)) is not None:
        keras_names.with_logits(kept.flat_values, taken(y_pred.with_flat_values(logits)).flat_values)
    return Rows(taken(y_true), kept, taken(weight))


def _like(tensor: Batch, flat: tf.Tensor) -> Batch:
    return tensor.with_flat_values(flat) if isinstance(tensor, tf.RaggedTensor) else flat


def unread_if_weightless(rows: Rows) -> Rows:
    """A row of weight 0 stays, since it counts in the divisor, but no NaN or wrong class comes from it."""
    if rows.weight is None or isinstance(rows.weight, tf.RaggedTensor):
        return rows

    def chosen(tensor: Batch, other: Callable[[tf.Tensor], tf.Tensor]) -> Batch:
        weighs, flat = tf.reshape(rows.weight, [-1]) != 0, getattr(tensor, "flat_values", tensor)
        for splits in getattr(tensor, "nested_row_splits", ()):
            weighs = tf.gather(weighs, segments.row_ids(splits))
        return _like(tensor, keras_names.rearranged(lambda x: segments.where_rows(weighs, x, other(x)), flat))

    return Rows(chosen(rows.y_true, tf.zeros_like), chosen(rows.y_pred, tf.stop_gradient), rows.weight)


@contextlib.contextmanager
def naming_wrappers(owner: Any) -> Iterator[None]:
    try:
        yield
    except private.Unsupported:
        raise
    except Exception as error:  # A user's code may raise anything.
        title, module = _names(owner)
        raise ValueError(
            f"{title} failed on whole rows, [rows, steps, ...]. If it is written for the steps of all rows "
            f"end to end, [steps, ...], or cannot be traced, wrap it in {module}.PerStep. To give it each "
            f"row alone, use {module}.PerSequence. {tracing.summary(error, 400)}"
        ) from error


def run(
    function: Callable[[tf.Tensor, tf.Tensor, tf.Tensor | None], Nested], rows: Rows, owner: Any
) -> tuple[Nested, tf.Tensor]:
    """As `whole_batch.run`, for a function of the labels, the output and the weights."""
    given = {name: tensor for name, tensor in rows._asdict().items() if tensor is not None}
    if (logits := keras_names.logits(rows.y_pred.flat_values)) is not None:
        given["logits"] = rows.y_pred.with_flat_values(logits)
    names = tuple(given)

    def on_tensors(tensors: list[tf.Tensor]) -> Nested:
        named = dict(zip(names, tensors, strict=True))
        if "logits" in named:
            keras_names.with_logits(named["y_pred"], named["logits"])
        with single_steps.functions_inlined():
            return function(named["y_true"], named["y_pred"], named.get("weight"))

    with naming_wrappers(owner):
        call = interpreter.begin(on_tensors, list(given.values()), owner, known.KNOWN, None, names)
        return whole_batch.run(call)


def entries(value: Value) -> tf.Tensor:
    """`[steps or rows, numbers]`. One number for the batch is one entry."""
    return tf.reshape(value.data, [-1, 1 if value.shared else math.prod(value.fixed)])


def weights_for(value: Value, weight: Value, owner: Any) -> tf.Tensor:
    """In the shape of its `entries`."""
    (title, module), unit = _names(owner), "step" if weight.lengths else "row"
    message = (
        f"{title} works along the steps and gives no value for each {unit}, so it cannot take a weight for "
        "each, from `sample_weight` or `class_weight`. Keep that axis in its result, or use "
        f"{module}.PerSequence with a weight for each row, or {module}.PerStep if it is "
        "written for [steps, ...]."
    )
    fits = len(weight.lengths) <= len(value.lengths) and math.prod(weight.fixed) in (
        1,
        math.prod(value.fixed),
    )
    if not fits or (value.shared and not weight.shared):
        raise ValueError(message)
    data = entries(weight)
    for level, length in enumerate([] if weight.shared else value.lengths):
        if level < len(weight.lengths):
            data = checks.require(
                data, tf.reduce_all(length.lengths == weight.lengths[level].lengths), message
            )
        else:
            data = segments.repeat_rows(data, values.lead_of(value.lengths[: level + 1]).splits)
    return tf.broadcast_to(data, tf.shape(entries(value)))
