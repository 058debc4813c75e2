"""The one reader of user data. It decides what each list, tuple, dict or column stands for.

A tuple or dict groups separate tensors, and a list holds rows. What a model declares may overrule that.
"""

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import arrow, buffers, components, conversion, naming
from varseq_tf.ops import checks, sequences

# `from_frame` gives (x, y, ids), which unpacks just as (x, y, sample_weight) does.
table_ids: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class Declared:
    """What a model says of one input."""

    tensor: keras.KerasTensor
    id_readers: Sequence[keras.Layer]  # the layers that need it to hold whole numbers
    is_masked: bool  # whether a layer looks for padding in it


def is_sequence(tensor: keras.KerasTensor) -> bool:
    """Whether a symbolic tensor is ragged, or has a time axis of any size."""
    return bool(tensor.ragged or tensor.shape[1:2] == (None,))


def in_memory(value: Any) -> bool:
    """False for what yields batches: a Dataset, a generator, a PyDataset or a loader."""
    if isinstance(value, keras.utils.PyDataset) or type(value).__module__.startswith("grain"):
        return False
    return (
        tf.is_tensor(value)
        or hasattr(value, "__array__")
        or _is_column(value)
        or isinstance(value, tuple | Mapping)
    )


def _is_column(value: Any) -> bool:
    """A list, or a lazy stand-in for one."""
    is_listed = isinstance(value, Sized) and (
        hasattr(value, "__getitem__") or isinstance(value, type({}.values()))
    )
    return is_listed and not isinstance(value, str | bytes | tuple | Mapping)


def _listed(value: Any) -> Any:
    """A lazy column is read once, and is a list from then on."""
    is_array = not isinstance(value, Sequence) and any(hasattr(value, own) for own in ("shape", "__array__"))
    return (
        list(value)
        if type(value) is not list and not is_array and in_memory(value) and _is_column(value)
        else value
    )


def is_ragged(value: Any) -> bool:
    """A list, object array or column of arrays or lists is ragged; one of scalars or text is not."""
    if arrow.is_column(value):
        return arrow.holds_lists(value)
    if not isinstance(value := _listed(value), list):
        if getattr(value, "ndim", None) != 1 or np.asarray(value).dtype != object:
            return False
        value = np.asarray(value)
    return len(value) > 0 and row_count(value[0]) is not None


def row_count(value: Any) -> int | None:
    """The size of the first axis, and None for a scalar or a dict."""
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if isinstance(value, tuple) or _is_column(value) else None


def _rank(value: Any) -> int:
    """The number of axes, as far as the first entries show."""
    if hasattr(value, "shape") and getattr(value, "dtype", None) != np.dtype(object):
        return len(value.shape)
    return 0 if row_count(value) is None else 1 + max(map(_rank, itertools.islice(value, 2)), default=0)


def read(value: Any, name: str, *, rows: int | None = None, floats: str | None = None) -> Any:
    """Tensors, for data of which nothing is declared. Tuples and dicts keep their structure.

    Args:
        rows: The rows of the other parts of the data. A list that cannot hold those holds separate tensors.
        floats: The type of dense floats. By default a tensor keeps its own.
    """
    if name == "sample_weight" and id(value) in table_ids:
        raise ValueError(
            "Expected sample weights, got the ids of from_frame, whose result unpacks as (x, y, ids). Pass "
            "data.x, data.y and data.sample_weight."
        )
    if isinstance(value, tf.data.Dataset):
        raise ValueError(
            f"Expected {name} in memory, got a Dataset. For a stream, use vs.data.bucket_by_sequence_length."
        )
    if isinstance(value := _listed(value), list) and rows not in (None, len(value)) and _have(value, rows):
        value = tuple(value)
    if isinstance(value, tuple | Mapping):
        return components.map_parts(lambda part, own: read(part, own, rows=rows, floats=floats), value, name)
    if value is None or (tf.is_tensor(value) and (floats is None or sequences.has_lengths(value))):
        return value
    if is_ragged(value):
        return conversion.from_items(value, name)
    is_float = str(getattr(getattr(value, "dtype", None), "name", "")).startswith("float")
    return (
        value
        if tf.is_tensor(value) and not is_float
        else conversion.dense(value, name, floats if is_float else None)
    )


def _have(parts: Sequence[Any], rows: int | None) -> bool:
    return bool(parts) and all(
        part is None or isinstance(part, Mapping) or row_count(part) == rows for part in parts
    )


def element(x: Any, y: Any, sample_weight: Any) -> tuple[Any, int]:
    """One element as Keras reads it, x or (x, y) or (x, y, sample_weight), and its number of rows."""
    if sample_weight is not None and y is None:
        raise ValueError("`sample_weight` needs labels, but `y` is None.")
    data = components.without_padding(tuple(map(read, (x, y, sample_weight), components.NAMES)))
    return keras.utils.pack_x_y_sample_weight(*data), components.count_rows(data)


