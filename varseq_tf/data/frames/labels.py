"""A table's label columns, as `y` with a last axis for the columns."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from varseq_tf.data import conversion
from varseq_tf.data.frames import columns, rounding
from varseq_tf.data.frames.grouping import Grouping
from varseq_tf.flat import segments

if TYPE_CHECKING:
    import pandas as pd

_ENCODE = "Encode it as numbers, as with map({'no': 0, 'yes': 1}), which keeps a missing label missing."


def refuse_as_inputs(labels: list[Hashable], inputs: list[Hashable]) -> None:
    for name in labels:
        if name in inputs:
            raise ValueError(
                f"Column {name!r} is both a label and an input, so the model would be given the answer. Take "
                "it out of `feature_columns`, `categorical_columns` and `static_columns`. To forecast it "
                f"with vs.data.windows, make the label a copy: frame.assign(target=frame[{name!r}])."
            )


def of_sequences(labels: list[pd.Series], grouping: Grouping) -> np.ndarray:
    remedy = "For a label at each step, pass it as `step_label_column`."
    found = []
    for column in labels:
        values = _read(column, may_be_text=len(labels) == 1)
        found.append(grouping.one_for_each(column, values, remedy))
        rounding.check_sequences(column, found[-1], grouping)
    return np.stack(found, axis=1)


def of_steps(labels: list[pd.Series], grouping: Grouping) -> tf.RaggedTensor:
    """They keep their type unless one is missing, which only a float can show."""
    has_gaps = any(column.hasnans for column in labels)
    found = [_read(column, may_be_text=len(labels) == 1 and not has_gaps) for column in labels]
    as_floats = has_gaps or np.result_type(*found).kind == "f"
    for column, values in zip(labels, found, strict=True):
        if as_floats:
            rounding.check_values(column, values)
        rounding.check_steps(column, values, grouping)
    table = np.stack(found, axis=1, dtype=np.float32 if as_floats else None)
    if has_gaps:
        table[~_observed(labels)] = np.nan
    return segments.by_splits(conversion.dense(table[grouping.order], "the labels"), grouping.row_splits)


def weights(labels: list[pd.Series], grouping: Grouping) -> tf.RaggedTensor:
    """1 at each step that has all its labels."""
    complete = np.asarray(_observed(labels).all(axis=1))[grouping.order]
    return segments.by_splits(tf.constant(complete.astype(np.float32)), grouping.row_splits)


def _read(column: pd.Series, *, may_be_text: bool) -> np.ndarray:
    values = columns.as_labels(column)
    return values if may_be_text or values.dtype.kind in "biuf" else columns.as_numbers(column, _ENCODE)


def _observed(labels: list[pd.Series]) -> np.ndarray:
    return np.stack([columns.observed(column) for column in labels], axis=1)
