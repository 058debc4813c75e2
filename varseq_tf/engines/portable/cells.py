"""The maths of the LSTM, GRU and simple cells, with the input projection hoisted out of the loop."""

import functools
import operator
from collections.abc import Callable

import tensorflow as tf

from varseq_tf.engines import recompute
from varseq_tf.engines.job import Cell, Job, Result, Weights, side_by_side
from varseq_tf.flat import segments
from varseq_tf.flat.scan import Loop, scan

# (projected inputs, h after recurrent dropout, states) -> new states
Update = Callable[[tf.Tensor, tf.Tensor, list[tf.Tensor]], list[tf.Tensor]]
Binary = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def run(job: Job) -> Result:
    if job.recompute and not job.exporting:
        return recompute.run(job, _run, _run)
    return _run(job)


def _run(job: Job) -> Result:
    return side_by_side([_run_direction(direction) for direction in job.directions()])


def _run_direction(job: Job) -> Result:
    cell, (weights,) = job.cell, job.weights
    advance = update(cell, weights) if job.exporting else update(cell, weights, _add, _times)
    values = job.values
    if job.input_mask is not None:
        values *= tf.gather(job.input_mask, segments.row_ids(job.row_splits))

    def step(inputs: tf.Tensor, carried: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        # The dropout mask is carried as a state, so that it shrinks with the rows still running.
        states, mask = carried[: cell.states], carried[cell.states :]
        states = advance(inputs, states[0] * mask[0] if mask else states[0], states)
        return states[0], states + mask

    shape = [cell.units] if job.return_sequences else None
    loop = Loop(step, shape, job.reverse, functools.partial(projected, cell, weights))
    masks = [] if job.recurrent_mask is None else [job.recurrent_mask]
    sequences, states = scan(loop, values, job.row_splits, job.initial_states + masks)
    return Result(sequences, states[: cell.states])


def projected(cell: Cell, weights: Weights, values: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(values @ weights.kernel, weights.bias[0] if cell.reset_after else weights.bias)


def update(cell: Cell, weights: Weights, add: Binary = operator.add, times: Binary = operator.mul) -> Update:
    return {"lstm": _lstm, "gru": _gru, "simple": _simple}[cell.kind](cell, weights, add, times)


def _lstm(cell: Cell, weights: Weights, add: Binary, times: Binary) -> Update:
    gate, squash = cell.recurrent_activation, cell.activation
    assert gate is not None

    def update(inputs: tf.Tensor, h: tf.Tensor, states: list[tf.Tensor]) -> list[tf.Tensor]:
        i, f, g, o = tf.split(add(inputs, h @ weights.recurrent_kernel), 4, axis=1)
        c = add(times(gate(f), states[1]), times(gate(i), squash(g)))
        return [times(gate(o), squash(c)), c]

    return update


def _gru(cell: Cell, weights: Weights, add: Binary, times: Binary) -> Update:
    gate, squash = cell.recurrent_activation, cell.activation
    assert gate is not None
    if cell.reset_after:
        recurrent_bias = weights.bias[1]
    else:
        gates_kernel, candidate_kernel = tf.split(weights.recurrent_kernel, [2 * cell.units, cell.units], 1)

    def update(inputs: tf.Tensor, h: tf.Tensor, states: list[tf.Tensor]) -> list[tf.Tensor]:
        x_z, x_r, x_n = tf.split(inputs, 3, axis=1)
        if cell.reset_after:
            h_z, h_r, h_n = tf.split(tf.nn.bias_add(h @ weights.recurrent_kernel, recurrent_bias), 3, axis=1)
            h_n = times(gate(add(x_r, h_r)), h_n)
        else:
            h_z, h_r = tf.split(h @ gates_kernel, 2, axis=1)
            h_n = times(gate(add(x_r, h_r)), h) @ candidate_kernel
        z = gate(add(x_z, h_z))
        return [add(times(z, states[0]), times(1 - z, squash(add(x_n, h_n))))]

    return update


def _simple(cell: Cell, weights: Weights, add: Binary, times: Binary) -> Update:
    return lambda inputs, h, _: [cell.activation(add(inputs, h @ weights.recurrent_kernel))]


# The number of live rows is unknown to the graph, so the gradients of + and * would keep both shapes at
# every step and try to undo a broadcast. These take operands of one shape.


def _add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.add_n([a, b])


def _times(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if tf.executing_eagerly():
        return a * b
    with tf.compat.v1.get_default_graph().gradient_override_map({"Mul": "VarseqTimes"}):
        return tf.multiply(a, b)


@tf.RegisterGradient("VarseqTimes")
def _times_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    return [upstream * op.inputs[1], upstream * op.inputs[0]]
