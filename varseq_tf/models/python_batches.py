"""Reads each batch of a PyDataset or a generator as the same data would be read from memory."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training, tensorflow_names
from varseq_tf.graph import calls
from varseq_tf.models import class_weights, reading
from varseq_tf.ops import checks
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.sequences import Batch


def is_one(x: object) -> bool:
    return isinstance(x, keras.utils.PyDataset) or inspect.isgenerator(x)


def adapter(
    model: keras.Model, x: Any, *, shuffle: bool, class_weight: dict[int, float] | None, read_ahead: bool
) -> Any:
    """What Keras takes in place of `x`."""
    is_dataset = isinstance(x, keras.utils.PyDataset)
    if is_dataset:
        first = [x[index] for index in range(2 if x.num_batches is None else min(2, x.num_batches))]
    else:
        first = list(itertools.islice(x, 2))
    if not first:
        raise ValueError(f"Expected at least one batch, but the {type(x).__name__} gave none.")
    as_tuples = _holds_separate_tensors(model, _parts(first[0]))

    def read(batch: Nested) -> tuple[Nested, ...]:
        parts = [tuple(part) if flag else part for part, flag in zip(_parts(batch), as_tuples, strict=True)]
        data = reading.tensors(model, *parts)
        data = class_weights.weighed(model, data, class_weight) if class_weight else data
        return tuple(data[: max(index for index, part in enumerate(data) if part is not None) + 1])

    signature = _with_any_width(model, _signature([read(batch) for batch in first]))

    def convert(batch: Nested) -> Nested:
        return keras.tree.map_structure(_conformed, read(batch), signature)

    if is_dataset:
        return keras_training.ConvertedPyDataset(x, convert, signature, shuffle)
    batches = map(convert, itertools.chain(first, x))

    def generate() -> Iterator[Nested]:
        return batches

    # Each validation makes a new iterator, and what the last had read ahead would be lost.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature).with_options(options)
    return dataset.prefetch(2) if read_ahead else dataset


def _parts(batch: Nested) -> tuple[Nested, Nested, Nested]:
    """A tuple is (x, y, sample_weight), and so is a short list, as in Keras."""
    is_parts = isinstance(batch, tuple) or (isinstance(batch, list) and len(batch) <= 3)
    parts: tuple[Nested, Nested, Nested] = keras.utils.unpack_x_y_sample_weight(
        tuple(batch) if is_parts else (batch,)
    )
    return parts


def _holds_separate_tensors(model: keras.Model, parts: tuple[Nested, ...]) -> list[bool]:
    """Which parts are lists of separate tensors, not of rows. For a subclassed model the sizes decide."""

    def sizes(part: Nested) -> set[int | None]:
        items = part if isinstance(part, list) else keras.tree.flatten(part)
        return {
            item.shape[0] if len(getattr(item, "shape", ())) else None for item in items if item is not None
        }

    if keras_names.graph_of(model) is not None:
        return [False] * len(parts)
    rows = set().union(*map(sizes, parts))
    return [isinstance(part, list) and len(rows) == 1 and None not in rows for part in parts]


def _signature(batches: list[Nested]) -> Nested:
    """Sizes on which the first batches agree are taken as fixed, except the number of rows."""

    def spec(*tensors: Batch) -> tf.TypeSpec:
        if tensors[0] is None:
            return tensorflow_names.NONE_SPEC
        # A batch of empty rows says nothing of types or features.
        informative = [t for t in tensors if not isinstance(t, tf.RaggedTensor) or tf.size(t) > 0] or tensors
        sizes = zip(*(tensor.shape[1:] for tensor in informative), strict=True)
        shape = [None, *(own[0] if len(set(own)) == 1 else None for own in sizes)]
        dtype = next(
            (tensor.dtype for tensor in informative if tensor.dtype.is_floating), informative[0].dtype
        )
        if isinstance(informative[0], tf.RaggedTensor):
            return tf.RaggedTensorSpec(
                shape, dtype, informative[0].ragged_rank, informative[0].row_splits.dtype
            )
        return (tf.SparseTensorSpec if isinstance(informative[0], tf.SparseTensor) else tf.TensorSpec)(
            shape, dtype
        )

    return keras.tree.map_structure(spec, *batches)


def _with_any_width(model: keras.Model, signature: tuple[Nested, ...]) -> tuple[Nested, ...]:
    """Padded batches may differ in width even if the first two do not, wherever the model takes any."""
    graph = keras_names.graph_of(model)
    if graph is None:
        return signature
    pairs = zip(keras_names.match_inputs(graph, signature[0]), graph.inputs, strict=False)
    free = [spec for spec, declared in pairs if calls.is_sequence(declared)]
    if all(map(calls.is_sequence, graph.outputs)):
        free += [spec for spec in keras.tree.flatten(signature[1:]) if getattr(spec, "shape", [])[1:2] != [1]]

    def loosen(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank < 2 or not any(spec is own for own in free):
            return spec
        return tf.TensorSpec([None, None, *spec.shape[2:]], spec.dtype)

    return tuple(keras.tree.map_structure(loosen, signature))


def _conformed(tensor: Batch | None, spec: tf.TypeSpec) -> Batch | None:
    if isinstance(tensor, tf.RaggedTensor) and isinstance(spec, tf.RaggedTensorSpec) and tf.size(tensor) == 0:
        return tensor.with_flat_values(tf.zeros([0, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype))
    if tensor is None or tensor.dtype == spec.dtype:
        return tensor
    if spec.dtype.is_floating:
        return tf.cast(tensor, spec.dtype)
    return checks.exact_cast(tensor, spec.dtype, "a batch", "Give all the batches the types of the first.")
