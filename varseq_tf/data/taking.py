"""Some of the rows of a data set, for folds and held-out parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from varseq_tf.data import arrow, components, reader
from varseq_tf.flat import host, segments, sequences


@host.for_data
def take(data: Any, indices: Any) -> Any:
    """Those rows of any structure that `batches` takes.

    >>> vs.data.take(({"words": [[1, 2], [3], [4, 5]]}, np.array([0, 1, 0])), [2, 0])
    ({'words': [[4, 5], [1, 2]]}, array([0, 0]))

    Each part keeps its kind: a list stays a list, and None stays None. A padded tensor with a mask becomes
    ragged.

    Args:
        data: A list, array, tensor or column; a tuple or dict of these; or the result of `from_frame`.
        indices: Row numbers in any order, a boolean mask, or a slice.
    """
    if isinstance(data, tuple) and hasattr(data, "take"):
        return data.take(indices)
    counts = {name: _count(part, name) for name, part in components.leaves(data, "data")}
    if not counts:
        return data
    return _take(data, row_numbers(indices, components.common_count(counts)))


def row_numbers(indices: Any, count: int) -> np.ndarray:
    """Any form of indices, as checked numbers from 0 to `count - 1`."""
    if isinstance(indices, slice):
        return np.arange(count)[indices]
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "biu"):
        raise ValueError(
            f"Expected `indices` as a list of whole numbers, a boolean mask or a slice, got {rows.dtype} of "
            f"shape {rows.shape}. For one row, pass [index]."
        )
    if rows.dtype == bool:
        if len(rows) != count:
            raise ValueError(f"Expected a mask with one entry for each of the {count} rows, got {len(rows)}.")
        return np.flatnonzero(rows)
    if (outside := (rows < -count) | (rows >= count)).any():
        raise ValueError(
            f"Expected indices below {count}, got {rows[outside][0]}. They count the sequences from "
            "0, and are neither ids nor rows of a table."
        )
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + count, rows)


def _count(part: Any, name: str) -> int:
    if tf.is_tensor(part) and part.shape.rank:
        return int(sequences.row_count(part))
    if (count := reader.row_count(part)) is not None:
        return count
    raise ValueError(
        f"Expected {name} as a list, array, tensor or column with one entry for each sequence, got a "
        f"{type(part).__name__}. Take the rows before you make a Dataset, and keep them in a list, not a "
        "tuple."
    )


def _take(data: Any, rows: np.ndarray) -> Any:
    if data is None:
        return None
    if isinstance(data, tuple | Mapping):
        return components.map_parts(lambda part, _: _take(part, rows), data, "")
    if tf.is_tensor(data):
        return segments.take_rows(sequences.real_steps(data), tf.constant(rows, tf.int64))
    if type(data).__module__.startswith("pyarrow"):
        return data.take(rows)
    if arrow.is_column(data) or hasattr(data, "shape"):
        return getattr(data, "iloc", data)[rows]
    return [data[row] for row in rows.tolist()]
