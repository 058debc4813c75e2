"""Compares the cuDNN engine with the portable one on tiny batches, in each kind of call that it gets."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.engines import portable
from varseq_tf.engines.job import Cell, Engine, Job, Weights

# Relative to the largest number. float32's allows for TF32 products; a wrong gate is off by far more.
TOLERANCES = {"float16": 5e-3, "float32": 2e-2, "float64": 1e-6}
# Unsorted with an empty row; a long row in a call of its own; no padding; one step; no steps; no rows.
_BATCHES: list[list[int]] = [[2, 0, 3, 1], [1, 1, 5, 1], [2, 2], [1], [0], []]
_FEATURES, _UNITS = 2, 3


def difference(engine: Engine, kind: Literal["lstm", "gru"], dtype: str) -> float:
    """The largest error of `engine`, over values and gradients. Call it eagerly, and outside any tape."""
    return float(np.max([_distance(*pair) for pair in _results(engine, kind, dtype)]))


def _results(
    engine: Engine, kind: Literal["lstm", "gru"], dtype: str
) -> Iterator[tuple[list[tf.Tensor], list[tf.Tensor]]]:
    """Pairs of what the engine gives and what it should give."""
    jobs = [_job(kind, dtype, lengths) for lengths in _BATCHES]

    def train_and_infer(row_splits: tf.Tensor, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        job = dataclasses.replace(jobs[0].with_differentiable(tensors), row_splits=row_splits)
        return _with_gradients(engine, job) + tf.nest.flatten(engine(job))

    specs = [tf.TensorSpec([None, *t.shape[1:]], dtype) for t in jobs[0].differentiable]
    specs[1:7] = [tf.TensorSpec.from_tensor(weight) for weight in tf.nest.flatten(jobs[0].weights)]
    traced = tf.function(train_and_infer, [tf.TensorSpec([None], tf.int64), specs], autograph=False)
    for job in jobs:
        expected = _expected(job)
        yield traced(job.row_splits, job.differentiable), expected + expected[: 1 + job.cell.states]
    # Eagerly, in one direction, from zero states, and for the last output alone.
    job = dataclasses.replace(jobs[1], weights=jobs[1].weights[:1], initial_states=[], return_sequences=False)
    expected = _expected(job)
    yield _with_gradients(engine, job) + engine(job).states, expected + expected[: job.cell.states]


def _job(kind: Literal["lstm", "gru"], dtype: str, lengths: list[int]) -> Job:
    random = np.random.default_rng(0)

    def draw(*shape: int) -> tf.Tensor:
        return tf.constant(random.uniform(-1, 1, shape).astype(dtype))

    cell = Cell(kind, _UNITS, keras.activations.tanh, keras.activations.sigmoid, reset_after=kind == "gru")
    columns = cell.gates * _UNITS
    bias_shape = (2, columns) if kind == "gru" else (columns,)
    weights = [Weights(draw(_FEATURES, columns), draw(_UNITS, columns), draw(*bias_shape)) for _ in range(2)]
    states = [draw(len(lengths), 2 * _UNITS) for _ in range(cell.states)]
    row_splits = tf.constant(np.cumsum([0, *lengths]), tf.int64)
    return Job(cell, draw(sum(lengths), _FEATURES), row_splits, weights, states, return_sequences=True)


def _expected(job: Job) -> list[tf.Tensor]:
    with tf.device("/device:CPU:0"):
        exact = job.with_differentiable(tf.cast(tensor, tf.float64) for tensor in job.differentiable)
        return _with_gradients(portable.run, exact)


def _with_gradients(engine: Engine, job: Job) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(job.differentiable)
        outputs = [output for output in tf.nest.flatten(engine(job)) if output is not None]
    # The outputs serve as their own upstream gradients, so that no two steps get the same.
    gradients = tape.gradient(outputs, job.differentiable, outputs)
    return outputs + [tf.convert_to_tensor(gradient) for gradient in gradients]


def _distance(got: list[tf.Tensor], expected: list[tf.Tensor]) -> float:
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return np.inf
    a, b = (np.concatenate([np.ravel(tensor) for tensor in own]) for own in (got, expected))
    return float(np.abs(a - b).max() / max(1, np.abs(b).max()))
