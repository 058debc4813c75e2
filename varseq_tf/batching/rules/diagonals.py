"""Bands and diagonals of a table of steps against steps, as masks are made from."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from varseq_tf.batching import aligning, patterns, values
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import layout, reductions
from varseq_tf.batching.values import Value


def _band(x: Value, behind: Value, ahead: Value) -> Value:
    need(values.is_table(x.lengths) and list(x.dims[-2:]) == x.lengths)
    rows, columns = layout.positions(x.lengths[0], after=1), layout.positions(x.lengths[1])

    def inside(row: tf.Tensor, column: tf.Tensor, *limits: tf.Tensor) -> tf.Tensor:
        before, after = (tf.cast(limit, tf.int64) for limit in limits)
        return ((row - column <= before) | (before < 0)) & ((column - row <= after) | (after < 0))

    def data() -> tf.Tensor:
        kept = aligning.apply(inside, rows, columns, behind, ahead)
        return aligning.apply(lambda keep, x: tf.where(keep, x, tf.zeros([], x.dtype)), kept, x).data

    result, before, after = x.like(data), behind.constant, ahead.constant
    if before is not None and after is not None:
        late = patterns.Cases((patterns.Ahead(-int(before) - 1),), np.array([before < 0, True]))
        early = patterns.Cases((patterns.Ahead(int(after)),), np.array([True, after < 0]))
        cases = [late, early, x.cases]
        result.cases = patterns.combined(lambda a, b, x: np.where(a & b, x, np.zeros_like(x)), cases)
    return result


def _as_diagonal(x: Value, offset: Value, rows: Value, columns: Value, filler: Value) -> Value:
    need([value.constant for value in (offset, rows, columns, filler)] == [0, -1, -1, 0] and not offset.dims)
    column = layout.expanded(x, len(x.dims))
    return _band(aligning.broadcast(column, [*x.dims, x.dims[-1]]), offset, offset)


def _diagonal_of(x: Value, offset: Value, filler: Value) -> Value:
    need(offset.constant == 0 and not offset.dims and x.dims[-1] is x.dims[-2] and x.dtype.is_floating)
    last = [len(x.dims) - 1]
    return layout.squeezed(reductions.reduced("Sum", _band(x, offset, offset), last), last)


def _with_diagonal(x: Value, diagonal: Value, offset: Value) -> Value:
    need(offset.constant == 0 and not offset.dims and x.dims[-1] is x.dims[-2])
    is_on = _band(values.filled(x.rows, x.dims[-2:], True, tf.bool), offset, offset)
    return aligning.apply(tf.where, is_on, layout.expanded(diagonal, len(diagonal.dims)), x)


# For an input whose last axis holds steps.
ON_STEPS: dict[str, Callable[..., Value]] = {"MatrixBandPart": _band, "MatrixDiagV3": _as_diagonal}
ON_STEPS |= {"MatrixDiagPartV3": _diagonal_of, "MatrixSetDiagV3": _with_diagonal}