def is_packed(batch: Any, declared: Any) -> bool:
    """Whether a batch is (x, y, sample_weight) or the start of that, and not `x` itself."""
    if not isinstance(batch, list) or not 0 < len(batch) <= 3:
        return isinstance(batch, tuple)
    first, inputs = batch[0], keras.tree.flatten(declared)
    if isinstance(first, tuple | Mapping) and (
        declared is None or len(inputs) > 1 or isinstance(first, Mapping)
    ):
        return True
    if declared is None:
        return _have(batch, row_count(first)) or holds_separate_tensors(batch)
    shape = inputs[0].tensor.shape
    lacks_last_axis = shape[-1] == 1 and getattr(first, "shape", [1])[-1] != 1  # Keras adds that by itself.
    return _rank(first) + lacks_last_axis >= len(shape) + (len(inputs) > 1)


def holds_separate_tensors(batch: Sequence[Any]) -> bool:
    """Whether all the arrays in a packed batch have one number of rows, as Keras needs them to."""
    arrays = [
        own
        for part in batch
        for own in (part if isinstance(part, list) else keras.tree.flatten(part))
        if own is not None
    ]
    return all(hasattr(own, "shape") for own in arrays) and _have(arrays, row_count(arrays[0]) or -1)


def inputs(value: Any, name: str, declared: Any) -> Any:
    """`declared` has the structure of the model's inputs. A list is several inputs if that has several."""
    flat = keras.tree.flatten(declared)
    if isinstance(value, Mapping):
        named = declared if isinstance(declared, dict) else {own.tensor.name: own for own in flat}
        paths = {key: f"{name}[{key!r}]" for key in value}
        return {
            k: inputs(v, paths[k], named[k]) if k in named else read(v, paths[k]) for k, v in value.items()
        }
    is_listed = isinstance(value, list | tuple)
    if isinstance(value, tuple) and len(value) == 3 != len(flat) and id(value[2]) in table_ids:
        raise ValueError("Expected inputs, got the whole result of from_frame. Pass its `x`, and its `y`.")
    if len(flat) == 1:
        wrapped = (
            is_listed and len(value) == 1 and len(getattr(value[0], "shape", ())) == len(flat[0].tensor.shape)
        )
        tensor = _input(value[0] if wrapped else value, name, flat[0])
        return (tensor,) if wrapped and isinstance(declared, list | tuple) else tensor
    parts = (
        declared if is_listed and isinstance(declared, list | tuple) and len(declared) == len(value) else flat
    )
    if not is_listed or len(value) != len(parts):
        got = f"{len(value)} items" if is_listed else f"a {type(value).__name__}"
        raise ValueError(
            f"The model has {len(flat)} inputs, so expected a list, tuple or dict of that many; got {got}."
        )
    return tuple(inputs(own, f"{name}[{index}]", parts[index]) for index, own in enumerate(value))


def _input(value: Any, name: str, declared: Declared) -> Any:
    tensor = value if value is None or tf.is_tensor(value) else _converted(value, name, declared)
    warn_if_padded(tensor, declared)
    return cast(tensor, declared)


def _converted(value: Any, name: str, declared: Declared) -> Any:
    symbol, kind = declared.tensor, tf.as_dtype(declared.tensor.dtype)
    # By way of float32, a large id would become another.
    for_floats = tf.int64 if declared.id_readers and kind.is_floating else None
    dtype, shape = kind if kind.is_integer or kind == tf.float64 else for_floats, symbol.shape
    value = list(value) if isinstance(value, tuple) else _listed(value)
    if not is_sequence(symbol):
        return conversion.dense(value, name, dtype)
    if is_ragged(value):
        ragged = conversion.from_items(value, name, dtype, ragged_rank=sequences.ragged_rank(shape))
        features, got = tuple(shape[ragged.ragged_rank + 1 :]), tuple(ragged.flat_values.shape[1:])
        if not got and tf.size(ragged.flat_values) == 0:
            return ragged.with_flat_values(tf.zeros([0, *features], kind))  # [] has no feature axis
        if got != features:
            remedy = "Add the feature axis, as in item[:, None]." if not got else naming.TIME_AXIS_HINT
            raise ValueError(
                f"The model expects steps of shape {features}, but those of {name} have shape {got}. {remedy}"
            )
        return ragged
    try:
        tensor = conversion.dense(value, name, dtype)
        # Keras adds a last axis of size 1 by itself.
        if tensor.shape != [0] and tensor.shape.rank < len(shape) - (shape[-1] == 1):
            raise ValueError(
                f"Expected {name} as a batch of sequences, of shape {shape}, got {tuple(tensor.shape)}. Put "
                "a single sequence in a list, and for rows of one step each, put every step in one."
            )
    except ValueError as error:
        if not hasattr(value, "columns"):
            raise
        raise ValueError(
            f"Expected {name} as a batch of sequences, got a table. Pass its column of lists. If it has one "
            "row for each step, use vs.data.from_frame."
        ) from error
    return tf.zeros([size or 0 for size in shape], tensor.dtype) if tensor.shape == [0] else tensor


