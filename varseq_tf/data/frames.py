"""From a long table, with one row for each step, to ragged sequences."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.data import conversion


class FrameData(NamedTuple):
    x: tf.RaggedTensor  # [sequences, (steps), features], float32
    y: Any  # an array [sequences], ragged [sequences, (steps)], or None
    ids: np.ndarray  # [sequences], in order of first appearance


def from_frame(
    frame: Any,
    *,
    id_column: Hashable,
    time_column: Hashable | None = None,
    feature_columns: Sequence[Hashable] | None = None,
    label_column: Hashable | None = None,
    step_label_column: Hashable | None = None,
) -> FrameData:
    """A pandas table with one row for each step, as a named tuple `(x, y, ids)`.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"unit": ["b", "a", "b"], "day": [2, 1, 1], "heat": [0.5, 7.0, 0.25]})
    >>> data = vs.data.from_frame(table, id_column="unit", time_column="day")
    >>> data.ids.tolist(), data.x.to_list()
    (['b', 'a'], [[[0.25], [0.5]], [[7.0]]])

    Args:
        frame: A DataFrame, its rows in any order.
        id_column: Which sequence a row belongs to; of any type.
        time_column: Numbers or datetimes that order the steps. By default the table's order is kept.
        feature_columns: Numeric or boolean. By default all the columns not named here.
        label_column: One label for each sequence.
        step_label_column: One label for each step.
    """
    if not hasattr(frame, "iloc") or not hasattr(frame, "columns"):
        raise ValueError(
            f"Expected a pandas DataFrame, got a {type(frame).__name__}. Convert it with pandas.DataFrame."
        )
    if label_column is not None and step_label_column is not None:
        raise ValueError(
            "Expected `label_column` or `step_label_column`, got both. Call from_frame once for each."
        )
    label = step_label_column if label_column is None else label_column
    named = [name for name in (id_column, time_column, label) if name is not None]
    features = _feature_names(frame, named, feature_columns)
    if len(frame) == 0:
        raise ValueError("The table is empty. Pass at least one row.")
    for name in [*named, *features]:
        remedy = "Drop such rows with dropna, or fill them with fillna or interpolate."
        _refuse(frame, name, frame[name].isna().to_numpy(), "has a missing value", remedy)

    codes, ids = frame[id_column].factorize()
    _check_ids(frame, id_column, codes, ids)
    order = (
        np.argsort(codes, kind="stable") if time_column is None else _order_by_time(frame, codes, time_column)
    )
    row_splits = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    values = np.empty((len(frame), len(features)), np.float32)
    for index, name in enumerate(features):
        values[:, index] = _feature(frame, name)[order]

    y = None
    if step_label_column is not None:
        y = tf.RaggedTensor.from_row_splits(
            conversion.dense(_labels(frame[label])[order], "the labels"), row_splits
        )
    elif label_column is not None:
        labels = _labels(frame[label])
        y = labels[order[row_splits[:-1]]]
        remedy = "For a label at each step, pass it as `step_label_column`."
        _refuse(frame, label, labels != y[codes], "changes within a sequence", remedy)
    return FrameData(tf.RaggedTensor.from_row_splits(values, row_splits), y, np.asarray(ids))


def _feature_names(frame: Any, named: list[Hashable], features: Sequence[Hashable] | None) -> list[Hashable]:
    columns = list(frame.columns)
    listed = features is not None
    if features is None:
        features = [name for name in columns if name not in named]
    elif isinstance(features, str):
        features = [features]
    for name in [*named, *features]:
        if name not in columns:
            raise ValueError(
                f"The table has no column {name!r}, only {columns}. If these look wrong, check read_csv's "
                "`sep`, `header`, `skiprows`, `skipinitialspace` and `encoding`; for an index, call "
                "reset_index()."
            )
        if columns.count(name) > 1:
            raise ValueError(
                f"The table has {columns.count(name)} columns named {name!r}. Rename or drop all but one."
            )
    if not listed and (nameless := [name for name in features if str(name).startswith("Unnamed: ")]):
        raise ValueError(
            f"Column {nameless[0]!r} has no name in the file: it may be a saved index, or come from a "
            "trailing separator. Drop it, or list `feature_columns`."
        )
    if len(features) == 0:
        raise ValueError(
            f"The table has no feature columns, only {columns}. Add one, or list `feature_columns`."
        )
    return list(features)


def _refuse(frame: Any, name: Hashable, bad: np.ndarray, problem: str, remedy: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        value, index = frame[name].iloc[row : row + 1].tolist()[0], frame.index[row : row + 1].tolist()[0]
        where = f"row {row}" if index == row else f"row {index!r} (position {row})"
        raise ValueError(f"Column {name!r} {problem}, first at {where}: {value!r}. {remedy}")


def _check_ids(frame: Any, name: Hashable, codes: np.ndarray, ids: Any) -> None:
    """Stray spaces would split one sequence in two, and a spreadsheet's total would become one."""
    if str(ids[-1]).strip().casefold() in ("total", "totals", "grand total", "sum"):
        only_last = (codes == len(ids) - 1) & (codes[:-1].max(initial=-1) < len(ids) - 1)
        _refuse(frame, name, only_last, "ends with a row of totals", "Drop it, or rename the id.")
    if ids.dtype.kind == "O":
        stripped = ids.map(lambda value: " ".join(value.split()) if isinstance(value, str) else value)
        remedy = f"Make the spaces uniform with frame[{name!r}].str.split().str.join(' ')."
        _refuse(frame, name, stripped.duplicated()[codes], "has ids that differ only by spaces", remedy)


