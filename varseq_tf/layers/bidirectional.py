"""Two recurrent layers, one for each direction."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Config, Nested, Shape, TensorLike
from varseq_tf.layers import rnn
from varseq_tf.layers.base import Steps, register
from varseq_tf.layers.recurrent import keras_cells
from varseq_tf.layers.recurrent import layer as recurrent
from varseq_tf.layers.recurrent.inputs import Reading
from varseq_tf.layers.recurrent.layer import Recurrent

_MERGES = {
    "concat": lambda a, b: tf.concat([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}
_OURS = {getattr(keras.layers, ours.__name__): ours for ours in (rnn.LSTM, rnn.GRU, rnn.SimpleRNN, rnn.RNN)}


@register
class Bidirectional(recurrent.Recurring):
    """`keras.layers.Bidirectional` for ragged or masked input: backward starts at each row's own last step.

    >>> layer = vs.layers.Bidirectional(vs.layers.LSTM(8, return_sequences=True))
    >>> layer(vs.ragged([np.ones((5, 3)), np.ones((2, 3))])).shape
    TensorShape([2, None, 16])

    Args:
        layer: The recurrent layer to copy for each direction.
        merge_mode: `"concat"`, `"sum"`, `"mul"`, `"ave"`, or None for both outputs.
        weights: Initial weights: those of the forward layer, then those of the backward layer.
        backward_layer: A layer to use for the other direction, in place of a copy.
        engine, recompute, weight_dropout: If given, they replace the options of both layers.

    Call arguments:
        initial_state: The forward layer's states, then the backward layer's.
        reset: As in `LSTM`. Both directions read the same pieces.
    """

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: Sequence[np.ndarray] | None = None,
        backward_layer: keras.Layer | None = None,
        *,
        engine: str | None = None,
        recompute: bool | None = None,
        weight_dropout: float | None = None,
        **kwargs: Any,
    ) -> None:
        if merge_mode not in _MERGES:
            raise ValueError(f"Expected `merge_mode` to be one of {list(_MERGES)}, got {merge_mode!r}.")
        forward = _copy(layer, "forward_")
        if backward_layer is None:
            backward = _copy(layer, "backward_", go_backwards=True)
        else:
            backward = backward_layer if isinstance(backward_layer, Recurrent) else _copy(backward_layer, "")
        _check_pair(forward, backward)
        super().__init__(**{"dtype": forward.dtype_policy, **kwargs})
        for own in (forward, backward):
            own.set_options(
                own.engine if engine is None else engine,
                own.recompute if recompute is None else recompute,
                own.weight_dropout if weight_dropout is None else weight_dropout,
            )
            own.trainable = own.trainable and self.trainable
        self.forward_layer, self.backward_layer = forward, backward
        self.merge_mode = merge_mode
        self.stateful = forward.stateful
        self.return_sequences = forward.return_sequences
        self.return_state = forward.return_state
        self._initial_weights = weights

    @property
    def states(self) -> tuple[keras.Variable, ...] | None:
        return (
            (*self.forward_layer.states, *self.backward_layer.states) if self.forward_layer.states else None
        )

    def reset_state(self, rows: TensorLike | None = None) -> None:
        """Zeroes a stateful layer's states: of all rows, or those given as indices or a boolean mask."""
        self.forward_layer.reset_state(rows)
        self.backward_layer.reset_state(rows)

    def reset_states(self) -> None:
        self.reset_state()

    def build(self, sequences_shape: Shape, initial_state_shape: Nested = None) -> None:
        for layer in (self.forward_layer, self.backward_layer):
            if not layer.built:
                layer.build(sequences_shape)
        if self._initial_weights is not None:
            with tf.init_scope():
                self.set_weights(self._initial_weights)
            self._initial_weights = None

    def _takes_several(self) -> bool:
        return self.forward_layer._takes_several() and self.backward_layer._takes_several()

    def _recur(self, reading: Reading, initial_state: Nested, training: bool) -> Nested:
        initial: list[Nested] = [None, None]
        if initial_state is not None:
            given = keras.tree.flatten(initial_state)
            half = len(keras.tree.flatten(self.forward_layer.state_size))
            initial = [given[:half], given[half:]]
        run = self._run_as_one if self._runs_as_one() else self._run_each
        merged, states = keras.tree.map_structure(
            lambda own: tf.cast(own, self.compute_dtype) if own.dtype.is_floating else own,
            run(reading, initial, training),
        )
        outputs = keras.tree.flatten(merged)
        return self._pack(list(map(Steps, outputs)) if self.return_sequences else outputs, states)

    def _runs_as_one(self) -> bool:
        """Whether an engine can take both directions in one call, with no call of the layers themselves."""
        layers = (self.forward_layer, self.backward_layer)
        if any(type(own).call is not Recurrent.call or own._step_regularizer is not None for own in layers):
            return False
        if any(own._takes_several() for own in layers):  # It is a cell of one's own.
            return False
        a, b = (
            (keras_cells.describe(own.cell), own.choose_engine().name, own.recompute, own.compute_dtype)
            for own in layers
        )
        return a == b

    def _run_as_one(
        self, reading: Reading, initial: list[Nested], training: bool
    ) -> tuple[Nested, list[Nested]]:
        result = recurrent.run([self.forward_layer, self.backward_layer], reading, initial, training)
        output = self.forward_layer._output(result, reading.steps)
        output = output.values if isinstance(output, Steps) else output
        if self.merge_mode != "concat":
            output = _MERGES[self.merge_mode](*tf.split(output, 2, axis=-1))
        return output, [state for own in result.states for state in own]

    def _run_each(
        self, reading: Reading, initial: list[Nested], training: bool
    ) -> tuple[Nested, list[Nested]]:
        outputs, steps = [], reading.steps
        rows = keras.tree.map_structure(steps.to_ragged().with_values, reading.members.apart(steps.values))
        states: list[Nested] = []
        for layer, given in zip((self.forward_layer, self.backward_layer), initial, strict=True):
            reset = None if reading.reset is None else steps.to_ragged().with_values(reading.reset)
            options = {
                name: own for name, own in (("initial_state", given), ("reset", reset)) if own is not None
            }
            result = layer(rows, training=training, **options)
            output, *own = result if self.return_state else [result]
            outputs.append(output.values if self.return_sequences else output)
            states += own
        forward, backward = outputs
        if self.return_sequences:
            backward = segments.reverse_rows(backward, steps.row_splits)
        self._check_widths(forward.shape, backward.shape)
        return _MERGES[self.merge_mode](forward, tf.cast(backward, forward.dtype)), states

    def _check_widths(self, forward: Shape, backward: Shape) -> None:
        if self.merge_mode not in ("concat", None) and forward[-1] != backward[-1]:
            raise ValueError(
                f"merge_mode={self.merge_mode!r} needs outputs of one width, got {forward[-1]} and "
                f'{backward[-1]}. Give both layers the same units, or use merge_mode="concat".'
            )

    def _pack(self, outputs: list[tf.Tensor | Steps], states: list[Nested]) -> Nested:
        results = (*outputs, *states) if self.return_state else tuple(outputs)
        return results[0] if len(results) == 1 else results

    def _output_spec(self, inputs: keras.KerasTensor) -> Nested:
        a, b = (layer._output_spec(inputs) for layer in (self.forward_layer, self.backward_layer))
        (a, *states), (b, *more) = (a, b) if self.return_state else ([a], [b])
        self._check_widths(a.shape, b.shape)
        if self.merge_mode == "concat":
            a = keras.KerasTensor((*a.shape[:-1], a.shape[-1] + b.shape[-1]), ragged=a.ragged)
        return keras.tree.map_structure(
            lambda spec: keras.KerasTensor(spec.shape, self.compute_dtype, ragged=spec.ragged),
            self._pack([a] if self.merge_mode else [a, b], states + more),
        )

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "merge_mode": self.merge_mode,
            "layer": keras.saving.serialize_keras_object(self.forward_layer),
            "backward_layer": keras.saving.serialize_keras_object(self.backward_layer),
        }

    @classmethod
    def from_config(cls, config: Config) -> "Bidirectional":
        layers = {
            key: keras.saving.deserialize_keras_object(config[key]) for key in ("layer", "backward_layer")
        }
        return cls(**{**config, **layers})


