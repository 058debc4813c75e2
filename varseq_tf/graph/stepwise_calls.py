"""Which calls treat each step by itself. A wrong "no" costs time; a wrong "yes" would give wrong numbers."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_names
from varseq_tf.graph import stepwise_ops
from varseq_tf.graph.calls import Call, Form
from varseq_tf.ops import tracing
from varseq_tf.ops.stepwise import Role
from varseq_tf.ops.tracing import Spec

MERGES = (
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average),
    *(layers.Maximum, layers.Minimum, layers.Concatenate),
)
_NOISE = (layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, layers.GaussianNoise)
_NORMALIZATIONS = (layers.BatchNormalization, layers.LayerNormalization, layers.RMSNormalization)
_LOOKUPS = (layers.IntegerLookup, layers.StringLookup, layers.Hashing, layers.Discretization)


class Layout(enum.Enum):
    """How the call is given the steps."""

    FLAT = enum.auto()  # [N, ...]
    ONE_ROW = enum.auto()  # [1, N, ...], so that its `axis` arguments keep their meaning


def roles(call: Call, forms: Sequence[Form | None]) -> list[Role] | None:
    """None if the inputs cannot be lined up step by step."""
    first, form = next((t, form) for t, form in zip(call.inputs, forms, strict=True) if form)
    broadcasts = not isinstance(call.operation, keras.Layer) or type(call.operation) in MERGES
    found = []
    for tensor, own in zip(call.inputs, forms, strict=True):
        shape, rank = tensor.shape, len(first.shape)
        if own is not None or (len(shape) > 1 and shape[1] == first.shape[1] != 1 and form.depth == 1):
            if own is not None and own.depth != form.depth:
                return None
            if own is not None or shape[1] is None or len(shape) == rank:
                found.append(Role.STEPS)
                continue
        is_vector = shape[1:2] == (1,) if len(shape) == rank else broadcasts and 0 < len(shape) < rank
        if not is_vector or form.depth > 1 or shape[0] != first.shape[0]:
            return None
        found.append(Role.ROWS)
    return found


def layout(call: Call, roles: Sequence[Role], depth: int, training: bool | None) -> Layout | None:
    """None unless the call is known, or can be shown, to treat each step by itself."""
    # Exact types, since a subclass may compute something else.
    layer, kind, leading = call.operation, type(call.operation), depth + 1
    ranks = {len(t.shape) for t, role in zip(call.inputs, roles, strict=True) if role is Role.STEPS}
    rank = max(ranks)

    def on_features(axes: int | Sequence[int]) -> bool:
        return all(axis % rank >= leading for axis in keras.tree.flatten(axes))

    if kind in MERGES:
        fits = len(ranks) == 1 and (kind is not layers.Concatenate or on_features(layer.axis))
        return Layout.ONE_ROW if fits else None
    if len(call.inputs) == 1:
        if kind is layers.Embedding or (kind in _NOISE and getattr(layer, "noise_shape", None) is None):
            return Layout.FLAT
        if kind is layers.Masking:
            return Layout.FLAT if on_features(-1) else None
        if kind is layers.Dense and on_features(-1):
            if keras_names.is_builtin(layer.activation):
                return Layout.FLAT
            spec = Spec(
                (None,) * leading + (*call.inputs[0].shape[leading:-1], layer.units), layer.compute_dtype
            )
            return (
                Layout.ONE_ROW if _shown(lambda x: layer.activation(x[0]), [spec], layer, leading) else None
            )
        if kind is layers.TimeDistributed and depth == 1 and layer.activity_regularizer is None:
            return Layout.FLAT
        if kind in _NORMALIZATIONS:
            if not on_features(layer.axis):
                return None
            # BatchNormalization is built for one rank. The others are quicker without an axis of size 1.
            any_rank = kind is not layers.BatchNormalization and max(keras.tree.flatten(layer.axis)) < 0
            return Layout.FLAT if any_rank else Layout.ONE_ROW
        if kind in _LOOKUPS and layer.output_mode == "int":
            return Layout.ONE_ROW
        if kind is layers.Reshape and depth == 1 and _reshapes_features(layer, call.inputs[0].shape[2:]):
            return Layout.ONE_ROW
    specs = [
        Spec(
            (None,) * leading + t.shape[leading:] if role is Role.STEPS else row_shape(t.shape, rank), t.dtype
        )
        for t, role in zip(call.inputs, roles, strict=True)
    ]
    return Layout.ONE_ROW if _shown(lambda x: call(x, training), specs, layer, leading) else None


def row_shape(shape: Sequence[int | None], rank: int) -> tuple[int | None, ...]:
    """A row's vector as it is broadcast against that row alone: [rows, F] becomes [rows, 1, F]."""
    return (None, *[1] * (rank - len(shape)), *shape[1:])


def _reshapes_features(layer: layers.Reshape, features: Sequence[Any]) -> bool:
    steps, *target = layer.target_shape
    return steps == -1 and None not in features and math.prod(target) == math.prod(features)


def _shown(function: tracing.Function, specs: list[Spec], operation: keras.Operation, leading: int) -> bool:
    trial = tracing.run(function, specs, operation)
    if isinstance(trial, Exception) or trial.changes_state:
        return False
    # The loss of an activity regularizer is rescaled afterwards. What another loss means is unknown.
    is_builtin = keras_names.is_builtin(type(operation))
    if trial.adds_loss and not (is_builtin and operation.activity_regularizer is not None):
        return False
    outputs = keras.tree.flatten(trial.outputs)
    if not all(isinstance(output, tf.Tensor) for output in outputs):
        return False
    masks = [mask for output in outputs if (mask := keras_names.get_mask(output)) is not None]
    return stepwise_ops.keeps_steps_apart(trial.graph, trial.inputs, outputs + masks, leading)
