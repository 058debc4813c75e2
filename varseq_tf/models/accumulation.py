"""Makes an optimizer's `gradient_accumulation_steps` give the update of one large batch.

The optimizer averages what it is given, as if all batches were alike. But each part of the loss is a mean
over its own count of steps or rows. So this keeps each part's true mean gradient so far, and gives the
optimizer whatever brings its average to their sum.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_training
from varseq_tf.flat import replicas


class Share(NamedTuple):
    """A part of a batch's loss."""

    value: tf.Tensor
    divisor: tf.Tensor | None  # what it is a mean over. Sums are averaged over the batches, as in Keras.


class Gradients(NamedTuple):
    """Those of one share, for each weight."""

    values: list[Any]
    divisor: tf.Tensor | None


_shares: contextvars.ContextVar[list[Share] | None] = contextvars.ContextVar("shares", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Share]]:
    """A scope and not an argument, because the loss may pass through a user's own `compute_loss`."""
    shares: list[Share] = []
    token = _shares.set(shares)
    try:
        yield shares
    finally:
        _shares.reset(token)


def note(value: tf.Tensor, count: tf.Tensor | None) -> None:
    if (shares := _shares.get()) is not None:
        shares.append(Share(value, count))


def inner(optimizer: keras.Optimizer | None) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_wanted(optimizer: keras.Optimizer | None) -> bool:
    return bool(getattr(inner(optimizer), "gradient_accumulation_steps", None))


def gradients(
    optimizer: keras.Optimizer,
    tape: tf.GradientTape,
    loss: tf.Tensor,
    shares: list[Share],
    rest: tf.Tensor | None,
    weights: list[keras.Variable],
) -> list[Gradients]:
    """One backward pass for each share. If `loss` is more than their sum, `rest` counts the remainder."""
    start, values = optimizer.scale_loss(tf.ones_like(loss)), [share.value for share in shares]
    factors = tape.gradient(loss, values, start, tf.UnconnectedGradients.ZERO)
    passes = list(zip(values, factors, (share.divisor for share in shares), strict=True))
    if rest is not None:
        passes.append(([loss, *values], [start, *(-factor for factor in factors)], rest))
    return [
        Gradients(
            [
                part if part is None else tf.convert_to_tensor(part)
                for part in tape.gradient(target, weights, factor)
            ],
            count,
        )
        for target, factor, count in passes
    ]


class Accumulator:
    def __init__(self) -> None:
        self._state: dict[str, tf.Variable] = {}
        self._restored: dict[str, np.ndarray] = {}

    def add(
        self, optimizer: keras.Optimizer, found: list[Gradients], weights: list[keras.Variable]
    ) -> list[Any]:
        """What to give the optimizer for this batch."""
        scale = optimizer.scale_loss(1.0)
        # A LossScaleOptimizer skips a batch that overflows, and does not count it.
        is_finite = tf.math.is_finite(
            tf.add_n(
                [
                    tf.cast(tf.reduce_sum(part * 0), tf.float32)
                    for parts in found
                    for part in parts.values
                    if part is not None
                ]
                or [0.0]
            )
        )
        is_kept = replicas.total(tf.cast(~is_finite, tf.int32)) == 0

        def carried(name: str, like: Any) -> tf.Tensor:
            value = self._variable(name, like).read_value()
            return tf.where(goes_on, value, tf.zeros_like(value))

        def store(name: str, value: tf.Tensor) -> None:
            self._state[name].assign(tf.where(is_kept, value, self._state[name].read_value()))

        # After an update, or if the optimizer's state was loaded from a file, the means start afresh.
        seen = tf.cast(keras_training.batches_seen(inner(optimizer)), tf.float64)
        is_within = seen % inner(optimizer).gradient_accumulation_steps != 0
        goes_on = is_within & (self._variable("seen", seen).read_value() == seen)
        batches = carried("batches", seen) + 1
        store("seen", seen + 1)
        store("batches", batches)
        given: list[tf.Tensor | None] = [None] * len(weights)
        for number, share in enumerate(found):
            count = (
                tf.ones_like(seen)
                if share.divisor is None
                else replicas.total(tf.cast(share.divisor, tf.float64))
            )
            total = carried(f"count_{number}", seen) + count
            store(f"count_{number}", total)
            for place, part in enumerate(share.values):
                if part is None:
                    continue
                name, factor = f"mean_{number}_{place}_{weights[place].shape}", tf.cast(scale, part.dtype)
                mean = carried(name, weights[place])
                change = tf.cast(tf.math.divide_no_nan(count, total), part.dtype) * (part / factor - mean)
                store(name, mean + change)
                # batches x the new mean, less (batches - 1) x the old one, which the optimizer has already
                missing = factor * (mean + tf.cast(batches, part.dtype) * change)
                given[place] = missing if given[place] is None else given[place] + missing
        return given

    def _variable(self, name: str, like: Any) -> tf.Variable:
        """Each replica has its own."""
        if name not in self._state:
            with tf.init_scope():
                initial = self._restored.pop(name, None)
                variable = tf.Variable(
                    tf.zeros(like.shape, like.dtype) if initial is None else initial,
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.MEAN,
                )
            self._state.setdefault(name, variable)
        return self._state[name]

    def values(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._state.items()}

    def restore(self, values: dict[str, np.ndarray]) -> None:
        self._restored = dict(values)
        for name in self._state.keys() & values.keys():
            self._state[name].assign(self._restored.pop(name))
