"""Broadcasts, slices and reductions along the axes of one row, as views of its flat vector."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from varseq_tf.engines.programs import vectors
from varseq_tf.engines.programs.step_graph import NoProgram
from varseq_tf.engines.programs.vectors import Span, Value, view

MOST_PIECES = 64  # A view has two axes, so a third is written out piece by piece.


def _around(shape: Sequence[int], axis: int) -> tuple[int, int]:
    return math.prod(shape[:axis]), math.prod(shape[axis + 1 :])


def piecewise(value: Value, count: int, function: Callable[[Value], Value]) -> Value:
    if count > MOST_PIECES:
        raise NoProgram("the cell works along the middle one of three long axes")
    size = value.size // count
    return vectors.side_by_side([function(view(value, Span(i * size, 1, 0, size))) for i in range(count)])


def _merged(shape: Sequence[int], flags: Iterable[bool]) -> list[tuple[bool, int]]:
    """Neighbouring axes with the same flag, as one. Axes of size 1 are left out."""
    pairs = [(flag, size) for flag, size in zip(flags, shape, strict=True) if size != 1]
    return [(flag, math.prod(n for _, n in run)) for flag, run in itertools.groupby(pairs, lambda p: p[0])]


def broadcast(value: Value, shape: Sequence[int], to: Sequence[int]) -> Value:
    outer = 1
    for is_new, size in _merged(to, [own == 1 for own in [*[1] * (len(to) - len(shape)), *shape]]):
        if is_new and value.size == outer:
            value = view(value, Span(0, outer, 1, size, True))
        elif is_new:
            value = piecewise(
                value, outer, functools.partial(view, span=Span(0, size, 0, value.size // outer))
            )
        outer *= size
    return value


def reduce(op: str, value: Value, shape: Sequence[int], axes: Iterable[int]) -> Value:
    """`op` is "sum" or "max"."""
    inner, chosen = 1, set(axes)
    for is_reduced, size in reversed(_merged(shape, [axis in chosen for axis in range(len(shape))])):
        outer = value.size // (size * inner)
        if not is_reduced:
            inner *= size
        elif inner == 1:
            value = vectors.reduce(op, value, outer, size)
        elif op == "sum":
            value = piecewise(
                value, outer, functools.partial(vectors.reduce, "sum_lines", lines=size, width=inner)
            )
        else:
            raise NoProgram("the cell takes a maximum along an axis that is not the last")
    return value


def sliced(value: Value, shape: Sequence[int], axis: int, part: range) -> Value:
    (outer, inner), size = _around(shape, axis), shape[axis]
    if not part:
        raise NoProgram("the cell makes a tensor of no entries")
    if part.step == 1 or len(part) == 1:
        return view(value, Span(part.start * inner, outer, size * inner, len(part) * inner))
    if part.step < 0:
        raise NoProgram("the cell reverses its features")
    span = Span(part.start * inner, len(part), part.step * inner, inner)
    return piecewise(value, outer, lambda own: view(own, span))
