"""What RNN, LSTM, GRU and SimpleRNN add to the Keras layers whose arguments and weights they share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import keras
import tensorflow as tf

from varseq_tf import engines, targets
from varseq_tf._compat import keras_hooks, keras_names
from varseq_tf.batching.carrying import checked_states
from varseq_tf.flat import checks, segments
from varseq_tf.flat.aliases import Batch, Config, Nested, Shape, TensorLike
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import Before, Chunk, SequenceLayer, Steps
from varseq_tf.layers.recurrent import custom_cells, inputs, keras_cells
from varseq_tf.layers.recurrent.inputs import Members, Reading
from varseq_tf.layers.recurrent.passes import Pass
from varseq_tf.layers.recurrent.pieces import Pieces


class Recurring(SequenceLayer):
    """The signatures that Keras's recurrent layers and its Bidirectional have in common."""

    def call(
        self,
        sequences: Batch,
        initial_state: Nested = None,
        mask: Batch | None = None,
        training: bool = False,
        reset: Batch | None = None,
    ) -> Nested:
        reading = self._reading(sequences, mask, reset)
        return self._finish(self._recur(reading, initial_state, bool(training)), reading.steps)

    def _recur(self, reading: Reading, initial_state: Nested, training: bool) -> Nested:
        raise NotImplementedError

    def _takes_several(self) -> bool:
        return False

    def _reading(self, sequences: Nested, mask: Nested, reset: Batch | None) -> Reading:
        members = Members()
        if isinstance(sequences, list | tuple) and self._takes_several():
            sequences, members = inputs.joined(sequences, self, engines.working_dtype(self.compute_dtype))
            mask = None if isinstance(mask, list | tuple) else mask
        steps = self._read(sequences, mask)
        return Reading(steps, members, None if reset is None else inputs.flags(reset, steps, self.name))

    def compute_output_spec(self, sequences: Nested, *_: object, **__: object) -> Nested:
        if isinstance(sequences, list | tuple):
            first = sequences[inputs.leader([own.shape for own in sequences], self.name)]
            sequences = keras.KerasTensor((*first.shape[:2], 1), ragged=first.ragged)
        return self._output_spec(sequences)

    def compute_output_shape(self, sequences_shape: Shape, initial_state_shape: Nested = None) -> Nested:
        specs = self.compute_output_spec(keras.tree.map_shape_structure(keras.KerasTensor, sequences_shape))
        return keras.tree.map_structure(lambda tensor: tensor.shape, specs)


