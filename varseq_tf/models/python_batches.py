"""Hands the reader each batch of a PyDataset, a torch DataLoader or a generator."""

import inspect
import itertools
from collections.abc import Iterator
from operator import length_hint
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training, tensorflow_names
from varseq_tf.data import components, declarations, reader
from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import entry
from varseq_tf.models import class_weights


def is_one(x: object) -> bool:
    is_loader = any(
        own.__name__ == "DataLoader" and own.__module__.startswith("torch.") for own in type(x).__mro__
    )
    return isinstance(x, keras.utils.PyDataset) or inspect.isgenerator(x) or is_loader


def adapter(
    model: keras.Model, x: Any, shuffle: bool, class_weight: dict[int, float] | None, *, read_ahead: bool
) -> Any:
    """What Keras takes in place of `x`. The first two batches decide the structure of all."""
    if isinstance(x, keras.utils.PyDataset):
        first = [x[index] for index in range(2 if x.num_batches is None else min(2, x.num_batches))]
    else:
        first = list(itertools.islice(x, 2))
    if not first:
        raise ValueError(f"Expected at least one batch, but the {type(x).__name__} gave none.")
    inputs = [own for own in keras.tree.flatten(entry.symbols(model)) if own is not None]
    is_packed = all(reader.is_packed(batch, inputs) for batch in first)
    is_separate = is_packed and not inputs and all(map(reader.holds_separate_tensors, first))

    def read(batch: Nested) -> Nested:
        parts = [
            tuple(own) if is_separate and isinstance(own, list) else own
            for own in (batch if is_packed else [batch])
        ]
        data = entry.examples(model, *keras.utils.unpack_x_y_sample_weight(parts))[: len(parts)]
        if isinstance(data[0], tf.RaggedTensor) and any(isinstance(own, tuple) for own in data[1:]):
            components.count_rows(data, may_be_empty=True)  # The rows may have come in tuples, as from zip.
        return data[0] if isinstance(batch, dict) else class_weights.weighed(model, data, class_weight)

    signature = _with_any_width(model, _signature([read(batch) for batch in first]))

    def convert(batch: Nested) -> Nested:
        return keras.tree.map_structure(_conformed, read(batch), signature)

    if not inspect.isgenerator(x):
        return keras_training.converting_adapter(x, convert, signature, shuffle)
    has_lengths = any(isinstance(spec, tf.RaggedTensorSpec) for spec in keras.tree.flatten(signature))
    has_lengths |= any(own and own.is_masked for own in keras.tree.flatten(entry.declared(model)))
    ahead = iter(first) if has_lengths else first  # Keras starts every pass with the two that it looked at.

    passes = itertools.count()

    def batches() -> Iterator[Nested]:
        is_used_up = inspect.getgeneratorstate(x) == inspect.GEN_CLOSED
        if next(passes) and is_used_up and not (has_lengths and length_hint(ahead)):
            raise ValueError(
                "The generator is used up. For several passes give lists, a PyDataset or a Dataset, or let "
                "the generator start again by itself."
            )
        return map(convert, itertools.chain(ahead, x))

    # Each validation makes a new iterator, and what the last had read ahead would be lost.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature).with_options(options)
    return dataset.prefetch(2) if read_ahead else dataset


def _signature(batches: list[Nested]) -> Nested:
    """Sizes on which the first batches agree are taken as fixed, except the number of rows."""

    def spec(*tensors: Batch) -> tf.TypeSpec:
        if tensors[0] is None:
            return tensorflow_names.spec_of_none()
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


def _with_any_width(model: keras.Model, signature: Nested) -> Nested:
    """Padded batches may differ in width even if the first two do not, wherever the model takes any."""
    graph = keras_names.graph_of(model)
    if graph is None:
        return signature
    x, *labels = keras.utils.unpack_x_y_sample_weight(signature)
    pairs = zip(keras_names.match_inputs(graph, x), graph.inputs, strict=False)
    free = [spec for spec, declared in pairs if declarations.is_sequence(declared)]
    if all(map(declarations.is_sequence, graph.outputs)):
        free += [spec for spec in keras.tree.flatten(labels) if getattr(spec, "shape", [])[1:2] != [1]]

    def loosen(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not isinstance(spec, tf.TensorSpec) or spec.shape.rank < 2 or not any(spec is own for own in free):
            return spec
        return tf.TensorSpec([None, None, *spec.shape[2:]], spec.dtype)

    return keras.tree.map_structure(loosen, signature)


def _conformed(tensor: Batch | None, spec: tf.TypeSpec) -> Batch | None:
    if isinstance(tensor, tf.RaggedTensor) and isinstance(spec, tf.RaggedTensorSpec) and tf.size(tensor) == 0:
        return tensor.with_flat_values(tf.zeros([0, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype))
    if tensor is None or tensor.dtype == spec.dtype:
        return tensor
    if spec.dtype.is_floating:
        return tf.cast(tensor, spec.dtype)
    return checks.exact_cast(tensor, spec.dtype, "a batch", "Give all the batches the types of the first.")
