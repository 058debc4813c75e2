"""What a model declares of an input, and the checks that follow from it."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.ops import checks, sequences


def is_sequence(tensor: keras.KerasTensor) -> bool:
    """Whether a symbolic tensor is ragged, or has a time axis of any size."""
    return bool(tensor.ragged or tensor.shape[1:2] == (None,))


@dataclasses.dataclass(frozen=True)
class Declared:
    tensor: keras.KerasTensor
    id_readers: Sequence[keras.Layer]  # the layers that need it to hold whole numbers
    is_masked: bool  # whether a layer looks for padding in it

    def cast(self, value: Any) -> Any:
        """Whole numbers in the declared type. Keras's own cast could change an id."""
        dtype, name = tf.as_dtype(self.tensor.dtype), f"input '{self.tensor.name}'"
        if not (dtype.is_integer or (self.id_readers and dtype.is_floating)) or not hasattr(value, "dtype"):
            return value
        value = value if tf.is_tensor(value) else tf.convert_to_tensor(value)
        if value.dtype == tf.string or isinstance(value, tf.SparseTensor):
            return value
        mask = keras_names.get_mask(value)
        if dtype.is_floating and value.dtype.is_floating:
            value = checks.exact_cast(value, tf.int32, f"the ids of {name}", "Ids are whole numbers.")
        remedy = 'Give whole numbers, and declare the Input with dtype="int64" if they are large.'
        return keras_names.with_mask(checks.exact_cast(value, dtype, name, remedy), mask)

    def warn_if_padded(self, tensor: object) -> bool:
        """Returns whether it warned."""
        if self.is_masked or self.tensor.sparse or not is_sequence(self.tensor):
            return False
        got, remedy = "a dense array that looks padded", "Pass the rows, or vs.ragged(array, lengths=...)."
        if isinstance(tensor, tf.SparseTensor):
            got, remedy = "a sparse tensor", sequences.SPARSE_HINT
        elif not (self.tensor.ragged and tf.executing_eagerly() and _looks_padded(tensor)):
            return False
        warnings.warn(
            f"Input '{self.tensor.name}' takes rows of any length, but got {got}, and the padding will be "
            f"read as data. {remedy}",
            stacklevel=2,
        )
        return True


def _looks_padded(tensor: Any) -> bool:
    """Whether the steps that are all 0, or all NaN, fill one end of the rows."""
    if not isinstance(tensor, tf.Tensor) or sequences.has_lengths(tensor) or tensor.shape.rank < 2:
        return False
    values = tensor.numpy()
    blank = values == b"" if tensor.dtype == tf.string else (values == 0) | (values != values)
    blank = blank.all(tuple(range(2, blank.ndim)))
    counts, steps = blank.sum(1, keepdims=True), np.arange(blank.shape[1])
    at_one_end = any(np.array_equal(own, steps < counts) for own in (blank, blank[:, ::-1]))
    varies = len(values) == 1 or len(np.unique(counts)) > 1
    return at_one_end and varies and counts.max(initial=0) > 1 and not blank.all()
