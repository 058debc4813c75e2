"""Finds a table's columns and reads one of them, in the table's own order."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_LARGEST_EXACT = 2**24  # float32 holds every whole number up to this one.


def as_pandas(frame: Any) -> pd.DataFrame:
    if not hasattr(frame, "iloc") and hasattr(frame, "to_pandas"):
        table, frame = frame, frame.to_pandas()
        # Beside a null, whole numbers become floats, which cannot hold the large ones.
        if any(own.dtype == float and own.hasnans and own.abs().max() >= 2**53 for _, own in frame.items()):
            frame = table.to_pandas(integer_object_nulls=True)
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise ValueError(
            f"Expected a pandas DataFrame, a Polars DataFrame or an Arrow Table, got a "
            f"{type(frame).__name__}. Convert it with pandas.DataFrame, or collect() a lazy one."
        )
    return frame


def listed(names: Iterable[Hashable] | None) -> list[Hashable]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


def require(frame: pd.DataFrame, names: Iterable[Hashable]) -> None:
    present = list(frame.columns)
    for name in names:
        if name not in present:
            raise ValueError(
                f"The table has no column {name!r}, only {present}. If these look wrong, check read_csv's "
                "`sep`, `header`, `skiprows`, `skipinitialspace` and `encoding`; for an index, call "
                "reset_index()."
            )
        if present.count(name) > 1:
            raise ValueError(
                f"The table has {present.count(name)} columns named {name!r}. Rename or drop all but one."
            )


def others(frame: pd.DataFrame, named: list[Hashable]) -> list[Hashable]:
    """The columns that are features by default."""
    names = [name for name in frame.columns if name not in named]
    if nameless := [name for name in names if str(name).startswith("Unnamed: ")]:
        raise ValueError(
            f"Column {nameless[0]!r} has no name in the file: it may be a saved index, or come from a "
            "trailing separator. Drop it, or list `feature_columns`."
        )
    return names


def refuse(column: pd.Series, bad: np.ndarray, problem: str, remedy: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        value, index = column.iloc[row : row + 1].tolist()[0], column.index[row : row + 1].tolist()[0]
        where = f"row {row}" if isinstance(index, int) and index == row else f"row {index!r} (position {row})"
        raise ValueError(f"Column {column.name!r} {problem}, first at {where}: {value!r}. {remedy}")


def refuse_missing(column: pd.Series, remedy: str) -> None:
    refuse(column, column.isna().to_numpy(), "has a missing value", remedy)


def observed(column: pd.Series) -> np.ndarray:
    return np.asarray(column.notna())


def as_numbers(column: pd.Series, remedy: str) -> np.ndarray:
    """0 where a value is missing. Text is never parsed: "1,234" has two meanings."""
    seen = observed(column)
    values = np.asarray((column if seen.all() else column[seen]).to_numpy())
    if values.dtype.kind not in "biuf":
        import pandas as pd

        if len(values) and isinstance(values[0], list | np.ndarray):
            refuse(
                column, seen, "holds lists", "If each is a sequence, pass the column to vs.ragged instead."
            )
        is_number = np.array([isinstance(value, numbers.Number | np.bool_) for value in values], bool)
        is_text = ~is_number | (values.dtype.kind != "O")
        unreadable = is_text & pd.isna(pd.to_numeric(values, errors="coerce"))
        bad = _spread(unreadable if unreadable.any() else is_text, seen, False)
        refuse(column, bad, "holds text or other non-numbers", remedy)
        values = np.array(values.tolist(), dtype=None if all(isinstance(v, int) for v in values) else float)
    return _spread(values, seen, 0)


def as_feature(column: pd.Series) -> np.ndarray:
    """The column's numbers, checked to fit float32 but not yet cast."""
    remedy = (
        "Convert it with pandas.to_numeric, after removing units; or give read_csv `decimal=','`, "
        "`thousands` or `na_values`; or list it in `categorical_columns`; or leave it out of "
        "`feature_columns`."
    )
    values = as_numbers(column, remedy)
    check_float32(column, values)
    return values


def check_float32(column: pd.Series, values: np.ndarray) -> None:
    if values.min() >= -_LARGEST_EXACT and values.max() <= _LARGEST_EXACT:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(np.float32)
        changed = cast.astype(values.dtype) != values
    refuse(column, ~np.isfinite(cast), "is infinite in float32", "Rescale it, or drop such rows.")
    # Integers become floats beside a missing value. A time in seconds may have a fraction, and then shows
    # by lying far from 0 for its spread.
    is_whole = values.dtype.kind != "f" or bool((values == np.round(values)).all())
    is_offset = np.ptp(values[values != 0].astype(float)) < np.abs(cast).max() / 2
    if changed.any() and (is_whole or is_offset):
        row = int(changed.argmax())
        warnings.warn(
            f"Column {column.name!r} has numbers that float32 cannot hold: {values[row]} becomes "
            f"{cast[row]:.0f}. Subtract a starting value or rescale it. For times, use `time_gap=True`; for "
            "codes, use `categorical_columns`.",
            stacklevel=6,
        )


def as_categories(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A code for each row, and the text of each code. A missing value has code 0, whose text is empty."""
    codes, values = column.factorize()
    if values.dtype.kind == "f":
        is_large = np.append(abs(values.to_numpy()) >= 2**53, False)[codes]
        refuse(column, is_large, "has codes too large for floats", 'Read the column as text, or as "Int64".')
    texts = [_text(value) for value in values]
    spaced = np.array([text != text.strip() for text in texts] + [False])
    remedy = f"Remove them with frame[{column.name!r}].str.strip(), or give read_csv `skipinitialspace=True`."
    refuse(column, spaced[codes], "has a category with spaces around it", remedy)
    # Two values may have one text, as 1 and "1" do.
    distinct, merged = np.unique(np.array(["", *texts], object), return_inverse=True)
    return merged[codes + 1], distinct


def _text(value: Any) -> str:
    """One missing value turns a column of codes into floats, which must not rename its categories."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)


def as_labels(column: pd.Series) -> np.ndarray:
    """The values in their own type, and 0 or empty text where one is missing."""
    seen = observed(column)
    if not seen.any():
        return np.zeros(len(column), np.float32)
    values = np.asarray((column if seen.all() else column[seen]).infer_objects().to_numpy())
    return _spread(values, seen, "" if isinstance(values[0], str) else 0)


def _spread(values: np.ndarray, seen: np.ndarray, filler: object) -> np.ndarray:
    if len(values) == len(seen):
        return values
    spread = np.full(len(seen), filler, values.dtype)
    spread[seen] = values
    return spread
