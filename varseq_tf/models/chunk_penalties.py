"""Joins what the layers add to the loss, chunk by chunk, into what they would add for whole rows.

A penalty on weights, on a whole input or on each row's result is right as it is in the last chunk. One on
steps must be a sum or a mean over them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.values import Value
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.layers import known

_Losses = Callable[[tf.RaggedTensor], list[tf.Tensor]]


class Tally(NamedTuple):
    """Of a batch's chunks so far."""

    sums: tf.Tensor  # the total of the penalties that are sums over steps
    means: tf.Tensor  # [2, penalties that are means over steps]: their totals, and their numbers of steps
    others: tf.Tensor

    def then(self, later: "Tally") -> "Tally":
        return Tally(self.sums + later.sums, self.means + later.means, later.others)

    def total(self) -> tf.Tensor:
        return self.sums + tf.reduce_sum(tf.math.divide_no_nan(self.means[0], self.means[1])) + self.others


class Recorder:
    """Sorts the penalties of one chunk. Its `visit` must be round the calls."""

    def __init__(self) -> None:
        self._sums: list[tf.Tensor] = []
        self._means: list[tuple[tf.Tensor, tf.Tensor]] = []  # each with its number of steps
        self._sorted: set[int] = set()

    def visit(self, call: Call, proceed: Callable[[], Nested]) -> Nested:
        run, is_declared = call.run, known.is_declared(call.operation) or call.is_whole
        run.needs_losses = True  # also in validation
        layers = keras_names.all_layers(call.operation) if is_declared else []
        before, traced = [len(keras_names.added_losses(layer)) for layer in layers], len(run.losses)
        states = len(run.rows.stream.after) if run.rows.stream else 0
        outputs = proceed()
        for loss, value in run.losses[traced:]:
            if id(loss) not in self._sorted:
                self._sort_traced(call, loss, value)
        added = [
            [loss for loss in keras_names.added_losses(layer)[count:] if id(loss) not in self._sorted]
            for layer, count in zip(layers, before, strict=True)
        ]
        if any(added) and any(value.is_chunk for value in call.values):
            is_stateless = run.rows.stream is not None and states == len(run.rows.stream.after)
            self._sort(call, values.leaves(outputs), added, is_stateless=is_stateless)
        return outputs

    def _sort_traced(self, call: Call, loss: tf.Tensor, value: Value) -> None:
        self._sorted.add(id(loss))
        kind, length = value.penalty or ("sum" if value.is_chunk else None, None)
        if kind == "other":
            raise _refusal(call)
        if kind == "sum":
            self._sums.append(loss)
        elif length is not None:
            self._means.append((loss, tf.cast(length.total, tf.float64)))

    def tally(self, model: keras.Model) -> Tally:
        on_steps = {id(loss) for loss in self._sums} | {id(loss) for loss, _ in self._means}
        means = [[tf.math.multiply_no_nan(_total([loss]), count), count] for loss, count in self._means]
        return Tally(
            _total(self._sums),
            tf.transpose(means) if means else tf.zeros([2, 0], tf.float64),
            _total([loss for loss in model.losses if id(loss) not in on_steps]),
        )

    def _sort(
        self, call: Call, outputs: list[Value], added: list[list[tf.Tensor]], *, is_stateless: bool
    ) -> None:
        """For a known layer. `added` has its new losses, and then those of each layer inside."""
        if is_stateless and len(call.values) == 1:
            losses = functools.partial(_losses_of_call, call)
            self._add(call, [loss for own in added for loss in own], values.to_batch(call.values[0]), losses)
            return
        regularizer = getattr(call.operation, "_step_regularizer", None)
        if any(added[1:]) or not regularizer or len(added[0]) > len(outputs):
            raise _refusal(call)
        for loss, output in zip(added[0], outputs, strict=False):
            if output.lengths:
                self._add(call, [loss], values.to_batch(output), lambda rows: [regularizer(rows.flat_values)])

    def _add(self, call: Call, added: list[tf.Tensor], rows: Batch, losses: _Losses) -> None:
        steps = sequences.from_input(rows)
        kinds = tracing.attempt(_are_means, call.operation, losses, steps.values)
        if isinstance(kinds, Exception) or len(kinds) != len(added) or None in kinds:
            raise _refusal(call) from (kinds if isinstance(kinds, Exception) else None)
        for loss, is_mean in zip(added, kinds, strict=True):
            if is_mean:
                self._means.append((loss, tf.cast(steps.row_splits[-1], tf.float64)))
            else:
                self._sums.append(loss)


def _refusal(call: Call) -> ValueError:
    return ValueError(
        f"{call.title} adds a loss that cannot be worked out chunk by chunk. Expected a sum or a "
        "mean over its output's steps, as keras.layers.ActivityRegularization after it gives. Use that, or "
        "leave `chunk_steps` out."
    )


def _total(losses: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.zeros([], tf.float64), *(tf.reduce_sum(tf.cast(own, tf.float64)) for own in losses)])


def _losses_of_call(call: Call, rows: tf.RaggedTensor) -> list[tf.Tensor]:
    layer = call.operation
    run = functools.partial(known.run_alone, lambda x: layer(x[0]), [rows], layer, call.training, "penalties")
    return keras_names.losses_of_trial(keras_names.all_layers(layer), run)


def _are_means(layer: keras.Layer, losses: _Losses, like: tf.Tensor) -> list[bool | None]:
    """For each loss, on made-up rows that are cut in two: True for a mean, False for a sum, or else None."""
    random = np.random.default_rng(0)
    with tf.init_scope():
        # Weights that start at zero would hide the difference.
        weights = [(own, random.uniform(0.1, 0.5, own.shape)) for own in layer.trainable_weights]
        shape = (9, *like.shape[1:])
        steps = random.uniform(0.1, 1, shape) if like.dtype.is_floating else np.ones(shape)
        rows = segments.by_lengths(tf.cast(steps, like.dtype), [3, 6])
        found = []
        for part in (rows, rows[:, :1], rows[:, 1:]):
            with keras.StatelessScope(weights, collect_losses=True):
                found.append([float(_total([own])) for own in losses(part)])
    tolerance = 2e-2 if min(like.dtype.size, tf.as_dtype(layer.compute_dtype).size) < 4 else 1e-4

    def is_mean(whole: float, first: float, second: float) -> bool | None:
        if np.isclose(whole, first + second, tolerance, 0):
            return False
        return True if np.isclose(whole, (2 * first + 7 * second) / 9, tolerance, 0) else None

    return list(map(is_mean, *found))
