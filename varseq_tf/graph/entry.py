"""What happens to a model's inputs before its first call: types, masks, and a look for padding."""

import warnings

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import calls
from varseq_tf.graph.plans import Plan
from varseq_tf.ops import alignment, checks, sequences
from varseq_tf.ops.aliases import Nested, TensorLike
from varseq_tf.ops.sequences import Batch


def standardized(graph: keras.Function, plan: Plan, inputs: Nested, mask: Nested) -> list[Batch]:
    """The flat inputs in their declared types, with their masks. Keras's own cast could change an id."""
    given = keras_names.match_inputs(graph, inputs)
    masks = [keras_names.get_mask(value) for value in given]
    for index, own in enumerate(keras_names.match_inputs(graph, mask) if mask is not None else []):
        masks[index] = masks[index] if own is None else own
    if len(given) == len(plan.inputs):
        exact = dict(zip(map(id, given), map(cast_input, given, plan.inputs, plan.takes_ids), strict=True))
        inputs = keras.tree.map_structure(lambda value: exact.get(id(value), value), inputs)
    values = keras_names.standardize_inputs(graph, inputs)
    return [
        value if own is None or own is keras_names.get_mask(value) else calls.narrowed(value, own)
        for value, own in zip(values, masks, strict=False)
    ]


def cast_input(value: TensorLike, declared: keras.KerasTensor, takes_ids: bool) -> TensorLike:
    dtype = tf.as_dtype(declared.dtype)
    if not (dtype.is_integer or (takes_ids and dtype.is_floating)) or not hasattr(value, "dtype"):
        return value
    value = alignment.as_tensor(value)
    if value.dtype == tf.string or isinstance(value, tf.SparseTensor):
        return value
    name = f"input '{declared.name}'"
    if dtype.is_floating and value.dtype.is_floating:
        value = checks.exact_cast(value, tf.int32, f"the ids of {name}", "Ids are whole numbers.")
    remedy = 'Give whole numbers, and declare the Input with dtype="int64" if they are large.'
    return checks.exact_cast(value, dtype, name, remedy)


def warn_if_padded(plan: Plan, declared: keras.KerasTensor, tensor: object) -> None:
    """Warns of an array in which the steps that are all 0, or all NaN, fill one end of the rows."""
    if not (declared.ragged and isinstance(tensor, tf.Tensor) and tf.executing_eagerly()):
        return
    if (
        sequences.has_lengths(tensor)
        or tensor.shape.rank < 2
        or any(s.maskers() for s in plan.readers(declared))
    ):
        return
    values = tensor.numpy()
    blank = values == b"" if tensor.dtype == tf.string else (values == 0) | (values != values)
    blank = blank.all(tuple(range(2, blank.ndim)))
    counts, steps = blank.sum(1, keepdims=True), np.arange(blank.shape[1])
    at_one_end = any(np.array_equal(own, steps < counts) for own in (blank, blank[:, ::-1]))
    if (
        at_one_end
        and counts.max(initial=0) > 1
        and (len(values) == 1 or np.ptp(counts) > 0)
        and not blank.all()
    ):
        warnings.warn(
            f"Input '{declared.name}' is declared ragged, but got a dense array that looks padded, and the "
            "padding will be read as data. Pass the unpadded rows, or vs.ragged(array, lengths=...).",
            stacklevel=2,
        )