class Recurrent(Recurring):
    streams = True

    def __init__(
        self, *args: Any, engine: str, recompute: bool, weight_dropout: float, **kwargs: Any
    ) -> None:
        if kwargs.pop("time_major", False):  # Keras 2 has it.
            raise ValueError(
                "Expected time_major=False, got True. Put the rows first, as in tf.transpose(x, [1, 0, 2])."
            )
        super().__init__(*args, **kwargs)
        self.set_options(engine, recompute, weight_dropout)

    def set_options(self, engine: str, recompute: bool, weight_dropout: float) -> None:
        if engine not in engines.NAMES:
            raise ValueError(f"Expected `engine` to be one of {engines.NAMES}, got {engine!r}.")
        use_cudnn = getattr(self, "use_cudnn", "auto")
        if use_cudnn != "auto" and engine != "auto" and use_cudnn != (engine == "cudnn"):
            raise ValueError(f"use_cudnn={use_cudnn} contradicts engine={engine!r}. Pass only `engine`.")
        if not 0 <= weight_dropout < 1:
            raise ValueError(f"Expected `weight_dropout` from 0 up to but not 1, got {weight_dropout!r}.")
        if weight_dropout and keras_cells.describe(self.cell) is None:
            raise ValueError(
                "`weight_dropout` needs Keras's own LSTMCell, GRUCell or SimpleRNNCell, got "
                f"{type(self.cell).__name__}. Drop the weights inside the cell."
            )
        self.engine = "cudnn" if use_cudnn is True else engine
        self.recompute = bool(recompute)
        self.weight_dropout = float(weight_dropout)

    @property
    def zero_output_for_mask(self) -> bool:
        return True

    @zero_output_for_mask.setter
    def zero_output_for_mask(self, _: bool) -> None:
        # Keras's own Bidirectional is the only caller that sets this on a finished layer.
        if hasattr(self, "engine"):
            raise ValueError(
                "Masked outputs of a varseq_tf layer are always zero, so `zero_output_for_mask` cannot be "
                "set. If this comes from keras.layers.Bidirectional, which would misalign the backward "
                "outputs of short rows, use vs.layers.Bidirectional."
            )

    def choose_engine(self, compiled: Callable[[], object] | None = None) -> engines.Choice:
        """`compiled` gives the program of a cell of one's own. By default that is the one for training."""
        weights = self.cell.weights if isinstance(self.cell, keras.Layer) else []
        cell = keras_cells.describe(self.cell)
        return engines.choose(
            self.engine,
            cell or engines.Custom(compiled or self._compiled),
            compute_dtype=self.compute_dtype,
            weights=sum(math.prod(own.shape) for own in weights if own.name != "bias"),
            weights_device=keras_names.device_of(weights[0]) if weights else "",
            recurrent_dropout=bool(getattr(self.cell, "recurrent_dropout", 0)),
            allow_cudnn=getattr(self, "use_cudnn", "auto") is not False,
        )

    def _compiled(self, training: bool = True, shape: Nested = None) -> object:
        """None if there is nothing to trace yet."""
        if (shape := shape or keras_names.built_shape(self)) is None:
            return None
        members = Members()
        if inputs.are_several(shape):
            members = Members(tuple(tf.TensorSpec([None, *inputs.step_shape(own)[1:]]) for own in shape))
            shape = (None, None, sum(math.prod(own.shape[1:]) for own in members.specs))
        return custom_cells.compile_cell(self, shape[2:], members, self.get_initial_state(1), training)

    def _takes_several(self) -> bool:
        return keras_cells.describe(self.cell) is None

    def build(self, sequences_shape: Shape, initial_state_shape: Nested = None) -> None:
        first = sequences_shape
        if not self._takes_several():
            self._check_features(sequences_shape)
        elif inputs.are_several(shapes := cast(list[Shape], sequences_shape)):
            if not self.cell.built:
                self.cell.build(tuple(map(inputs.step_shape, shapes)))
                self.cell.built = True
            first = shapes[inputs.leader(shapes, self.name)]
        super().build(first)
        if self.stateful and custom_cells.has_precise_states(self.cell):
            keras_hooks.widen_states(self, engines.working_dtype(self.variable_dtype))
        if not all(own.built for own in keras_names.all_layers(self.cell)):
            self._compiled(shape=sequences_shape)  # A trace builds the layers that the cell holds.

    def _recur(self, reading: Reading, initial_state: Nested, training: bool) -> Nested:
        return self._results(run([self], reading, [initial_state], training), reading.steps)

    def _results(self, result: Pass, steps: Sequences) -> Nested:
        output = self._output(result, steps)
        return (output, *result.states[0]) if self.return_state else output

    def _output(self, result: Pass, steps: Sequences) -> Steps | tf.Tensor:
        """With `go_backwards` the steps come in the order of reading, as in Keras."""
        if not self.return_sequences:
            return result.last
        values = result.sequences
        return Steps(segments.reverse_rows(values, steps.row_splits) if self.go_backwards else values)

    def _can_stream(self) -> bool:
        return super()._can_stream() and not self.go_backwards

    def _stream(self, inputs: Nested, before: Before) -> Chunk:
        """A stream starts at zero. If the rows do not, one extra state marks those that have started."""

        def as_input(own: Batch) -> Batch:
            converted = tf.cast(own, self.compute_dtype) if own.dtype.is_floating or own is inputs else own
            return keras_names.with_mask(converted, keras_names.get_mask(own))

        with keras_names.autocast(self):
            reading = self._reading(keras.tree.map_structure(as_input, inputs), None, before.reset)
            steps, initial, is_builtin = reading.steps, before.initial, not self._takes_several()
            structure = self.get_initial_state(steps.rows)
            fresh = keras.tree.flatten(structure if initial is None else self._initial_state(initial, steps))
            zeros = list(map(tf.zeros_like, keras.tree.flatten(structure)))
            count = len(zeros)
            emitted = 0 if is_builtin else custom_cells.emitted_state(self.cell, reading, structure)
            if emitted is None and not self.return_sequences:
                # No state holds the output of a row that ended in an earlier chunk, so one is added.
                shape = custom_cells.output_shape_of(self.cell, steps.values.shape[1:], zeros[0].shape[1:])
                emitted, zeros = count, [*zeros, tf.zeros([steps.rows, *shape], self.compute_dtype)]
            needs_flag = initial is not None or not custom_cells.starts_from_zeros(self)
            flags = [tf.zeros([steps.rows, 1], self.compute_dtype)] if needs_flag else []
            states = checked_states(before.states, zeros + flags)
            if flags:
                started = states.pop()[:, 0] > 0
                for index, first in enumerate(fresh):
                    states[index] = segments.where_rows(
                        started, states[index], tf.cast(first, states[index].dtype)
                    )
            result = run(
                [self],
                reading,
                [initial],
                before.training,
                [keras.tree.pack_sequence_as(structure, states[:count])],
            )
            last = None
            if emitted is not None:
                last = segments.where_rows(
                    steps.lengths > 0, result.last, tf.cast(states[emitted], result.last.dtype)
                )
                result = result._replace(last=last)
            after = [*keras.tree.flatten(result.states), last][: len(states)] + list(map(tf.ones_like, flags))
            return Chunk(self._finish(self._results(result, steps), steps), after, last)

    def reset_state(self, rows: TensorLike | None = None) -> None:
        """Zeroes a stateful layer's states: of all rows, or those given as indices or a boolean mask."""
        for state in keras.tree.flatten(self.states or []):
            if rows is None:
                state.assign(tf.zeros_like(state))
                continue
            indices = tf.convert_to_tensor(rows)
            if indices.dtype == tf.bool:
                indices = tf.where(tf.ensure_shape(indices, state.shape[:1]))
            indices = tf.reshape(tf.cast(indices, tf.int64), [-1, 1])
            inside = tf.reduce_all((indices >= 0) & (indices < state.shape[0]))
            message = f"Expected `rows` from 0 to {state.shape[0] - 1}, got {{}}."
            indices = checks.require(indices, inside, message, indices[:, 0])
            zeros = tf.zeros([tf.shape(indices)[0], *state.shape[1:]], state.dtype)
            state.assign(tf.tensor_scatter_nd_update(state.value, indices, zeros))

    def _initial_state(self, given: Nested, steps: Sequences) -> Nested:
        """The states to start from, checked, in the cell's structure. None stands for zeros."""
        if given is None and keras_cells.describe(self.cell) and not self._chooses_initial_state():
            return None
        default = self.get_initial_state(steps.rows)
        if given is None:
            return default
        templates, states = keras.tree.flatten(default), keras.tree.flatten(given)
        if len(states) != len(templates):
            raise ValueError(
                f"Layer '{self.name}' expected {len(templates)} tensor(s) in `initial_state`, got "
                f"{len(states)}. An LSTM takes [h, c]; Bidirectional takes the forward states, then the "
                "backward states."
            )
        return keras.tree.pack_sequence_as(default, list(map(self._checked_state, states, templates)))

    def _chooses_initial_state(self) -> bool:
        return any(keras_hooks.overrides(own, "get_initial_state") for own in (self, self.cell))

    def _checked_state(self, state: TensorLike, template: tf.Tensor) -> tf.Tensor:
        with keras_names.no_autocast():  # A stateful layer's variable would be rounded as it is read.
            state = tf.convert_to_tensor(state)
        message = f"Layer '{self.name}' expected a state of shape {{}}, one row for each sequence, got {{}}."
        if self.stateful:
            message += " A stateful layer needs the same number of rows in every batch."
        if not state.shape.is_compatible_with(template.shape):
            raise ValueError(message.format(template.shape, state.shape))
        state = checks.require_state(state, template, message)
        return state if keras_cells.describe(self.cell) else tf.cast(state, template.dtype)

    def _dtype_of(self, tensor: tf.Tensor) -> str:
        """Of a state. One that counts stays whole, and one of the package's cells stays precise."""
        is_cast = tensor.dtype.is_floating and not custom_cells.has_precise_states(self.cell)
        return str(self.compute_dtype if is_cast else tensor.dtype.name)

    def _keep_states(self, states: list[Nested]) -> None:
        if self.stateful and targets.keeps_state():
            for variable, state in zip(*map(keras.tree.flatten, (self.states, states)), strict=True):
                with keras_names.no_autocast():
                    variable.assign(tf.cast(state, variable.dtype))

    def _output_spec(self, inputs: keras.KerasTensor) -> Nested:
        rows = inputs.shape[0]
        states = keras.tree.map_structure(
            lambda state: keras.KerasTensor((rows, *state.shape[1:]), self._dtype_of(state)),
            self.get_initial_state(1),
        )
        first = keras.tree.flatten(states)[0]
        step_shape = custom_cells.output_shape_of(self.cell, inputs.shape[2:], first.shape[1:])
        shape = (*inputs.shape[: 2 if self.return_sequences else 1], *step_shape)
        output = keras.KerasTensor(shape, self.compute_dtype, ragged=inputs.ragged and self.return_sequences)
        return (output, *states) if self.return_state else output

    def get_config(self) -> Config:
        # Neither `engine` nor `use_cudnn` is saved, so that a file loads on any machine.
        config = {key: value for key, value in super().get_config().items() if key != "use_cudnn"}
        return {**config, "recompute": self.recompute, "weight_dropout": self.weight_dropout}


