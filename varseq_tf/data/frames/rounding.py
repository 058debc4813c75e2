"""Refuses a column that would lose its meaning in float32. An ordinary measurement may be rounded."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from varseq_tf.data.frames import columns
from varseq_tf.data.frames.grouping import Grouping

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_EXACT = 2**24  # float32 holds every whole number up to this one.
_NOISE = 1e-13  # Floats that differ by a smaller share are one number, as 0.3 and 0.1 + 0.2 are.
_MOST_LOST = 0.01  # the share of a column's changes, by size, that rounding may blur
_PROBLEM = "has numbers that float32 cannot hold"
_REMEDY = (
    "Subtract a starting value, or take differences. For times, use `time_gap=True`; for codes, "
    '`categorical_columns`. If seven digits are enough, convert the column with astype("float32").'
)


def check_values(column: pd.Series, values: np.ndarray) -> None:
    """Each number must stay finite. Whole numbers, such as counts and codes, must stay exact."""
    if values.min() >= -_LARGEST_EXACT and values.max() <= _LARGEST_EXACT:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(np.float32)
        columns.refuse(column, ~np.isfinite(cast), "is infinite in float32", "Rescale it, or drop such rows.")
        changed = cast.astype(values.dtype) != values
    # Integers become floats beside a missing value. Past 2**53 every float is whole, which says nothing.
    if values.dtype.kind != "f" or ((values == np.round(values)) & (np.abs(values) < 2**53)).all():
        columns.refuse(column, changed, _PROBLEM, _REMEDY)


def check_steps(column: pd.Series, values: np.ndarray, grouping: Grouping) -> None:
    """The changes from step to step must survive, and so must those from one sequence to the next."""
    if _are_exact(values):
        return
    seen, order = columns.observed(column), grouping.order
    firsts = order[grouping.starts]
    firsts = firsts[seen[firsts]]
    _refuse_blurred(column, values[firsts], firsts, True)

    follows = np.ones(len(order), bool)
    follows[grouping.starts] = False
    # Putting a whole column in order is slow. Mostly a sample's changes outweigh all that could be blurred.
    before, after = order[:-1:17], order[1::17]
    sample = np.abs(_subtract(values[after], values[before]))[follows[1::17] & seen[before] & seen[after]]
    largest = np.float32(max(-float(values.min()), float(values.max())))
    if sample.sum() * _MOST_LOST > 8 * float(np.spacing(largest)) * len(order):
        return
    seen = seen[order]
    order, sequences = order[seen], np.cumsum(~follows)[seen]
    _refuse_blurred(column, values[order], order, sequences[1:] == sequences[:-1])


def check_sequences(column: pd.Series, values: np.ndarray, grouping: Grouping) -> None:
    """As `check_steps`, for one value for each sequence."""
    if not _are_exact(values):
        _refuse_blurred(column, values, grouping.order[grouping.starts], True)


def _are_exact(values: np.ndarray) -> bool:
    if values.dtype.kind in "iu":
        return bool(values.min() >= -_LARGEST_EXACT and values.max() <= _LARGEST_EXACT)
    return values.dtype.kind != "f" or values.dtype.itemsize <= 4


def _subtract(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Integers are subtracted before they become floats, since float64 may not hold them either."""
    kind = np.float64 if after.dtype.kind == "f" else np.int64
    return np.subtract(after.astype(kind), before.astype(kind)).astype(np.float64)


def _refuse_blurred(
    column: pd.Series, values: np.ndarray, rows: np.ndarray, counted: np.ndarray | bool
) -> None:
    """Any long column has a few neighbours that round to one number, so these are weighed against all."""
    with np.errstate(over="ignore", invalid="ignore"):
        changes = _subtract(values[1:], values[:-1])
        sizes = np.abs(changes) * counted
        blurred = np.abs(np.diff(values.astype(np.float32)) - changes) > sizes / 4
    blurred &= sizes > (_NOISE * np.abs(values[1:]) if values.dtype.kind == "f" else 0)
    if sizes[blurred].sum() > sizes.sum() * _MOST_LOST:
        bad = np.zeros(len(column), bool)
        bad[rows[1:][blurred]] = True
        columns.refuse(column, bad, f"{_PROBLEM} apart", _REMEDY)
