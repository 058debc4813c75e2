"""Any layer on the real steps."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf.batching import attributes
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers import known, statistics
from varseq_tf.layers.base import Steps, register
from varseq_tf.layers.wrapper import Wrapper


@register
class TimeDistributed(Wrapper):
    """Applies a Keras layer or model to each real step, all in one call.

    >>> x = vs.ragged([np.ones((5, 3)), np.ones((2, 3))])
    >>> vs.layers.TimeDistributed(keras.layers.Dense(4))(x).shape
    TensorShape([2, None, 4])

    On nested ragged input the layer gets the inner sequences: here characters become words.

    >>> sentences = vs.ragged([[np.ones((4, 3)), np.ones((2, 3))], [np.ones((7, 3))]], ragged_rank=2)
    >>> vs.layers.TimeDistributed(vs.layers.GRU(8))(sentences).row_lengths().numpy()
    array([2, 1])

    Args:
        layer: Maps `[steps, ...]` to one or more tensors `[steps, ...]`.
    """

    streams = True  # Inner sequences begin and end within one step.
    _takes_nested = True

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2:
            raise ValueError(
                f"Layer '{self.name}' expected input of shape [rows, steps, ...], got {input_shape}."
            )
        if not self.layer.built:
            self.layer(keras.KerasTensor((None, *input_shape[2:]), self.layer.input_dtype))

    def _compute(self, steps: Sequences, training: bool | None) -> Nested:
        return keras.tree.map_structure(Steps, on_each_step(self.layer, steps.values, training))

    def _output_spec(self, inputs: keras.KerasTensor) -> Nested:
        def spec(output: keras.KerasTensor) -> keras.KerasTensor:
            return keras.KerasTensor(
                (*inputs.shape[:2], *output.shape[1:]), output.dtype, ragged=inputs.ragged
            )

        return keras.tree.map_structure(spec, self.layer(step_spec(inputs)))


def on_each_step(layer: keras.Layer, steps: Batch, training: bool | None) -> Nested:
    """Each step is a row of its own to the layer."""
    if sequences.has_lengths(steps) or attributes.has_users_code(layer) or known.holds_masker(layer):
        return known.run_alone(lambda given: layer(given[0], training=training), [steps], layer, training)
    return statistics.call(layer, lambda x: layer(x, training=training), steps, training)


def step_spec(inputs: keras.KerasTensor) -> keras.KerasTensor:
    """What the inner layer is given."""
    return keras.KerasTensor(
        (None, *inputs.shape[2:]), inputs.dtype, ragged=inputs.ragged and None in inputs.shape[2:]
    )


def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Nested:
    """`operation(...)`. Keras's TimeDistributed is bypassed on an unknown number of steps: it loses some."""
    is_faulty = (
        type(operation).call is keras.layers.TimeDistributed.call and not operation.activity_regularizer
    )
    if is_faulty and args and isinstance(args[0], tf.Tensor) and args[0].shape[1] is None:
        steps = sequences.from_input(sequences.without_mask(args[0]))
        return steps.restore(operation.layer(steps.values, training=kwargs.get("training")))
    return operation(*args, **kwargs)
