"""What is known of a value's numbers before it is computed: enough to tell a causal or a padding mask.

Each fact holds for all of a value's features alike. A `side` says which of its axes of steps is meant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from varseq_tf.batching.values import Value

_MOST_QUESTIONS = 4


class Ahead(NamedTuple):
    """Whether the step of side 1 lies more than this far after that of side 0."""

    steps: int


class Flag(NamedTuple):
    """Whether a boolean sequence is true at the step of that side."""

    value: "Value"
    side: int


class Cases(NamedTuple):
    """The value is `table[answers]`, for the answers to a few questions. With none it is a constant."""

    questions: tuple[Ahead | Flag, ...]
    table: np.ndarray

    def moved(self, sides: Sequence[int]) -> "Cases":
        """`sides` has the new side of each old one."""
        questions, table = list(self.questions), self.table
        for axis, question in enumerate(questions):
            if isinstance(question, Flag):
                questions[axis] = question._replace(side=sides[question.side])
            elif sides[0] > sides[1]:
                questions[axis], table = Ahead(-question.steps - 1), np.flip(table, axis)
        return Cases(tuple(questions), table)


class Ramp(NamedTuple):
    """The value is `offset`, plus each side's slope times the position of its step."""

    slopes: tuple[float, float]
    offset: float

    def moved(self, sides: Sequence[int]) -> "Ramp":
        slopes = dict(zip(sides, self.slopes, strict=False))
        return Ramp((slopes.get(0, 0), slopes.get(1, 0)), self.offset)

    def plus(self, other: "Ramp") -> "Ramp":
        slopes = self.slopes[0] + other.slopes[0], self.slopes[1] + other.slopes[1]
        return Ramp(slopes, self.offset + other.offset)

    def times(self, factor: float) -> "Ramp":
        return Ramp((self.slopes[0] * factor, self.slopes[1] * factor), self.offset * factor)


def constant(number: object) -> Cases:
    return Cases((), np.asarray(number))


def combined(function: Callable[..., np.ndarray], inputs: Sequence[Cases | None]) -> Cases | None:
    """`function` works on the tables, entry by entry."""
    given = [cases for cases in inputs if cases]
    questions = tuple(dict.fromkeys(question for cases in given for question in cases.questions))
    if len(given) < len(inputs) or len(questions) > _MOST_QUESTIONS:
        return None

    def spread(cases: Cases) -> np.ndarray:
        table = cases.table.reshape(cases.table.shape + (1,) * (len(questions) - cases.table.ndim))
        axes = list(map(questions.index, cases.questions))
        return np.moveaxis(table, list(range(len(axes))), axes)

    table = np.broadcast_to(function(*map(spread, given)), (2,) * len(questions))
    matters = [not np.array_equal(table.take(0, axis), table.take(1, axis)) for axis in range(table.ndim)]
    kept = tuple(question for question, flag in zip(questions, matters, strict=True) if flag)
    return Cases(kept, np.array(table[tuple(slice(None) if flag else 0 for flag in matters)]))


def of_ramps(kind: str, ramps: Sequence[Ramp]) -> Ramp | Cases | None:
    """What an operation of this type makes of them."""
    if kind in ("Add", "AddV2"):
        return functools.reduce(Ramp.plus, ramps)
    if kind == "Neg":
        return ramps[0].times(-1)
    if kind == "Mul":
        first, second = sorted(ramps, key=lambda ramp: any(ramp.slopes))
        return None if any(first.slopes) else second.times(first.offset)
    if kind not in ("Sub", "Greater", "GreaterEqual", "Less", "LessEqual"):
        return None
    gap = ramps[0].plus(ramps[1].times(-1))
    if kind == "Sub":
        return gap
    gap = gap.times(-1) if kind in ("Less", "GreaterEqual") else gap
    if gap.slopes not in ((-1, 1), (1, -1)) or gap.offset != int(gap.offset):
        return None
    is_positive = Cases((Ahead(-int(gap.offset)),), np.array([False, True]) ^ kind.endswith("Equal"))
    return is_positive if gap.slopes[1] == 1 else is_positive.moved([1, 0])
