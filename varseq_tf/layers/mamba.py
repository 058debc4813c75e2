"""The Mamba block. It is one ordinary Keras cell, so it streams and resets as any recurrent layer does."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from varseq_tf.flat import checks
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.layers.base import Before, Chunk, OwnLayer, register
from varseq_tf.layers.recurrent.precise_cell import PreciseCell
from varseq_tf.layers.rnn import RNN

_STEP_SIZES = (1e-3, 1e-1)  # The range in which `delta` starts out.
_LINEAR = 20.0  # From here on softplus(x) is x, and LiteRT's would overflow.
_MOST_TAPS = 256  # Each is a state of the cell, and a part of its program.


class _MambaCell(PreciseCell):
    """Its states are the scan's, and the inputs that the convolution still needs, oldest first."""

    def __init__(self, width: int, block: "Mamba") -> None:
        super().__init__(name="cell", dtype=block.dtype_policy)
        self.output_size, self.channels = width, block.expand * width
        self.n, self.taps, self.rank = (
            block.state_size,
            block.kernel_size,
            block.rank or math.ceil(width / 16),
        )
        self.state_size = [self.n * self.channels, *[self.channels] * (self.taps - 1)]

    def build(self, input_shape: Shape) -> None:
        width, channels, n, uniform = (
            self.output_size,
            self.channels,
            self.n,
            keras.initializers.RandomUniform,
        )

        def weight(name: str, shape: tuple[int, ...], inputs: int) -> keras.Variable:
            return self.add_weight(shape, uniform(-(inputs**-0.5), inputs**-0.5), name=name)

        def before_softplus(shape: Shape, dtype: str) -> tf.Tensor:
            return ops.log(ops.expm1(ops.exp(uniform(*np.log(_STEP_SIZES))(shape, dtype))))

        self.input_kernel = weight("input_kernel", (width, 2 * channels), width)
        self.conv_kernel = weight("conv_kernel", (self.taps, channels), self.taps)
        self.conv_bias = weight("conv_bias", (channels,), self.taps)
        self.selection_kernel = weight("selection_kernel", (channels, self.rank + 2 * n), channels)
        self.delta_kernel = weight("delta_kernel", (self.rank, channels), self.rank)
        self.delta_bias = self._precise_weight("delta_bias", (channels,), before_softplus)
        rates = keras.initializers.Constant(np.log(np.arange(1.0, n + 1))[:, None])
        self.a_log = self._precise_weight("a_log", (n, channels), rates)
        self.skip = self._precise_weight("skip", (channels,), "ones")
        self.output_kernel = weight("output_kernel", (channels, width), channels)

    def _step(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        x, gate = ops.split(self._product(inputs, self.input_kernel), 2, -1)
        window = [*states[1:], x]
        x = self._wide(self.conv_bias)
        for past, tap in zip(window, ops.unstack(self._wide(self.conv_kernel)), strict=True):
            x = past * tap + x
        x = x * ops.sigmoid(x)
        delta, b, c = tf.split(self._product(x, self.selection_kernel), [self.rank, self.n, self.n], -1)
        delta = self._product(delta, self.delta_kernel) + self.delta_bias
        delta = ops.where(delta > _LINEAR, delta, ops.softplus(ops.minimum(delta, _LINEAR)))
        h = ops.reshape(states[0], (-1, self.n, self.channels))
        h = ops.exp(delta[:, None] * -ops.exp(self.a_log)) * h + b[..., None] * (delta * x)[:, None]
        y = ops.sum(h * c[..., None], 1) + x * self.skip
        output = self._product(y * (gate * ops.sigmoid(gate)), self.output_kernel)
        return output, [ops.reshape(h, (-1, self.n * self.channels)), *window[1:]]


@register
class Mamba(OwnLayer):
    """The block of Gu and Dao (2023), as wide as its input. Add the normalization and the residual yourself.

    >>> vs.layers.Mamba()(vs.ragged([np.ones((5, 8)), np.ones((2, 8))])).shape
    TensorShape([2, None, 8])

    It has `channels = expand * width`, and a state `h` of `[state_size, channels]` for each row:

    ```text
    x, gate = split(inputs @ input_kernel, 2)
    x = silu(causal_depthwise_convolution(x, conv_kernel) + conv_bias)
    delta, B, C = split(x @ selection_kernel, [rank, state_size, state_size])
    delta = softplus(delta @ delta_kernel + delta_bias)
    h = exp(-delta * exp(a_log)) * h + outer(B, delta * x)
    output = ((C @ h + skip * x) * silu(gate)) @ output_kernel
    ```

    On the native engine the backward pass computes `h` again, so it is never kept for all the steps.
    The authors keep two weights out of weight decay: `optimizer.exclude_from_weight_decay(var_names=["a_log",
    "skip"])` does that.

    Args:
        state_size: The numbers that each channel remembers.
        kernel_size: The steps that the convolution reads, up to 256.
        expand: The channels for each feature of the input.
        rank: The size that `delta` is projected from. By default a sixteenth of the width, rounded up.
        engine: As in `LSTM`.

    Call arguments:
        reset: As in `LSTM`. It clears the convolution's past too.
    """

    streams = True
    _saved = ("state_size", "kernel_size", "expand", "rank")

    def __init__(
        self,
        state_size: int = 16,
        kernel_size: int = 4,
        expand: int = 2,
        rank: int | None = None,
        *,
        engine: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.state_size = checks.positive_integer("state_size", state_size)
        self.kernel_size = checks.positive_integer("kernel_size", kernel_size)
        if self.kernel_size > _MOST_TAPS:
            raise ValueError(
                f"Expected a `kernel_size` of at most {_MOST_TAPS}, got {kernel_size:,}. For a wider window, "
                'put a DepthwiseConv1D with padding="causal" before the block.'
            )
        self.expand = checks.positive_integer("expand", expand)
        self.rank = None if rank is None else checks.positive_integer("rank", rank)
        self.engine = engine

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)
        cell = _MambaCell(int(input_shape[-1] or 0), self)
        options = {"engine": self.engine, "dtype": self.dtype_policy, "trainable": self.trainable}
        self.scan = RNN(cell, return_sequences=True, recompute=True, name=f"{self.name}_scan", **options)
        self.scan.build(input_shape)

    def call(
        self,
        inputs: Batch,
        mask: Batch | None = None,
        training: bool | None = None,
        reset: Batch | None = None,
    ) -> Batch:
        steps = self._read(inputs, mask)
        self._check_features(steps.source.shape, self.scan.cell.output_size)
        outputs = self.scan.call(inputs, mask=mask, training=bool(training), reset=reset)
        self._regularize(self._read(outputs, None).values, steps.rows)
        return outputs

    def _stream(self, inputs: Batch, before: Before) -> Chunk:
        chunk = self.scan._stream(inputs, before)
        if self._step_regularizer is not None:
            steps = self._read(chunk.outputs, None)
            self._regularize(steps.values, steps.rows)
        return chunk
