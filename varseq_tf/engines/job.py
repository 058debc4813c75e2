"""What every engine is given and what it returns.

N real steps, B rows, F features, U units, G gates, D directions. Where there are two directions
they lie side by side on the last axis.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import tensorflow_names


@dataclasses.dataclass(frozen=True)
class Cell:
    kind: Literal["lstm", "gru", "simple"]
    units: int
    activation: Callable[[tf.Tensor], tf.Tensor]
    recurrent_activation: Callable[[tf.Tensor], tf.Tensor] | None = None
    reset_after: bool = False

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def gates(self) -> int:
        return {"lstm": 4, "gru": 3, "simple": 1}[self.kind]


class Custom(NamedTuple):
    """A cell whose maths only the cell itself knows."""

    compile: Callable[[], object]  # It returns an exception if the cell has no program.


class Weights(NamedTuple):
    kernel: tf.Tensor  # [F, G U], gates in Keras's order
    recurrent_kernel: tf.Tensor  # [U, G U]
    bias: tf.Tensor  # [G U]; [2, G U] for a GRU that resets after


class Result(NamedTuple):
    sequences: tf.Tensor | None  # [N, D U], each output at the position of its input step
    states: list[tf.Tensor]  # [B, D U] each; the first is also the last output


@dataclasses.dataclass(frozen=True)
class Job:
    cell: Cell
    values: tf.Tensor  # [N, F]
    row_splits: tf.Tensor  # [B + 1], int64
    weights: list[Weights]  # one for each direction
    initial_states: list[tf.Tensor]  # [B, D U] each; none for zeros
    reverse: bool = False  # of the first direction; a second runs the other way
    input_mask: tf.Tensor | None = None  # [B, D F]: dropout, the same at every step
    recurrent_mask: tf.Tensor | None = None  # [B, D U]
    return_sequences: bool = False
    recompute: bool = False
    training: bool = False
    bfloat16: bool = False  # whether the factors of products may be rounded to it
    exporting: bool = dataclasses.field(default_factory=lambda: targets.current().exporting)

    @property
    def differentiable(self) -> list[tf.Tensor]:
        return list(tf.nest.flatten([self.values, self.weights, self.initial_states]))

    @property
    def expects_gradient(self) -> bool:
        """A hint only: a graph cannot see a tape that will be opened around it."""
        return tensorflow_names.is_watched(self.differentiable) or (
            self.training and not tf.executing_eagerly()
        )

    def with_differentiable(self, tensors: Iterable[tf.Tensor]) -> "Job":
        structure = [self.values, self.weights, self.initial_states]
        values, weights, states = tf.nest.pack_sequence_as(structure, list(tensors))
        return dataclasses.replace(self, values=values, weights=weights, initial_states=states)

    def directions(self) -> list["Job"]:
        """One job for each direction, with explicit initial states."""
        count = len(self.weights)

        def part(tensor: tf.Tensor | None, index: int) -> tf.Tensor | None:
            return tensor if tensor is None or count == 1 else tf.split(tensor, count, axis=1)[index]

        zeros = tf.zeros([tf.size(self.row_splits) - 1, self.cell.units], self.values.dtype)
        return [
            dataclasses.replace(
                self,
                weights=[weights],
                initial_states=[part(s, index) for s in self.initial_states] or [zeros] * self.cell.states,
                reverse=self.reverse != (index == 1),
                input_mask=part(self.input_mask, index),
                recurrent_mask=part(self.recurrent_mask, index),
            )
            for index, weights in enumerate(self.weights)
        ]


Engine = Callable[[Job], Result]


def side_by_side(results: list[Result]) -> Result:
    if len(results) == 1:
        return results[0]
    return Result(*tf.nest.map_structure(lambda a, b: a if a is None else tf.concat([a, b], -1), *results))