def run(
    layers: Sequence[Recurrent],
    reading: Reading,
    initial_states: Sequence[Nested],
    training: bool,
    carried: Sequence[Nested] | None = None,
) -> Pass:
    """Runs one layer, or two directions of the same cell at once, their outputs side by side.

    `carried` has the states that the last chunk left. A stateful layer has its own.
    """
    first, steps = layers[0], reading.steps
    for layer in layers:
        if names := keras_hooks.overridden(layer):
            raise ValueError(
                f"Layer '{layer.name}' overrides Keras's `{names[0]}`, which our loop over the steps never "
                "calls. Put the change in a cell, for vs.layers.RNN. Or derive the class from Keras's layer, "
                "which a vs.Model runs on rows of equal length."
            )
    if carried is None:
        pairs = zip(layers, initial_states, strict=True)
        carried = [
            own.states if own.stateful and targets.keeps_state() and given is None else None
            for own, given in pairs
        ]
    triples = list(zip(layers, initial_states, carried, strict=True))
    cells = keras_cells if keras_cells.describe(first.cell) else custom_cells
    result: Pass
    if reading.reset is None:
        starts = [own._initial_state(given if kept is None else kept, steps) for own, given, kept in triples]
        result = cells.run(layers, reading, starts, training)
    else:
        pieces = Pieces(steps, reading.reset)
        starts = [_starts_of(pieces, steps, *triple) for triple in triples]
        result = _of_rows(
            pieces, layers, cells.run(layers, Reading(pieces.steps, reading.members), starts, training)
        )
    for layer, states in zip(layers, result.states, strict=True):
        layer._keep_states(states)
    sequences, last = (own if own is None else tf.cast(own, first.compute_dtype) for own in result[:2])
    states = keras.tree.map_structure(lambda state: tf.cast(state, first._dtype_of(state)), result.states)
    return Pass(sequences, last, states)


def _starts_of(pieces: Pieces, steps: Sequences, layer: Recurrent, given: Nested, kept: Nested) -> Nested:
    fresh = layer._initial_state(layer.get_initial_state(steps.rows) if given is None else given, steps)
    if kept is None:
        return keras.tree.map_structure(lambda state: pieces.starts(state, None), fresh)
    pairs = zip(*map(keras.tree.flatten, (fresh, layer._initial_state(kept, steps))), strict=True)
    return keras.tree.pack_sequence_as(fresh, [pieces.starts(a, tf.cast(b, a.dtype)) for a, b in pairs])


def _of_rows(pieces: Pieces, layers: Sequence[Recurrent], result: Pass) -> Pass:
    """A row ends as the piece does that is read last."""
    lasts = tf.split(result.last, len(layers), -1) if len(layers) > 1 else [result.last]
    ends = [
        keras.tree.map_structure(functools.partial(pieces.read_last, reverse=layer.go_backwards), own)
        for layer, *own in zip(layers, lasts, result.states, strict=True)
    ]
    return Pass(result.sequences, tf.concat([last for last, _ in ends], -1), [states for _, states in ends])
