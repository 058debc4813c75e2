"""What a recurrent layer reads: one batch of sequences or several, and where their pieces start."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf.flat import checks, sequences, stepwise
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.flat.stepwise import Role

_EXACT = 2**24  # Whole numbers up to this keep their value in float32.


class Members(NamedTuple):
    """Several inputs travel as one, side by side. These are the specs of one step of each."""

    specs: tuple[tf.TensorSpec, ...] = ()

    def apart(self, joined: tf.Tensor) -> tf.Tensor | tuple[tf.Tensor, ...]:
        if not self.specs:
            return joined
        pieces = tf.split(joined, [math.prod(own.shape[1:]) for own in self.specs], 1)
        return tuple(
            tf.cast(piece if own.shape.rank == 2 else tf.reshape(piece, [-1, *own.shape[1:]]), own.dtype)
            for piece, own in zip(pieces, self.specs, strict=True)
        )


class Reading(NamedTuple):
    steps: Sequences
    members: Members = Members()
    reset: tf.Tensor | None = None  # [N]: true where a new piece starts


def are_several(shape: Nested) -> bool:
    return isinstance(shape, list | tuple) and any(isinstance(own, list | tuple) for own in shape)


def has_steps(shape: Shape) -> bool:
    """Otherwise the member has one vector for each row."""
    return len(shape) > 2 or tuple(shape[1:]) == (None,)


def step_shape(shape: Shape) -> tuple[int | None, ...]:
    return (shape[0], *shape[1 + has_steps(shape) :])


def leader(shapes: Sequence[Shape], name: str) -> int:
    """The first member that has steps."""
    index = next((index for index, own in enumerate(shapes) if has_steps(own)), None)
    if index is None:
        raise ValueError(
            f"Layer '{name}' expected at least one batch of sequences, [rows, steps, features], got "
            f"{list(shapes)}. Turn a list of arrays into one tensor with vs.ragged."
        )
    return index


def joined(members: Sequence[Batch], layer: keras.Layer, dtype: str) -> tuple[Batch, Members]:
    leader([own.shape for own in members], layer.name)
    roles = [Role.STEPS if has_steps(own.shape) else Role.ROWS for own in members]
    specs = tuple(tf.TensorSpec([None, *step_shape(own.shape)[1:]], own.dtype) for own in members)
    if not all(own.shape[1:].is_fully_defined() for own in specs):
        raise ValueError(
            f"Layer '{layer.name}' expected inputs whose steps have one fixed shape, got "
            f"{[own.shape for own in members]}. Build them with vs.ragged, which keeps the features dense."
        )

    def join(flat: list[tf.Tensor]) -> tf.Tensor:
        pieces = []
        for piece, spec in zip(flat, specs, strict=True):
            if piece.dtype.is_integer and dtype == "float32":
                message = (
                    f"Layer '{layer.name}' expected whole numbers up to {_EXACT:,}. Embed larger ids first."
                )
                piece = checks.require(
                    piece, tf.reduce_all(tf.abs(tf.cast(piece, tf.int64)) <= _EXACT), message
                )
            pieces.append(tf.reshape(tf.cast(piece, dtype), [-1, math.prod(spec.shape[1:])]))
        return tf.concat(pieces, 1)

    if not any(map(sequences.has_lengths, members)):  # Every step is real, and the result is dense.
        first = sequences.from_input(members[roles.index(Role.STEPS)])
        ragged = [
            sequences.to_ragged(m) if role is Role.STEPS else m
            for m, role in zip(members, roles, strict=True)
        ]
        return first.restore(stepwise.run(join, ragged, roles, name=layer.name, moved=False).values), Members(
            specs
        )
    return stepwise.run(join, members, roles, name=layer.name, moved=False), Members(specs)


def flags(reset: Batch, steps: Sequences, name: str) -> tf.Tensor:
    """One for each real step."""
    if reset.shape.rank != 2 and reset.shape[2:] != [1]:
        raise ValueError(
            f"Layer '{name}' expected `reset` of shape [rows, steps], with a boolean for each step, got "
            f"{reset.shape}."
        )
    is_alike = isinstance(reset, tf.RaggedTensor) == steps.is_ragged
    own = sequences.from_input(reset, steps.mask if is_alike else None)
    lengths = checks.same_rows(own.lengths, steps.rows, name)
    message = (
        f"Layer '{name}' expected a `reset` for each step, but row {{}} has {{}} steps and {{}} of them."
    )
    values = checks.require_rows(own.values, lengths == steps.lengths, message, steps.lengths, lengths)
    return tf.reshape(tf.cast(values, tf.bool), [-1])
