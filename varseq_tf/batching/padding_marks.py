"""A mask that marks padding, however it is passed, is just the lengths."""

import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import aligning, dataflow, values
from varseq_tf.batching.traces import Trace
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch


def narrowed(tensor: Batch, mask: Batch) -> Batch:
    """The tensor with the mask attached, on top of any that it has."""
    mask, before = tf.cast(sequences.without_mask(mask), tf.bool), keras_names.get_mask(tensor)
    if before is not None and type(before) is type(mask):
        mask = tf.ragged.map_flat_values(tf.logical_and, before, mask)
    return keras_names.with_mask(sequences.without_mask(tensor), mask)


def between_ends(mask: tf.Tensor) -> tf.Tensor:
    """False on the padding at either end. A masked step inside a row is there when the row is alone, too."""
    counts = tf.cumsum(real := tf.cast(tf.cast(mask, tf.bool), tf.int32), 1)
    return (counts > 0) & (counts - real < tf.reduce_sum(real, 1, keepdims=True))


def is_bare(value: Value) -> bool:
    """Whether it is a dense sequence that does not say which of its steps are real."""
    is_sequence = len(value.lengths) == 1 and value.dims[:2] == (ROW, *value.lengths)
    return is_sequence and isinstance(value.batch, tf.Tensor) and not sequences.has_lengths(value.batch)


def with_mask(value: Value, batch: Batch) -> Value:
    """`batch` is the value with a new mask, which leaves each step in its place."""
    widths = [length.width for length in value.lengths] or list(value.dims[1:])
    new = values.from_batch(value.rows, batch, [None, *widths, *batch.shape[1 + len(widths) :]])
    for length in new.lengths:
        if not any(length is old for old in value.lengths):
            length.moved = any(old.moved for old in value.lengths)
            length.origins = value.lengths[0].origins if value.lengths else value.origins
    new.is_late = value.is_late
    return new


def without_padding(trace: Trace, given: list[Value]) -> list[Value]:
    """Dense inputs lose the padding that the code itself looks for in them."""
    if not any(map(is_bare, given)):
        return given
    given = list(given)
    for place, find in dataflow.padding_finders(trace).items():
        if is_bare(value := given[place]) and (mask := find(value.batch)).shape.rank == 2:
            given[place] = with_mask(value, narrowed(value.batch, between_ends(mask)))
    return given


def masked(value: Value, mask: Value) -> Value:
    """Without the steps at which the mask is false."""
    if not mask.constant and not value.lengths and mask.dims == value.dims[:2] and not value.shared:
        values.to_batch(value), values.to_batch(mask)
        value, mask = values.as_steps(value), values.as_steps(mask)
    if mask.constant or not mask.lengths or not values.is_batch(value):
        return value
    if value.dims[1:2] == (*value.lengths[:1],):
        value, mask = aligning.joined([value, mask], [[1, 1]])
    if mask.dims != value.dims[: len(mask.dims)] or list(mask.dims[1:]) != mask.lengths:
        return value
    new = with_mask(value, narrowed(values.to_batch(value), values.to_batch(mask)))
    new.unmasked = value if len(value.lengths) == 1 else None
    return new
