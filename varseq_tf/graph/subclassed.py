"""A subclassed model has no graph. So it is one call, which is made for the inputs that it gets."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import attributes, calling, padding_marks, stand_ins, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.interpreter import Run
from varseq_tf.batching.values import Value
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.graph import sites
from varseq_tf.layers import known


class Batches:
    """Marks a model that is batched if it has a `call` of its own."""


def is_subclassed(model: keras.Layer) -> bool:
    return isinstance(model, Batches) and attributes.is_users(model)


@tf.autograph.experimental.do_not_convert
def may_need_batching(model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call has real sequences, or dense input in which the model may find padding."""
    if not is_subclassed(model) or getattr(model, "takes_ragged", False) or stand_ins.tracer():
        return False
    leaves = keras.tree.flatten((args, kwargs))
    if tf.is_tensor(kwargs.get("training")) or any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
        return False
    tensors = [leaf for leaf in leaves if tf.is_tensor(leaf) or isinstance(leaf, np.ndarray)]
    if not tensors or not all(
        isinstance(x, np.ndarray) or (isinstance(x, Batch) and x.shape.rank is not None) for x in tensors
    ):
        return False
    has_ids = any(len(x.shape) == 2 and tf.as_dtype(x.dtype).is_integer for x in tensors if x.dtype != object)
    is_masked = any(map(sequences.has_lengths, tensors)) or kwargs.get("mask") is not None
    return is_masked or has_ids or sites.may_make_mask(model)


@tf.autograph.experimental.do_not_convert
def call(model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nested:
    kwargs = dict(kwargs)
    training = kwargs.pop("training", keras_names.inherited_training())
    return keras.tree.map_structure(
        values.to_batch, values_of(Run(known.KNOWN), model, args, kwargs, training)
    )


def inputs(run: Run, given: Sequence[Any], shapes: Sequence[Shape]) -> list[Value]:
    """Values for the flat inputs of a model."""
    found = []
    for place, (batch, shape) in enumerate(zip(given, shapes, strict=True)):
        found.append(value := None if batch is None else values.from_batch(run.rows, batch, shape))
        if value is not None:
            value.origins = frozenset([place])
            for length in value.lengths:
                length.moved, length.origins = False, length.origins | value.origins
    return found  # type: ignore[return-value]


@tf.autograph.experimental.do_not_convert
def values_of(
    run: Run, layer: keras.Layer, args: Any, kwargs: dict[str, Any], training: bool | None
) -> Nested:
    """It builds the layer."""
    leaves = [
        tf.convert_to_tensor(x) if isinstance(x, np.ndarray) else x
        for x in keras.tree.flatten((args, kwargs))
    ]
    tensors = [leaf for leaf in leaves if tf.is_tensor(leaf)]
    rows = next(
        (x.shape[0] for x in tensors if sequences.has_lengths(x)), tensors[0].shape[:1].num_elements()
    )
    shapes = [_shape(tensor, rows) for tensor in tensors]
    for place in run.rows.stream.sequences if run.rows.stream else ():
        shapes[place][1] = None

    def arguments(found: Sequence[Any]) -> Any:
        remaining = iter(found)
        return keras.tree.pack_sequence_as(
            (args, kwargs), [next(remaining) if tf.is_tensor(leaf) else leaf for leaf in leaves]
        )

    is_dense = not any(map(sequences.has_lengths, tensors))
    free = [
        [None, None, *shape[2:]]
        if sequences.has_lengths(x) or (is_dense and known.holds_masker(layer) and sites.may_have_steps(x))
        else shape
        for x, shape in zip(tensors, shapes, strict=True)
    ]
    if not layer.built:
        symbols = arguments(
            [keras.KerasTensor(shape, x.dtype.name) for x, shape in zip(tensors, free, strict=True)]
        )
        with warnings.catch_warnings(action="ignore"):  # One that runs only on ragged input is built later.
            keras_names.build(layer, *symbols[0], **symbols[1])
    if not keras_names.is_inferring_shapes():
        specs = [_spec(x, shape) for x, shape in zip(tensors, free, strict=True)]
        vars(layer)["_varseq_arguments"] = arguments(specs)  # untracked: it is no state to save
    new_args, new_kwargs = arguments(inputs(run, tensors, shapes))
    first, mask = next(iter(new_args), None), new_kwargs.get("mask")
    is_dense_mask = isinstance(mask, Value) and isinstance(mask.batch, tf.Tensor) and len(mask.dims) == 2
    if is_dense_mask and isinstance(first, Value) and not mask.is_chunk:
        ends = padding_marks.between_ends(mask.batch)
        first, new_kwargs["mask"] = (sites.without_ends(values.as_steps(x), ends) for x in (first, mask))
        new_args = (first, *new_args[1:])
    new_kwargs = dict(new_kwargs) | ({} if training is None else {"training": training})
    function = functools.partial(keras.Model.__call__, layer) if isinstance(layer, Batches) else None
    this = Call(
        run, layer, tuple(new_args), new_kwargs, training, (), calling.memory_of(layer), [], function=function
    )
    with keras_names.as_one_call(layer):
        batched = sites.batched(this)
        return sites.as_keras(this) if batched is None else run.call(batched)


def _shape(tensor: Batch, rows: int | None) -> list[int | None]:
    """A tensor whose first axis is not as long as the rows is the same for all of them."""
    shape = tensor.shape.as_list()
    if shape and (sequences.has_lengths(tensor) or None in (rows, shape[0]) or rows == shape[0]):
        shape[0] = None
    return shape


def _spec(tensor: Batch, shape: list[int | None]) -> tf.TypeSpec:
    if None not in shape[1:2]:
        return tf.TensorSpec(shape, tensor.dtype)
    return tf.RaggedTensorSpec(shape, tensor.dtype, sequences.ragged_rank(shape))


def latest_arguments(model: keras.Model) -> Any:
    """The specs of those of a subclassed model's last call, or None."""
    return vars(model).get("_varseq_arguments") if is_subclassed(model) else None
