"""Arrow and Polars columns as flat values and row splits, with no loop over their rows."""

import itertools
import math
from typing import Any

import numpy as np

from varseq_tf.data import buffers, naming


def is_column(value: Any) -> bool:
    """An Arrow array, a Polars Series or a pandas Series of Arrow lists. It imports none of them."""
    library = _library(value)
    if library == "pandas":
        kind = getattr(getattr(value, "dtype", None), "pyarrow_dtype", None)
        return kind is not None and (_is_list(kind) or hasattr(kind, "storage_type"))
    if library == "polars":
        return hasattr(value, "dtype")
    return library == "pyarrow" and hasattr(value, "null_count")


def holds_lists(column: Any) -> bool:
    """Polars's `Array` type counts as a dense array, as NumPy reads it."""
    if _library(column) == "polars":
        return type(column.dtype).__name__ == "List"
    kind = _as_arrow(column).type
    return _is_list(kind.value_type if hasattr(kind, "index_type") else kind)


def read(
    column: Any, name: str, ragged_rank: int, *, as_float32: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A new array of the values, and the splits of the outer `ragged_rank` levels of lists.

    Deeper levels become feature axes. With `as_float32`, floats are cast while they are copied.
    """
    if _library(column) == "polars" and not column.dtype.is_nested():  # These need no pyarrow.
        if column.null_count():
            raise _null(f"{name}[{column.is_null().arg_max()}]")
        if ragged_rank:
            raise _too_few_lists(name, ragged_rank, column.dtype)
        return np.array(column), []
    whole = _as_arrow(column)
    import pyarrow.compute as pc

    level = _decoded(whole)
    splits: list[np.ndarray] = []
    # For each level, its splits or the one length of all its lists.
    path: list[np.ndarray | int] = []
    shape = [len(whole)]
    while _is_list(level.type):
        _refuse_nulls(level, name, path)
        width = getattr(level.type, "list_size", None)
        if len(splits) < ragged_rank:
            splits.append(np.concatenate([[0], np.cumsum(pc.list_value_length(level), dtype=np.int64)]))
            path.append(splits[-1])
            shape = [int(splits[-1][-1])]
        else:
            shape.append(
                _width(np.asarray(pc.list_value_length(level)), name, path) if width is None else width
            )
            path.append(shape[-1])
        level = _decoded(pc.list_flatten(level))
    _refuse_nulls(level, name, path)
    if len(splits) < ragged_rank:
        raise _too_few_lists(name, ragged_rank, whole.type)
    # Lists with nothing in them say nothing of the feature axes, like an empty Python list.
    shape = [0] if shape[0] == 0 and 0 in shape[1:] else shape
    return _values(level, name, as_float32).reshape(shape), splits


def as_lists(column: Any, name: str) -> list[np.ndarray]:
    """One array for each row of a column of lists of lists, which may be of any size from row to row."""
    values, (rows, inner) = read(column, name, 2, as_float32=False)
    vectors = np.split(values, inner[1:-1])
    lengths = np.diff(inner)
    for start, stop in itertools.pairwise(rows):
        if np.ptp(lengths[start:stop]) if stop > start else False:
            raise ValueError(
                f"Expected the lists in {name}[{np.searchsorted(rows, start, 'right') - 1}] to have one "
                f"length, got {lengths[start:stop].tolist()!r:.60}. Give each feature the same steps."
            )
    return [np.array(vectors[start:stop]) for start, stop in itertools.pairwise(rows)]


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _as_arrow(column: Any) -> Any:
    try:
        import pyarrow as pa
    except ImportError as error:
        raise ImportError("Polars list columns are read through Arrow: pip install pyarrow.") from error
    library = _library(column)
    array = column.to_arrow() if library == "polars" else pa.array(column) if library == "pandas" else column
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _decoded(level: Any) -> Any:
    """Plain values and lists. An encoding may hide nulls, and a column of tensors hides their axes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = level.type
    if pa.types.is_run_end_encoded(kind):
        return _decoded(pc.run_end_decode(level))
    if pa.types.is_dictionary(kind):
        return _decoded(pa.chunked_array([own.dictionary_decode() for own in level.chunks], kind.value_type))
    if not isinstance(kind, pa.FixedShapeTensorType) or level.null_count:
        return level
    order = np.arange(math.prod(kind.shape)).reshape(kind.shape)
    order = order.transpose(kind.permutation) if kind.permutation else order
    places = np.arange(len(level))[:, None] * order.size + order.ravel()
    values = level.combine_chunks().storage.flatten().take(places.ravel())
    for size in reversed(order.shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return pa.chunked_array([values])


def _is_list(kind: Any) -> bool:
    """Any of Arrow's kinds of list: plain, large, fixed-size or a view."""
    return hasattr(kind, "value_field")


def _width(lengths: np.ndarray, name: str, path: list[np.ndarray | int]) -> int:
    if len(lengths) and lengths.min() != lengths.max():
        other = int(np.argmax(lengths != lengths[0]))
        remedy = (
            f"For sequences of sequences, use vs.ragged(column, ragged_rank={len(path) + 1})."
            if path
            else "For sequences, declare the model's Input with a step axis, as (None, ...)."
        )
        raise ValueError(
            f"Expected vectors of one size, but {naming.item(name, 0, path)} has {lengths[0]} entries and "
            f"{naming.item(name, other, path)} has {lengths[other]}. {remedy}"
        )
    return int(lengths[0]) if len(lengths) else 0


def _refuse_nulls(level: Any, name: str, path: list[np.ndarray | int]) -> None:
    if level.null_count:
        raise _null(naming.item(name, int(np.argmax(level.is_null())), path))


def _null(item: str) -> ValueError:
    return ValueError(f"Expected no nulls, but {item} is null. Fill it with fill_null, or drop its row.")


def _too_few_lists(name: str, ragged_rank: int, kind: Any) -> ValueError:
    return ValueError(
        f"Expected {name} to be a column of {'lists of ' * (ragged_rank - 1)}lists, got one of {kind}. For "
        "a table with one row for each step, use vs.data.from_frame."
    )


def _values(level: Any, name: str, as_float32: bool) -> np.ndarray:
    import pyarrow as pa

    if pa.types.is_null(level.type):  # Arrow's type for lists that are all empty
        return np.zeros(0, np.float32)
    if pa.types.is_nested(getattr(level.type, "storage_type", level.type)) or pa.types.is_decimal(level.type):
        raise ValueError(
            f"Expected integers, floats or text in {name}, got {level.type}. Cast decimals to floats; put "
            "the fields of a struct in one list, or pass each as an input of its own."
        )
    parts = [chunk.to_numpy(zero_copy_only=False) for chunk in level.chunks or [level.combine_chunks()]]
    dtype = parts[0].dtype
    if dtype.kind not in "biuf":
        return np.concatenate(parts)
    target = np.float32 if as_float32 and dtype.kind == "f" else dtype
    return np.concatenate(parts, out=buffers.empty((len(level),), target))