def _numbers(frame: Any, name: Hashable, remedy: str) -> np.ndarray:
    """The column as numbers. Text is never parsed: "1,234" has two meanings."""
    values = frame[name].to_numpy()
    if values.dtype.kind in "biuf":
        return np.asarray(values)
    import pandas as pd

    is_text = np.array([not isinstance(value, numbers.Number | np.bool_) for value in values]) | (
        values.dtype.kind != "O"
    )
    unreadable = is_text & pd.isna(pd.to_numeric(values, errors="coerce"))
    _refuse(
        frame, name, unreadable if unreadable.any() else is_text, "holds text or other non-numbers", remedy
    )
    return np.array(values.tolist(), dtype=None if all(isinstance(v, int) for v in values) else float)


def _feature(frame: Any, name: Hashable) -> np.ndarray:
    remedy = (
        "Convert it with pandas.to_numeric, after removing units; or give read_csv `decimal=','`, "
        "`thousands` or `na_values`; or leave it out of `feature_columns`."
    )
    with np.errstate(over="ignore"):
        values = _numbers(frame, name, remedy).astype(np.float32)
    _refuse(frame, name, ~np.isfinite(values), "is infinite in float32", "Rescale it, or drop such rows.")
    return values


def _order_by_time(frame: Any, codes: np.ndarray, name: Hashable) -> np.ndarray:
    import pandas as pd

    column = frame[name]
    kind = pd.api.types.infer_dtype(column)
    if kind in ("datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period") or getattr(
        column.dtype, "ordered", False
    ):
        times = column.factorize(sort=True)[0]
    else:
        remedy = (
            "Text sorts wrongly as time: convert it with pandas.to_datetime, giving `format`, or "
            "pandas.to_numeric."
        )
        times = _numbers(frame, name, remedy)
    order = np.lexsort((times, codes))
    repeated = np.zeros(len(order), bool)
    repeated[order[1:]] = (np.diff(codes[order]) == 0) & (times[order][1:] == times[order][:-1])
    _refuse(
        frame,
        name,
        repeated,
        "repeats a time within one id",
        "Drop the repeats with drop_duplicates, or aggregate them.",
    )
    return order


def _labels(column: Any) -> np.ndarray:
    return np.asarray(column.infer_objects().to_numpy())