def plain_rows(value: Any, declared: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The values and row splits, where there is nothing to convert or check: a list of float arrays."""
    if type(value) is not list or not value or not isinstance(declared, Declared) or declared.id_readers:
        return None
    shape, features = declared.tensor.shape, declared.tensor.shape[2:]
    if declared.tensor.dtype != "float32" or not features or shape[1] is not None:
        return None
    if not all(
        type(row) is np.ndarray and row.dtype.kind == "f" and row.shape[1:] == features for row in value
    ):
        return None
    splits = np.array([0, *itertools.accumulate(map(len, value))], np.int64)
    return np.concatenate(value, out=buffers.empty((splits[-1], *features), np.float32)), splits


def labels(value: Any, name: str, shapes: Sequence[Sequence[int | None] | None], **options: Any) -> Any:
    """Labels or weights for outputs of these shapes. A list is several outputs if there are several."""
    if isinstance(value, list) and len(shapes) >= max(len(value), 2) and not any(map(np.isscalar, value)):
        value = tuple(value)

    def as_table(tensor: Any) -> Any:
        is_listed = isinstance(tensor, tf.RaggedTensor) and tensor.ragged_rank == 1
        return tensor.to_tensor() if is_listed and len(np.unique(tensor.row_lengths())) == 1 else tensor

    # If no output has steps, a list of lists is a table, such as the column [[0], [2]].
    has_steps = any(shape is None or len(shape) > 2 or None in shape[1:] for shape in shapes)
    tensors = read(value, name, **options)
    return tensors if has_steps or not tf.executing_eagerly() else keras.tree.map_structure(as_table, tensors)


def cast(value: Any, declared: Declared) -> Any:
    """Whole numbers in the declared type. Keras's own cast could change an id."""
    dtype, name = tf.as_dtype(declared.tensor.dtype), f"input '{declared.tensor.name}'"
    if not (dtype.is_integer or (declared.id_readers and dtype.is_floating)) or not hasattr(value, "dtype"):
        return value
    value = value if tf.is_tensor(value) else tf.convert_to_tensor(value)
    if value.dtype == tf.string or isinstance(value, tf.SparseTensor):
        return value
    mask = keras_names.get_mask(value)
    if dtype.is_floating and value.dtype.is_floating:
        value = checks.exact_cast(value, tf.int32, f"the ids of {name}", "Ids are whole numbers.")
    remedy = 'Give whole numbers, and declare the Input with dtype="int64" if they are large.'
    return keras_names.with_mask(checks.exact_cast(value, dtype, name, remedy), mask)


def warn_if_padded(tensor: object, declared: Declared) -> bool:
    """Warns of sparse rows, and of an array in which steps that are all 0 or NaN fill one end of the rows."""
    symbol, got = declared.tensor, None
    if declared.is_masked or symbol.sparse or not is_sequence(symbol):
        return False
    if isinstance(tensor, tf.SparseTensor):
        got, remedy = "a sparse tensor", sequences.SPARSE_HINT
    elif symbol.ragged and isinstance(tensor, tf.Tensor) and tf.executing_eagerly() and _looks_padded(tensor):
        got, remedy = (
            "a dense array that looks padded",
            "Pass the unpadded rows, or vs.ragged(array, lengths=...).",
        )
    if got:
        warnings.warn(
            f"Input '{symbol.name}' takes rows of any length, but got {got}, and the padding will be read as "
            f"data. {remedy}",
            stacklevel=2,
        )
    return bool(got)


def _looks_padded(tensor: tf.Tensor) -> bool:
    if sequences.has_lengths(tensor) or tensor.shape.rank < 2:
        return False
    values = tensor.numpy()
    blank = values == b"" if tensor.dtype == tf.string else (values == 0) | (values != values)
    blank = blank.all(tuple(range(2, blank.ndim)))
    counts, steps = blank.sum(1, keepdims=True), np.arange(blank.shape[1])
    at_one_end = any(np.array_equal(own, steps < counts) for own in (blank, blank[:, ::-1]))
    return (
        at_one_end
        and counts.max(initial=0) > 1
        and (len(values) == 1 or np.ptp(counts) > 0)
        and not blank.all()
    )
