"""Cells from the literature. Each is an ordinary Keras cell, which `vs.layers.RNN` compiles as any other."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Config, Shape
from varseq_tf.layers.base import register
from varseq_tf.layers.recurrent.precise_cell import PreciseCell

_Result = tuple[tf.Tensor, list[tf.Tensor]]


class _Cell(PreciseCell):
    _state_count = 1
    _saved: tuple[str, ...] = ()

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = self.output_size = checks.positive_integer("units", units)
        self.state_size = [self.units] * self._state_count

    def get_config(self) -> Config:
        return super().get_config() | {name: getattr(self, name) for name in ("units", *self._saved)}


@register
class LayerNormLSTMCell(_Cell):
    """An LSTM with layer normalization, after Ba, Kiros and Hinton (2016).

    >>> vs.layers.RNN(vs.layers.LayerNormLSTMCell(8))(vs.ragged([np.ones((5, 3)), np.ones((2, 3))])).shape
    TensorShape([2, 8])

    The states are `h` and `c`. Each `norm` has a scale and an offset of its own:

    ```text
    i, f, g, o = split(norm(x @ kernel) + norm(h @ recurrent_kernel) + bias, 4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(norm(c))
    ```

    Args:
        units: Size of the output and of each state.
        epsilon: Added to each variance.
    """

    _state_count = 2
    _saved = ("epsilon",)

    def __init__(self, units: int, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.epsilon = epsilon

    def build(self, input_shape: Shape) -> None:
        gates = 4 * self.units
        self.kernel = self.add_weight((input_shape[-1], gates), name="kernel")
        self.recurrent_kernel = self.add_weight((self.units, gates), "orthogonal", name="recurrent_kernel")
        forget = keras.initializers.Constant([float(index // self.units == 1) for index in range(gates)])
        self.bias = self.add_weight((gates,), forget, name="bias")
        sizes = {"input": gates, "recurrent": gates, "cell": self.units}
        self.scales = [self.add_weight((n,), "ones", name=f"{name}_scale") for name, n in sizes.items()]
        self.offsets = [self.add_weight((n,), "zeros", name=f"{name}_offset") for name, n in sizes.items()]

    def _scaled(self, x: tf.Tensor, index: int) -> tf.Tensor:
        centred = x - ops.mean(x, -1, keepdims=True)
        normal = centred * ops.rsqrt(ops.mean(centred * centred, -1, keepdims=True) + self.epsilon)
        return normal * self._wide(self.scales[index])

    def _step(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> _Result:
        (h, c), (bias, *offsets) = states, map(self._wide, [self.bias, *self.offsets])
        gates = self._scaled(self._product(inputs, self.kernel), 0) + (offsets[0] + offsets[1] + bias)
        i, f, g, o = ops.split(gates + self._scaled(self._product(h, self.recurrent_kernel), 1), 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(self._scaled(c, 2) + offsets[2])
        return h, [h, c]


@register
class MinGRUCell(_Cell):
    """A GRU whose gate and candidate read only the input, after Feng and others (2024).

    >>> vs.layers.RNN(vs.layers.MinGRUCell(8))(vs.ragged([np.ones((5, 3)), np.ones((2, 3))])).shape
    TensorShape([2, 8])

    ```text
    z, candidate = split(x @ kernel + bias, 2)
    h = (1 - sigmoid(z)) * h + sigmoid(z) * candidate
    ```

    Args:
        units: Size of the output and of the state.
    """

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight((input_shape[-1], 2 * self.units), name="kernel")
        self.bias = self.add_weight((2 * self.units,), "zeros", name="bias")

    def _step(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> _Result:
        z, candidate = ops.split(self._product(inputs, self.kernel) + self._wide(self.bias), 2, -1)
        h = states[0] + ops.sigmoid(z) * (candidate - states[0])
        return h, [h]


@register
class LRUCell(_Cell):
    """The linear recurrent unit of Orvieto and others (2023).

    >>> vs.layers.RNN(vs.layers.LRUCell(8))(vs.ragged([np.ones((5, 3)), np.ones((2, 3))])).shape
    TensorShape([2, 8])

    The state `h` is complex, and is kept as its real and imaginary parts:

    ```text
    h = exp(-exp(nu_log) + 1j * exp(theta_log)) * h + exp(gamma_log) * (x @ B)
    output = real(h @ C) + x @ D
    ```

    The weight `kernel` holds the real and imaginary parts of `B` side by side, `output_kernel` holds those of
    `C` one above the other, and `skip_kernel` is `D`.

    Args:
        units: Size of the output and of the state.
        min_radius, max_radius, max_phase: The part of a ring on which the factors of `h` start out. A radius
            near 1 remembers for long.
    """

    _state_count = 2
    _saved = ("min_radius", "max_radius", "max_phase")

    def __init__(
        self,
        units: int,
        min_radius: float = 0.9,
        max_radius: float = 0.999,
        max_phase: float = math.tau,
        **kwargs: Any,
    ) -> None:
        if not (0 <= min_radius <= max_radius <= 1 and min_radius < 1 and max_radius > 0 and max_phase > 0):
            raise ValueError(
                "Expected 0 <= min_radius <= max_radius <= 1, with a ring that is neither 0 nor 1, and "
                f"max_phase > 0. Got {min_radius}, {max_radius} and {max_phase}."
            )
        super().__init__(units, **kwargs)
        self.min_radius, self.max_radius, self.max_phase = min_radius, max_radius, max_phase

    def build(self, input_shape: Shape) -> None:
        features, units, draw = input_shape[-1], self.units, keras.initializers.RandomUniform
        # A seeded initializer gives the same numbers each time, so these two weights agree.
        squares = draw(max(self.min_radius**2, 1e-7), min(self.max_radius**2, 1 - 1e-7), draw().seed)
        phases = draw(self.max_phase * 1e-4, self.max_phase)

        def vector(name: str, source: keras.Initializer, change: Any) -> keras.Variable:
            return self._precise_weight(name, (units,), lambda shape, dtype: change(source(shape, dtype)))

        def matrix(name: str, shape: tuple[int, int], inputs: int) -> keras.Variable:
            return self.add_weight(shape, keras.initializers.RandomNormal(stddev=inputs**-0.5), name=name)

        self.nu_log = vector("nu_log", squares, lambda own: ops.log(-0.5 * ops.log(own)))
        self.theta_log = vector("theta_log", phases, ops.log)
        self.gamma_log = vector("gamma_log", squares, lambda own: 0.5 * ops.log1p(-own))
        assert features is not None
        self.kernel = matrix("kernel", (features, 2 * units), 2 * features)
        self.output_kernel = matrix("output_kernel", (2 * units, units), units)
        self.skip_kernel = matrix("skip_kernel", (features, units), features)

    def _step(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> _Result:
        radius, phase = ops.exp(-ops.exp(self.nu_log)), ops.exp(self.theta_log)
        factors = radius * ops.cos(phase), radius * ops.sin(phase), ops.exp(self.gamma_log)
        cos, sin, gamma = map(self._wide, factors)
        (real, imaginary), (x_real, x_imaginary) = (
            states,
            ops.split(self._product(inputs, self.kernel), 2, -1),
        )
        new = [
            cos * real - sin * imaginary + gamma * x_real,
            sin * real + cos * imaginary + gamma * x_imaginary,
        ]
        top, bottom = ops.split(self.output_kernel, 2)
        output = self._product(new[0], top) + self._product(new[1], -bottom)
        return output + self._product(inputs, self.skip_kernel), new
