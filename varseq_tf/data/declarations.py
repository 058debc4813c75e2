"""What a model declares of an input, and the checks that follow from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import padding_signs
from varseq_tf.flat import checks, sequences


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

    def unpadded(self, tensor: Any) -> Any:
        """The tensor, unless it has padding that the model would read as data."""
        self.refuse_sparse(tensor)
        if not self.may_be_padded(tensor) or sequences.has_lengths(tensor):
            return tensor
        message = (
            f"Input '{self.tensor.name}' takes rows of any length, but got a dense array that looks padded: "
            "its rows start or end with blank steps, which would be read as data. Pass the rows as they "
            "were before padding, or vs.ragged(array, mask=...). If every step is real, pass "
            "vs.ragged(array)."
        )
        return checks.require(tensor, ~padding_signs.is_padded(tensor), message)

    def may_be_padded(self, value: Any) -> bool:
        """For a tensor or its spec."""
        is_dense = isinstance(value, tf.Tensor | tf.TensorSpec) and (value.shape.rank or 0) > 1
        return bool(is_dense and self.tensor.ragged and not self.is_masked)

    def refuse_sparse(self, value: Any) -> None:
        is_sparse = isinstance(value, tf.SparseTensor | tf.SparseTensorSpec)
        if is_sparse and is_sequence(self.tensor) and not (self.is_masked or self.tensor.sparse):
            raise ValueError(
                f"Input '{self.tensor.name}' takes rows of any length, but got a sparse tensor, whose gaps "
                f"would be read as data. {sequences.SPARSE_HINT}"
            )
