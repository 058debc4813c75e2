"""The recurrence as ONNX's own LSTM, GRU or RNN operator. It runs only in an ONNX export."""

import keras
import tensorflow as tf

from varseq_tf.engines.job import Cell, Job, Result, side_by_side
from varseq_tf.flat import grid, segments
from varseq_tf.targets import onnx_nodes

_ACTIVATIONS = {
    keras.activations.tanh: "Tanh",
    keras.activations.sigmoid: "Sigmoid",
    keras.activations.relu: "Relu",
}
# The operator, and which of Keras's gates comes in each of its places: it wants i, o, f, c for an LSTM.
_OPERATORS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [0, 1, 2]), "simple": ("RNN", [0])}


def can_serve(cell: Cell, dtype: str) -> bool:
    return dtype == "float32" and None not in _activations(cell)


def _activations(cell: Cell) -> list[str | None]:
    gate, squash = _ACTIVATIONS.get(cell.recurrent_activation), _ACTIVATIONS.get(cell.activation)
    return {"lstm": [gate, squash, squash], "gru": [gate, squash], "simple": [squash]}[cell.kind]


def run(job: Job) -> Result:
    if job.reverse and len(job.weights) == 2:  # The operator's first direction is the forward one.
        return side_by_side([run(direction) for direction in job.directions()])
    cell, splits, directions = job.cell, job.row_splits, len(job.weights)
    lengths = segments.lengths_of(splits)
    rows, width = tf.size(lengths), directions * cell.units
    initial = job.initial_states or [tf.zeros([rows, width])] * cell.states
    # Runtimes disagree on an empty row and fail on no rows, so these get one step, whose result is not used.
    spare = tf.cast(rows == 0, tf.int32)
    filled = tf.pad(splits, [[0, spare]])
    offered = onnx_nodes.offered_grid(job.values, splits)
    inputs = [
        grid.pad(job.values, filled, grid.width(splits), time_major=True) if offered is None else offered,
        *_weights(job),
        tf.cast(tf.maximum(segments.lengths_of(filled), 1), tf.int32),
    ]
    for state in job.initial_states:
        state = tf.reshape(tf.pad(state, [[0, spare], [0, 0]]), [-1, directions, cell.units])
        inputs.append(tf.transpose(state, [1, 0, 2]))
    state_spec = tf.TensorSpec([directions, None, cell.units])
    outputs, *finals = onnx_nodes.node(
        _OPERATORS[cell.kind][0],
        inputs,
        [tf.TensorSpec([None, directions, None, cell.units]), *[state_spec] * cell.states],
        hidden_size=cell.units,
        clip=float(tf.float32.max),  # It changes no number, but without it OpenVINO ignores the lengths.
        direction="bidirectional" if directions == 2 else "reverse" if job.reverse else "forward",
        activations=_activations(cell) * directions,
        **({"linear_before_reset": int(cell.reset_after)} if cell.kind == "gru" else {}),
    )
    states = [
        segments.where_rows(
            lengths > 0, tf.reshape(tf.transpose(final, [1, 0, 2]), [-1, width])[:rows], first
        )
        for final, first in zip(finals, initial, strict=True)
    ]
    return Result(_real_steps(outputs, splits) if job.return_sequences else None, states)


def _real_steps(outputs: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """`[N, D U]` from `[T, D, B, U]`, in one gather."""
    (_, directions, _, units), count = outputs.shape, tf.shape(outputs, tf.int64)[2]
    rows, times = (tf.expand_dims(own, 1) for own in grid.places(row_splits))
    slots = (times * directions + tf.range(directions, dtype=tf.int64)) * count + rows
    values = tf.reshape(tf.gather(tf.reshape(outputs, [-1, units]), slots), [-1, directions * units])
    offered = outputs if directions == 1 else tf.transpose(outputs, [0, 2, 1, 3])
    onnx_nodes.offer_grid(values, row_splits, tf.reshape(offered, tf.stack([-1, count, directions * units])))
    return values


def _weights(job: Job) -> list[tf.Tensor]:
    """W `[D, G U, F]`, R `[D, G U, U]` and B `[D, 2 G U]`: the input biases, then the recurrent ones."""
    order = _OPERATORS[job.cell.kind][1]

    def reordered(tensor: tf.Tensor) -> tf.Tensor:
        gates = tf.split(tensor, len(order), axis=-1)
        return tf.concat([gates[index] for index in order], -1)

    kernels, recurrent_kernels, biases = (reordered(tf.stack(own)) for own in zip(*job.weights, strict=True))
    biases = biases if job.cell.reset_after else tf.stack([biases, tf.zeros_like(biases)], 1)
    matrices = [tf.transpose(own, [0, 2, 1]) for own in (kernels, recurrent_kernels)]
    return [*matrices, tf.reshape(biases, [len(job.weights), -1])]
