"""The base of the package's cells, whose states outlast half precision."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf.engines import working_dtype
from varseq_tf.flat.aliases import Shape


class PreciseCell(keras.Layer):
    """Its states and its recurrence are float32 or wider under any policy. Only its products follow that.

    In bfloat16 a factor of 0.999 is 1, and a state no longer fades.
    """

    state_size: list[int]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})

    def get_initial_state(self, batch_size: int | tf.Tensor | None = None) -> list[tf.Tensor]:
        return [keras.ops.zeros((batch_size, n), working_dtype(self.compute_dtype)) for n in self.state_size]

    def call(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        output, new = self._step(inputs, list(map(self._wide, states)))
        # Keras's own RNN gives it states in half precision, and needs them back so.
        kept = [_as(state, old.dtype) for state, old in zip(new, states, strict=True)]
        return kept[0] if output is new[0] else _as(output, states[0].dtype), kept

    def _step(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        raise NotImplementedError

    def _precise_weight(self, name: str, shape: Shape, initializer: Any) -> keras.Variable:
        """For a weight that sets how fast a state fades."""
        dtype = working_dtype(self.variable_dtype)
        return self.add_weight(shape, initializer, dtype, autocast=False, name=name)

    def _wide(self, tensor: tf.Tensor | keras.Variable) -> tf.Tensor:
        return _as(tensor, working_dtype(self.compute_dtype))

    def _product(self, left: tf.Tensor, matrix: tf.Tensor | keras.Variable) -> tf.Tensor:
        return self._wide(_as(left, self.compute_dtype) @ _as(matrix, self.compute_dtype))


def _as(tensor: tf.Tensor | keras.Variable, dtype: str | tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(tensor), dtype)