def _copy(layer: keras.Layer, prefix: str, **changes: object) -> Recurrent:
    """An unbuilt copy. One of Keras's own layers becomes ours."""
    kind = type(layer) if isinstance(layer, Recurrent) else _OURS.get(type(layer))
    if kind is None:
        raise ValueError(f"Expected a vs.layers.LSTM, GRU, SimpleRNN or RNN to wrap, got {layer!r}.")
    config = {**layer.get_config(), **changes, "name": prefix + layer.name.removeprefix(prefix)}
    config |= {name: getattr(layer, name) for name in ("engine", "use_cudnn") if hasattr(layer, name)}
    # The cell may be of a class that the user has not registered.
    cells = [layer.cell, *getattr(layer.cell, "cells", [])]
    with keras.saving.custom_object_scope({type(cell).__name__: type(cell) for cell in cells}):
        copy: Recurrent = kind.from_config(config)
    return copy


def _check_pair(forward: Recurrent, backward: Recurrent) -> None:
    if forward.go_backwards == backward.go_backwards:
        raise ValueError(
            f"Expected the two layers to run in opposite directions, got go_backwards={forward.go_backwards} "
            "for both. Set go_backwards=True on `backward_layer` alone."
        )
    for option in ("stateful", "return_sequences", "return_state"):
        if getattr(forward, option) != getattr(backward, option):
            raise ValueError(
                f"Expected the same `{option}` on both layers, got {getattr(forward, option)} and "
                f"{getattr(backward, option)}."
            )
