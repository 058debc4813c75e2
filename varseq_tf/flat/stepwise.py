"""Runs a function that treats each step by itself on the real steps of several inputs at once."""

import enum
from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.flat import checks, host, segments, sequences
from varseq_tf.flat.aliases import Batch, Function, Nested
from varseq_tf.flat.sequences import Sequences

UNEQUAL = "The inputs of '{name}' must have equal lengths, but row {{}} has {{}} steps and {{}}."


class Role(enum.Enum):
    STEPS = enum.auto()  # an entry for each step. Padded with no mask, it follows the mask of another input.
    ROWS = enum.auto()  # an entry for each row, which is repeated to its steps


def run(
    function: Function, inputs: Sequence[Batch], roles: Sequence[Role], *, name: str, moved: bool
) -> Nested:
    """Gives `function` the flat values `[N, ...]`, and returns its outputs in the form of the inputs.

    Steps are paired by their position, and a step counts if it is real in any input, as in Keras. If some
    input may have `moved` since the model got it, as after pooling, they are paired by their order.
    """
    if not any(map(sequences.has_lengths, inputs)):
        return function(list(inputs))
    stepped = [tensor for tensor, role in zip(inputs, roles, strict=True) if role is Role.STEPS]
    one_form = len({isinstance(tensor, tf.RaggedTensor) for tensor in stepped}) == 1
    # Steps that still share their row splits, and have no masks, are where they were.
    splits = {id(getattr(tensor, "row_splits", tensor)) for tensor in stepped}
    moved = moved and (len(splits) > 1 or any(keras_names.get_mask(own) is not None for own in stepped))
    by_position = len(stepped) == 1 or (one_form and not moved) or sequences.depth(stepped[0]) > 1
    steps, flat = (_by_position if by_position else _by_order)(stepped, name)
    remaining = iter(flat)
    values = [
        next(remaining) if role is Role.STEPS else _repeated(tensor, steps, name)
        for tensor, role in zip(inputs, roles, strict=True)
    ]
    return keras.tree.map_structure(steps.restore, run(function, values, roles, name=name, moved=False))


def _repeated(tensor: tf.Tensor, steps: Sequences, name: str) -> tf.Tensor:
    return segments.repeat_rows(checks.same_rows(tensor, steps.rows, name), steps.row_splits)


def _by_position(inputs: list[Batch], name: str) -> tuple[Sequences, list[Batch]]:
    first, *others = inputs
    if not others:
        steps = sequences.outer_steps(first)
        return steps, [steps.values]
    masks = [keras_names.get_mask(tensor) if sequences.has_lengths(tensor) else None for tensor in inputs]
    inputs = [first, *(_on_same_places(tensor, first, name) for tensor in others)]
    present = list({id(mask): mask for mask in masks if mask is not None}.values())
    union = None
    # Ragged input with no mask is all real. Padded input with no mask has lost it, and follows the others.
    if present and not (isinstance(first, tf.RaggedTensor) and any(mask is None for mask in masks)):
        union = present[0]
        for mask in present[1:]:
            union = tf.ragged.map_flat_values(tf.logical_or, union, mask)
    all_steps = [sequences.outer_steps(sequences.without_mask(tensor), union) for tensor in inputs]
    return all_steps[0], [steps.values for steps in all_steps]


def _on_same_places(tensor: Batch, first: Batch, name: str) -> Batch:
    if not isinstance(tensor, tf.RaggedTensor):
        message = f"The inputs of '{name}' must be padded alike, got the shapes {{}} and {{}}."
        return checks.require_equal(tensor, tf.shape(first)[:2], tf.shape(tensor)[:2], message)
    if tensor.row_splits is first.row_splits:
        return tensor
    with host.scope():
        expected, got = (tf.cast(own.row_lengths(), tf.int64) for own in (first, tensor))
        got = checks.same_rows(got, tf.size(expected), name)
        same = expected == got
    return checks.require_rows(tensor, same, UNEQUAL.format(name=name), expected, got)


def _by_order(inputs: list[Batch], name: str) -> tuple[Sequences, list[Batch]]:
    """A row of one step is repeated to the length of the others, as it would be broadcast alone."""
    first = sequences.from_input(next(filter(sequences.has_lengths, inputs)))
    follows = None if first.is_ragged else first.mask
    all_steps = [sequences.from_input(t, None if sequences.has_lengths(t) else follows) for t in inputs]
    lengths = all_steps[0].lengths
    for steps in all_steps[1:]:
        own = checks.same_rows(steps.lengths, tf.size(lengths), name)
        fits = (own == lengths) | (own == 1) | (lengths == 1)
        own = checks.require_rows(own, fits, UNEQUAL.format(name=name), lengths, own)
        lengths = tf.where(lengths == 1, own, lengths)
    times, row_splits = segments.times(lengths)
    rows = segments.row_ids(row_splits)

    def take(steps: Sequences) -> tf.Tensor:
        last = tf.gather(steps.row_splits, rows + 1) - 1
        return segments.take(steps.values, tf.minimum(tf.gather(steps.row_splits, rows) + times, last))

    places = segments.by_splits(times, row_splits)
    width = None if first.is_ragged else next((t.shape[1] for t in inputs if t.shape[1] != 1), None)
    return sequences.from_input(first.refit(places, width)), list(map(take, all_steps))
