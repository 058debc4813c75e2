"""Adam's update, with Keras's formula. Keras spends about thirty operations on each weight."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from varseq_tf.engines.native import invoking, library

# The native op writes new copies of what it updates, which for a huge table would cost more than it saves.
_MOST_NATIVE_FLOATS = 2**24

Slots = Sequence[tf.Variable]  # a weight, its momentum and its velocity
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def update(slots: Sequence[Slots], gradients: Sequence[Gradient], *settings: tf.Tensor) -> None:
    """The settings are the number of this step from 1, the learning rate, beta 1, beta 2 and epsilon."""
    step, rate, beta_1, beta_2, epsilon = settings
    powers = beta_1**step, beta_2**step
    corrected = rate * tf.sqrt(1 - powers[1]) / (1 - powers[0])
    shares = tf.stack([corrected, 1 - beta_1, 1 - beta_2, epsilon])
    has_native, room, native = library.load().problem is None, _MOST_NATIVE_FLOATS, []
    for own, gradient in zip(slots, gradients, strict=True):
        size = own[0].shape.num_elements()
        if has_native and "CPU" in own[0].device and 0 < size <= room:
            native.append((own, gradient))
            room -= size
        elif isinstance(gradient, tf.IndexedSlices):
            _by_rows(own, gradient, shares)
        else:
            handles = dict(zip(("var", "m", "v"), (variable.handle for variable in own), strict=True))
            tf.raw_ops.ResourceApplyAdam(
                **handles,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate,
                beta1=beta_1,
                beta2=beta_2,
                epsilon=epsilon,
                grad=tf.cast(tf.convert_to_tensor(gradient), tf.float32),
            )
    if native:
        _native(native, shares)


def _by_rows(slots: Slots, gradient: tf.IndexedSlices, settings: tf.Tensor) -> None:
    """Keras squares the gradients of a repeated row one by one, so they cannot be summed first."""
    weight, momentum, velocity = slots
    rate, momentum_share, velocity_share, epsilon = tf.unstack(settings)
    values = tf.cast(gradient.values, tf.float32)
    for slot, own, share in ((momentum, values, momentum_share), (velocity, values**2, velocity_share)):
        slot.assign(slot * (1 - share), read_value=False)
        slot.scatter_add(tf.IndexedSlices(own * share, gradient.indices))
    weight.assign_sub(momentum * rate / (tf.sqrt(velocity) + epsilon), read_value=False)


def _native(pairs: list[tuple[Slots, Gradient]], settings: tf.Tensor) -> None:
    """One operation for all the weights. An Embedding's gradient stays a list of rows."""
    pairs = sorted(pairs, key=lambda pair: not isinstance(pair[1], tf.IndexedSlices))
    sparse = [gradient for _, gradient in pairs if isinstance(gradient, tf.IndexedSlices)]
    variables = [variable for own, _ in pairs for variable in own]
    updated = library.load().ops.varseq_adam(
        settings=settings,
        rows=[tf.cast(gradient.indices, tf.int64) for gradient in sparse],
        gradients=[tf.cast(getattr(gradient, "values", gradient), tf.float32) for _, gradient in pairs],
        before=[variable.read_value() for variable in variables],
        **invoking.machine(),
    )
    for variable, value in zip(variables, updated, strict=True):
        value.set_shape(variable.shape)
        variable.assign(value, read_value=False)
