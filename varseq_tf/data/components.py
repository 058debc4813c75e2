"""The parts of a data set, (x, y, sample_weight), each of any structure."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from varseq_tf.data import arrow, buffers, conversion
from varseq_tf.ops import segments, sequences

# `from_frame` gives (x, y, ids), which unpacks just as (x, y, sample_weight) does.
_table_ids: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def mark_as_ids(ids: np.ndarray) -> np.ndarray:
    if isinstance(ids, np.ndarray):  # `_replace` may have put a list there, which has no weak reference
        _table_ids[id(ids)] = ids
    return ids


def is_table_data(value: object) -> bool:
    """Whether this is a whole result of `from_frame`."""
    return isinstance(value, tuple) and len(value) == 3 and id(value[2]) in _table_ids


def is_ragged(value: Any) -> bool:
    """A list, object array or column of arrays or lists is ragged; one of scalars or text is not."""
    if arrow.is_column(value):
        return arrow.holds_lists(value)
    if not isinstance(value, list):
        if getattr(value, "ndim", None) != 1 or np.asarray(value).dtype != object:
            return False
        value = np.asarray(value)
    return len(value) > 0 and (
        isinstance(value[0], list | tuple | range) or len(getattr(value[0], "shape", ())) > 0
    )


def convert(value: Any, name: str) -> Any:
    """Tuples and dicts keep their structure. Tensors are kept as they are."""
    if name == "sample_weight" and id(value) in _table_ids:
        raise ValueError(
            "Expected sample weights, got the ids of from_frame, whose result unpacks as (x, y, ids). Pass "
            "data.x, data.y and data.sample_weight."
        )
    if isinstance(value, tuple):
        return tuple(convert(item, f"{name}[{index}]") for index, item in enumerate(value))
    if isinstance(value, Mapping):
        return {key: convert(item, f"{name}[{key!r}]") for key, item in value.items()}
    if value is None or tf.is_tensor(value):
        return value
    if isinstance(value, tf.data.Dataset):
        raise ValueError(
            f"Expected {name} in memory, got a Dataset. For a stream, use vs.data.bucket_by_sequence_length."
        )
    return conversion.from_items(value, name) if is_ragged(value) else conversion.dense(value, name)


def prepare(x: Any, y: Any, sample_weight: Any) -> tuple[Any, int]:
    """One element as Keras reads it, x or (x, y) or (x, y, sample_weight), and its number of rows."""
    parts = {"x": x, "y": y, "sample_weight": sample_weight}
    if sample_weight is not None and y is None:
        raise ValueError("`sample_weight` needs labels, but `y` is None.")
    parts = {name: convert(part, name) for name, part in parts.items() if part is not None or name == "x"}
    parts = without_padding(parts)
    rows = count_rows(parts)
    # Keras would read a bare tuple of inputs as (x, y).
    bare = len(parts) == 1 and not isinstance(parts["x"], tuple)
    return (
        parts["x"] if bare else tuple(parts[name] for name in ("x", "y", "sample_weight") if name in parts)
    ), rows


@buffers.on_host
def without_padding(structure: Any) -> Any:
    """A mask is an attribute, which would not survive the way into a batch."""
    return tf.nest.map_structure(sequences.real_steps, structure)


def count_rows(parts: dict[str, Any], *, may_be_empty: bool = False) -> int:
    counts = {}
    for name, tensor in (leaf for key, part in parts.items() for leaf in leaves(part, key)):
        if tensor is None or tensor.shape.rank == 0:
            raise ValueError(
                f"Expected {name} to have one entry for each sequence, got {tensor}. Use a list, not a "
                "tuple, for a list of sequences."
            )
        counts[name] = tensor.shape[0] or int(sequences.row_count(tensor))
    first, rows = next(iter(counts.items()), ("x", 0))
    if rows == 0 and not may_be_empty:
        raise ValueError(f"The data set is empty: {first} has no sequences. Pass at least one.")
    return common_count(counts)


def common_count(counts: dict[str, int]) -> int:
    """The number of rows, on which all the named parts must agree."""
    first, rows = next(iter(counts.items()), ("x", 0))
    for name, count in counts.items():
        if count != rows:
            raise ValueError(
                f"Expected one entry in {name} for each of the {rows} sequences in {first}, got {count}. "
                "A list is read as sequences, and a tuple or dict as separate inputs or outputs."
            )
    return rows


def leaves(value: Any, name: str) -> list[tuple[str, Any]]:
    if not isinstance(value, tuple | Mapping):
        return [(name, value)]
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [leaf for key, item in items for leaf in leaves(item, f"{name}[{key!r}]")]


@buffers.on_host
def lengths(element: Any, rows: int) -> np.ndarray:
    """Each row's length in its longest ragged component."""
    ragged = [
        part.row_lengths().numpy() for part in tf.nest.flatten(element) if isinstance(part, tf.RaggedTensor)
    ]
    return np.max(ragged, axis=0).astype(np.int64) if ragged else np.ones(rows, np.int64)


def take(element: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda t: t if t is None else segments.take_rows(t, rows), element)


@buffers.on_host
def reader(element: Any, read: Callable[[Any, tf.Tensor], Any]) -> Any:
    """`lambda key: read(element, key)`, for `Dataset.map`."""
    # tf.data's optimizer makes a full-size dummy of each tensor that a function captures. Boxed, the
    # data is one scalar.
    box = tf.experimental.Optional.from_value(element)
    return tf.autograph.experimental.do_not_convert(lambda key: read(box.get_value(), key))


@buffers.on_host
def split(data: tuple[Any, Any, Any], fraction: float) -> tuple[Any, Any]:
    """The first rows, and the last `fraction` of them, as Keras's `validation_split` parts them."""
    named = zip(("x", "y", "sample_weight"), data, strict=True)
    rows = count_rows({name: part for name, part in named if part is not None})
    kept = int(rows * (1 - fraction))
    if not 0 < kept < rows:
        raise ValueError(
            f"validation_split={fraction} of {rows} sequences leaves one part empty. Change it, or pass "
            "validation_data."
        )
    return take(data, tf.range(kept, dtype=tf.int64)), take(data, tf.range(kept, rows, dtype=tf.int64))
