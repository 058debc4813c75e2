"""Reads what a user hands to a model in the light of what the model declares."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import buffers, components, conversion, naming
from varseq_tf.graph import calls, entry, plans
from varseq_tf.graph.plans import Plan
from varseq_tf.ops import sequences


def tensors(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Any, Any, Any]:
    return inputs(model, x), targets(model, y, "y"), targets(model, sample_weight, "sample_weight")


@buffers.on_host
def inputs(model: keras.Model, x: Any) -> Any:
    """Tensors for the model. A list means several inputs only if the model declares several."""
    graph = keras_names.graph_of(model)
    if graph is None:
        return components.convert(x, "x")
    declared, plan = graph.inputs, plans.plan_of(model)
    assert plan is not None
    if components.is_table_data(x) and len(declared) != len(x):
        raise ValueError("Expected inputs, got the whole result of from_frame. Pass its `x`, and its `y`.")
    if isinstance(x, dict):
        named = graph.input if isinstance(graph.input, dict) else {tensor.name: tensor for tensor in declared}
        return {key: _input(plan, value, named.get(key), f"x[{key!r}]") for key, value in x.items()}
    if len(declared) == 1:
        wrapped = isinstance(x, list | tuple) and len(x) == 1 and _rank(x[0]) == len(declared[0].shape)
        return _input(plan, x[0] if wrapped else x, declared[0], "x")
    if not isinstance(x, list | tuple) or len(x) != len(declared):
        got = f"{len(x)} items" if isinstance(x, list | tuple) else f"a {type(x).__name__}"
        raise ValueError(
            f"The model has {len(declared)} inputs, so expected a list, tuple or dict of that many; "
            f"got {got}."
        )
    return tuple(
        _input(plan, part, tensor, f"x[{i}]")
        for i, (part, tensor) in enumerate(zip(x, declared, strict=True))
    )


@buffers.on_host
def targets(model: keras.Model, y: Any, name: str) -> Any:
    """Labels or weights. A list means several outputs only if the model, or its loss, declares several."""
    graph, loss = keras_names.graph_of(model), getattr(model, "loss", None)
    count = len(graph.outputs) if graph is not None else len(loss) if isinstance(loss, list | tuple) else 1
    several = (
        isinstance(y, list) and count > 1 and len(y) <= count and not any(np.isscalar(item) for item in y)
    )
    converted = components.convert(tuple(y) if several else y, name)
    if graph is None or any(map(_may_have_steps, graph.outputs)):
        return converted
    # No output has steps, so a list of lists is a table, such as the column [[0], [2]].
    return keras.tree.map_structure(_dense_if_even, converted)


def _may_have_steps(output: keras.KerasTensor) -> bool:
    return len(output.shape) > 2 or None in output.shape[1:]


def _dense_if_even(tensor: Any) -> Any:
    if not isinstance(tensor, tf.RaggedTensor) or tensor.ragged_rank > 1 or not tf.executing_eagerly():
        return tensor
    return tensor.to_tensor() if len(np.unique(tensor.row_lengths())) == 1 else tensor


def in_memory(x: Any) -> bool:
    """False for a dataset, a generator or a PyDataset."""
    return isinstance(x, list | tuple | dict | tf.RaggedTensor) or hasattr(x, "__array__")


def takes_ids(graph: keras.Model) -> bool:
    plan = plans.plan_of(graph)
    return plan is not None and any(plan.takes_ids)


def _rank(value: Any) -> int | None:
    return len(value.shape) if hasattr(value, "shape") else None


def _input(plan: Plan, value: Any, declared: keras.KerasTensor | None, name: str) -> Any:
    if declared is None or value is None:
        return components.convert(value, name)
    takes_ids = plan.takes_ids[[id(tensor) for tensor in plan.inputs].index(id(declared))]
    tensor = value if tf.is_tensor(value) else _converted(value, declared, takes_ids, name)
    entry.warn_if_padded(plan, declared, tensor)
    return (
        tensor if keras_names.get_mask(tensor) is not None else entry.cast_input(tensor, declared, takes_ids)
    )


def _converted(value: Any, declared: keras.KerasTensor, takes_ids: bool, name: str) -> Any:
    kind = tf.as_dtype(declared.dtype)
    # By way of float32, a large id would become another.
    dtype = (
        kind
        if kind.is_integer or kind == tf.float64
        else tf.int64
        if takes_ids and kind.is_floating
        else None
    )
    value = list(value) if isinstance(value, tuple) else value
    if not (calls.is_sequence(declared) and components.is_ragged(value)):
        try:
            return _with_all_axes(conversion.dense(value, name, dtype), declared, name)
        except ValueError as error:
            if not (calls.is_sequence(declared) and hasattr(value, "columns")):
                raise
            raise ValueError(
                f"Expected {name} as a batch of sequences, got a table. Pass its column of lists. If it has "
                "one row for each step, use vs.data.from_frame."
            ) from error
    ragged = conversion.from_items(value, name, dtype, ragged_rank=sequences.ragged_rank(declared.shape))
    features = tuple(declared.shape[ragged.ragged_rank + 1 :])
    if tf.size(ragged.flat_values) == 0 and ragged.flat_values.shape.rank == 1:
        return ragged.with_flat_values(tf.zeros([0, *features], declared.dtype))  # [] has no feature axis
    got = tuple(ragged.flat_values.shape[1:])
    if got != features:
        remedy = "Add the feature axis, as in item[:, None]." if not got else naming.TIME_AXIS_HINT
        raise ValueError(
            f"The model expects steps of shape {features}, but those of {name} have shape {got}. {remedy}"
        )
    return ragged


def _with_all_axes(tensor: tf.Tensor, declared: keras.KerasTensor, name: str) -> tf.Tensor:
    if not calls.is_sequence(declared):
        return tensor
    if tensor.shape == [0]:
        return tf.zeros([size or 0 for size in declared.shape], tensor.dtype)
    # Keras adds a last axis of size 1 by itself.
    if tensor.shape.rank < len(declared.shape) - (1 if declared.shape[-1] == 1 else 0):
        raise ValueError(
            f"Expected {name} as a batch of sequences, of shape {declared.shape}, got {tuple(tensor.shape)}. "
            "Put a single sequence in a list, and for rows of one step each, put every step in one."
        )
    return tensor
