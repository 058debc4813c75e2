"""Cells from the literature, written as their users write them."""

from typing import Any, ClassVar

import keras
import tensorflow as tf
from keras import layers, ops

Result = tuple[Any, list[Any]]


class Cell(keras.Layer):
    gates, states = 4, 2
    vectors: ClassVar[tuple[int, ...]] = ()  # the sizes of its further weights, in units

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = self.output_size = units
        self.state_size = [units] * self.states

    def build(self, shape: tuple[int, int]) -> None:
        self.kernel = self.add_weight((shape[-1], self.gates * self.units))
        self.recurrent = self.add_weight((self.state_size[0], self.gates * self.units), "orthogonal")
        self.bias = self.add_weight((self.gates * self.units,), "zeros")
        self.more = [self.add_weight((size * self.units,), "random_normal") for size in self.vectors]


class HandWritten(Cell):
    def call(self, x: Any, states: list[Any]) -> Result:
        h, c = states
        i, f, g, o = ops.split(ops.matmul(x, self.kernel) + ops.matmul(h, self.recurrent) + self.bias, 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return h, [h, c]


class Peephole(Cell):
    vectors = (1, 1, 1)

    def call(self, x: Any, states: list[Any]) -> Result:
        (h, c), (to_i, to_f, to_o) = states, self.more
        i, f, g, o = tf.split(tf.matmul(x, self.kernel) + tf.matmul(h, self.recurrent) + self.bias, 4, 1)
        c = tf.sigmoid(f + c * to_f) * c + tf.sigmoid(i + c * to_i) * tf.tanh(g)
        h = tf.sigmoid(o + c * to_o) * tf.tanh(c)
        return h, [h, c]


class Projection(Cell):
    def build(self, shape: tuple[int, int]) -> None:
        self.gate, self.project = layers.Dense(4 * self.units), layers.Dense(self.units, use_bias=False)
        self.gate.build((None, shape[-1] + self.units))
        self.project.build((None, self.units))

    def call(self, x: Any, states: list[Any]) -> Result:
        h, c = states
        i, f, g, o = ops.split(self.gate(ops.concatenate([x, h], -1)), 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = self.project(ops.sigmoid(o) * ops.tanh(c))
        return h, [h, c]


class LayerNorm(Cell):
    def build(self, shape: tuple[int, int]) -> None:
        super().build(shape)
        self.norms = [layers.LayerNormalization() for _ in range(3)]
        for norm, size in zip(self.norms, (4, 4, 1), strict=True):
            norm.build((None, size * self.units))

    def call(self, x: Any, states: list[Any]) -> Result:
        h, c = states
        i, f, g, o = ops.split(
            self.norms[0](x @ self.kernel) + self.norms[1](h @ self.recurrent) + self.bias, 4, -1
        )
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(self.norms[2](c))
        return h, [h, c]


class Zoneout(Cell):
    rate = 0.1

    def build(self, shape: tuple[int, int]) -> None:
        self.inner, self.seed = layers.LSTMCell(self.units), keras.random.SeedGenerator(0)
        self.inner.build(shape)

    def call(self, x: Any, states: list[Any], training: bool = False) -> Result:
        def mixed(old: Any, new: Any) -> Any:
            if training:
                return ops.where(keras.random.uniform(ops.shape(old), seed=self.seed) < self.rate, old, new)
            return self.rate * old + (1 - self.rate) * new

        new = list(map(mixed, states, self.inner(x, states)[1]))
        return new[0], new


class Exponential(Cell):
    """sLSTM, with its normalizer and its stabilizer."""

    states = 4

    def call(self, x: Any, states: list[Any]) -> Result:
        h, c, n, m = states
        i, f, g, o = ops.split(x @ self.kernel + h @ self.recurrent + self.bias, 4, -1)
        highest = ops.maximum(f + m, i)
        i, f = ops.exp(i - highest), ops.exp(f + m - highest)
        c, n = f * c + i * ops.tanh(g), f * n + i
        h = ops.sigmoid(o) * c / ops.maximum(n, 1.0)
        return h, [h, c, n, highest]


class Decay(Cell):
    """GRU-D, with a Dense layer for each gate. The last feature is the time since the step before."""

    states = 1

    def build(self, shape: tuple[int, int]) -> None:
        self.decay = layers.Dense(self.units, "relu")
        self.update, self.reset, self.candidate = (
            layers.Dense(self.units, a) for a in ("sigmoid", "sigmoid", "tanh")
        )
        self.decay.build((None, 1))
        for own in (self.update, self.reset, self.candidate):
            own.build((None, shape[-1] - 1 + self.units))

    def call(self, inputs: Any, states: list[Any]) -> Result:
        x, h = inputs[:, :-1], states[0] * ops.exp(-self.decay(inputs[:, -1:]))
        both = ops.concatenate([x, h], -1)
        z, r = self.update(both), self.reset(both)
        h = (1 - z) * h + z * self.candidate(ops.concatenate([x, r * h], -1))
        return h, [h]


class Minimal(Cell):
    states = 1

    def build(self, shape: tuple[int, int]) -> None:
        self.gate, self.candidate = layers.Dense(self.units, "sigmoid"), layers.Dense(self.units)
        self.gate.build(shape)
        self.candidate.build(shape)

    def call(self, x: Any, states: list[Any]) -> Result:
        z = self.gate(x)
        h = (1 - z) * states[0] + z * self.candidate(x)
        return h, [h]


CELLS = {
    "LSTM by hand": HandWritten,
    "peepholes": Peephole,
    "projection": Projection,
    "layer normalization": LayerNorm,
    "zoneout": Zoneout,
    "sLSTM": Exponential,
    "GRU-D": Decay,
    "minGRU": Minimal,
}
