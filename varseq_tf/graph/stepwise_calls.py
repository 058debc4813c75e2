"""Which calls treat each step by itself. A wrong "no" costs time; a wrong "yes" would give wrong numbers."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.batching.tracing import Spec
from varseq_tf.flat.stepwise import Role
from varseq_tf.graph import proofs
from varseq_tf.graph.calls import Call, Forms, is_users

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


def roles(call: Call, forms: Forms) -> list[Role] | None:
    """None if the inputs cannot be lined up step by step."""
    first, form = next((t, form) for t, form in zip(call.inputs, forms, strict=True) if form)
    broadcasts = not isinstance(call.operation, keras.Layer) or type(call.operation) in MERGES
    found = []
    for tensor, own in zip(call.inputs, forms, strict=True):
        shape, rank = tensor.shape, len(first.shape)
        if own is None and first.shape[0] is None and None not in shape:
            found.append(Role.WHOLE)
            continue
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

    if kind in MERGES and Role.WHOLE not in roles:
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
            shape = (None,) * leading + (*call.inputs[0].shape[leading:-1], layer.units)
            return Layout.ONE_ROW if activates_each_step(layer, shape, leading) else None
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
        # On one row these would drop its axis of steps, if there were just one step.
        if (
            kind in (*_LOOKUPS, layers.CategoryEncoding)
            and layer.output_mode == "one_hot"
            and not layer.sparse
        ):
            return Layout.FLAT
        if kind is layers.Reshape and depth == 1 and _reshapes_features(layer, call.inputs[0].shape[2:]):
            return Layout.ONE_ROW

    def spec(tensor: keras.KerasTensor, role: Role) -> Spec:
        shape = _row_shape(tensor.shape, rank) if role is Role.ROWS else tensor.shape
        return Spec(shape if role is Role.WHOLE else (None,) * leading + shape[leading:], tensor.dtype)

    specs = list(map(spec, call.inputs, roles))
    # An output that comes from a row's vector alone has no steps, and must not be repeated to them.
    has_steps = Role.ROWS not in roles or all(
        own.shape[1:2] != (1,) and len(own.shape) > 1 for own in call.outputs
    )
    return (
        Layout.ONE_ROW if has_steps and _shown(lambda x: call(x, training), specs, layer, leading) else None
    )


def takes_unequal_lengths(call: Call, forms: Forms, training: bool | None, moved: bool) -> bool:
    """Whether a user's call takes inputs of different lengths, as when it crops one to the other.

    A proof gives all inputs one length, and so does not see this. Inputs that it merely keeps apart are no
    obstacle, unless their steps have `moved` and so are likely to differ in number.
    """
    places = [index for index, form in enumerate(forms) if form]
    for specs in tracing.uneven(call.specs(forms)) if len(places) > 1 and is_users(call.operation) else ():
        if isinstance(trial := call.trial(specs, training), Exception):
            continue
        given = {trial.inputs[index].name for index in places}
        if moved or any(
            source.shape[1] != output.shape[1]
            for output in keras.tree.flatten(trial.outputs)
            for source in proofs.sources(output)
            if source.name in given
        ):
            return True
    return False


def keeps_vectors_apart(call: Call) -> bool:
    """Whether the layer is known to keep rows apart, or to mix them on purpose, with no need of a proof."""
    layer, kind = call.operation, type(call.operation)
    if kind is layers.Dense:
        return keras_names.is_builtin(layer.activation)
    return kind in (layers.Embedding, layers.BatchNormalization, layers.TextVectorization, *_NOISE, *_LOOKUPS)


def activates_each_step(layer: keras.Layer, shape: tuple[int | None, ...], leading: int = 2) -> bool:
    return keras_names.is_builtin(layer.activation) or _shown(
        lambda x: layer.activation(x[0]), [Spec(shape, layer.compute_dtype)], layer, leading
    )


def _row_shape(shape: Sequence[int | None], rank: int) -> tuple[int | None, ...]:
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
    has_steps = all(isinstance(t, tf.Tensor) and t.shape.rank and t.shape.rank >= leading for t in outputs)
    return has_steps and proofs.keeps_steps_apart(function, specs, operation, leading)
