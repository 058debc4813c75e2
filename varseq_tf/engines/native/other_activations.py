"""Runs an LSTM, GRU or simple cell as a program, where the fused code lacks its activations."""

import tensorflow as tf

from varseq_tf.engines.job import Cell, Job, Result, Weights, side_by_side
from varseq_tf.engines.native import program_op
from varseq_tf.engines.portable import cells
from varseq_tf.engines.programs import compiler
from varseq_tf.engines.programs.step_graph import NoProgram


def trial(cell: Cell) -> compiler.Compiled | NoProgram:
    def step(inputs: tf.Tensor, states: list[tf.Tensor], _: list[tf.Tensor]) -> compiler.Traced:
        gate = cell.recurrent_activation or tf.identity
        return compiler.Traced(gate(inputs) * cell.activation(inputs), states)

    return compiler.compile_step(step, [cell.units], [[1]])


def run(job: Job) -> Result:
    return side_by_side([_run_direction(direction) for direction in job.directions()])


def _run_direction(job: Job) -> Result:
    cell, masks = job.cell, [own for own in (job.input_mask, job.recurrent_mask) if own is not None]

    def step(inputs: tf.Tensor, states: list[tf.Tensor], masks: list[tf.Tensor]) -> compiler.Traced:
        weights = Weights(*map(tf.identity, job.weights[0]))
        inputs = inputs if job.input_mask is None else inputs * masks[0]
        hidden = states[0] if job.recurrent_mask is None else states[0] * masks[-1]
        new = cells.update(cell, weights)(cells.projected(cell, weights, inputs), hidden, states)
        return compiler.Traced(new[0], new)

    features, states = job.weights[0].kernel.shape[:1], [[cell.units]] * cell.states
    widths = [
        own for own, mask in ((features, job.input_mask), (states[0], job.recurrent_mask)) if mask is not None
    ]
    if isinstance(compiled := compiler.compile_step(step, features, states, widths), NoProgram):
        raise compiled
    options = {"reverse": job.reverse, "recompute": job.recompute, "training": job.training}
    outputs, finals = program_op.run(
        compiled,
        job.values,
        job.row_splits,
        job.initial_states,
        masks,
        sequences=job.return_sequences,
        **options,
    )
    return Result(outputs if job.return_sequences else None, finals)
