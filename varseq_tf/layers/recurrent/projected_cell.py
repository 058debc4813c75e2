"""The cell of PyTorch's LSTM with `proj_size`."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf.flat.aliases import Config, Shape
from varseq_tf.layers.base import register


@register
class ProjectedLSTMCell(keras.layers.LSTMCell):
    """An LSTM whose output, and hidden state, is `(o * tanh(c)) @ projection`."""

    def __init__(
        self, units: int, output_size: int, use_bias: bool = True, dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(units, use_bias=use_bias, dropout=dropout, **kwargs)
        self.output_size, self.state_size = output_size, [output_size, units]

    def build(self, input_shape: Shape) -> None:
        gates = 4 * self.units
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], gates))
        self.recurrent_kernel = self.add_weight(name="recurrent_kernel", shape=(self.output_size, gates))
        self.bias = (
            self.add_weight(name="bias", shape=(gates,), initializer="zeros") if self.use_bias else None
        )
        self.projection = self.add_weight(name="projection", shape=(self.units, self.output_size))

    def call(
        self, inputs: tf.Tensor, states: list[tf.Tensor], training: bool = False
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        hidden, cell = states
        if training and self.dropout:
            inputs = inputs * self.get_dropout_mask(inputs)
        gates = keras.ops.matmul(inputs, self.kernel) + keras.ops.matmul(hidden, self.recurrent_kernel)
        i, f, g, o = tf.split(gates + tf.convert_to_tensor(self.bias) if self.use_bias else gates, 4, axis=1)
        cell = tf.sigmoid(f) * cell + tf.sigmoid(i) * tf.tanh(g)
        hidden = keras.ops.matmul(tf.sigmoid(o) * tf.tanh(cell), self.projection)
        return hidden, [hidden, cell]

    def get_config(self) -> Config:
        config = super().get_config()
        kept = ("name", "trainable", "dtype", "units", "use_bias", "dropout", "seed")
        return {**{key: config[key] for key in kept if key in config}, "output_size": self.output_size}
