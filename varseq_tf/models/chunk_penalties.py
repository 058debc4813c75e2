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
from varseq_tf.batching import tracing
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.graph import calls, chunked
from varseq_tf.graph.plans import Site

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

    def __init__(self, stepper: chunked.Stepper, training: bool) -> None:
        self._stepper, self._training = stepper, training
        self._sums: list[tf.Tensor] = []
        self._means: list[tuple[tf.Tensor, tf.Tensor]] = []  # each with its number of steps

    def visit(self, site: Site, values: list[Batch], proceed: Callable[[], Nested]) -> Nested:
        path, links = site.place.path, self._stepper.links
        has_regularizer = getattr(site.operation, "activity_regularizer", None) is not None
        if path not in links and not (has_regularizer and any(own[: len(path)] == path for own in links)):
            return proceed()  # It gets no chunks, or only the calls inside it add losses on them.
        layers = keras_names.all_layers(site.operation)
        before = [len(keras_names.added_losses(layer)) for layer in layers]
        outputs = proceed()
        added = [keras_names.added_losses(layer)[count:] for layer, count in zip(layers, before, strict=True)]
        if any(added):
            self._sort(site, values, keras.tree.flatten(outputs), added)
        return outputs

    def tally(self, model: keras.Model) -> Tally:
        on_steps = {id(loss) for loss in self._sums} | {id(loss) for loss, _ in self._means}
        means = [[tf.math.multiply_no_nan(_total([loss]), count), count] for loss, count in self._means]
        return Tally(
            _total(self._sums),
            tf.transpose(means) if means else tf.zeros([2, 0], tf.float64),
            _total([loss for loss in model.losses if id(loss) not in on_steps]),
        )

    def _sort(
        self, site: Site, values: list[Batch], outputs: list[Batch], added: list[list[tf.Tensor]]
    ) -> None:
        """`added` has the new losses of the call's layer, and then of each layer inside."""
        path, layer = site.place.path, site.operation
        is_leaf = path in self._stepper.links
        if is_leaf and path not in self._stepper.stateful and len(values) == 1:
            losses = functools.partial(_losses_of_call, site, self._training)
            self._add(site, [loss for own in added for loss in own], values[0], losses)
            return
        regularizer = getattr(chunked.as_ours(site), "_step_regularizer", layer.activity_regularizer)
        if is_leaf and (any(added[1:]) or not regularizer or len(added[0]) > len(outputs)):
            raise _refusal(site)
        # The regularizer comes last, with a loss for each output. The calls inside a block sort their own.
        for loss, output in zip(added[0][-len(outputs) :], outputs, strict=False):
            if sequences.has_lengths(output):
                self._add(site, [loss], output, lambda rows: [regularizer(rows.flat_values)])

    def _add(self, site: Site, added: list[tf.Tensor], rows: Batch, losses: _Losses) -> None:
        steps = sequences.from_input(rows)
        kinds = tracing.attempt(_are_means, site.operation, losses, steps.values)
        if isinstance(kinds, Exception) or len(kinds) != len(added) or None in kinds:
            raise _refusal(site) from (kinds if isinstance(kinds, Exception) else None)
        for loss, is_mean in zip(added, kinds, strict=True):
            if is_mean:
                self._means.append((loss, tf.cast(steps.row_splits[-1], tf.float64)))
            else:
                self._sums.append(loss)


def _refusal(site: Site) -> ValueError:
    return ValueError(
        f"{site.call.title} adds a loss that cannot be worked out chunk by chunk. Expected a sum or a "
        "mean over its output's steps, as keras.layers.ActivityRegularization after it gives. Use that, or "
        "leave `chunk_steps` out."
    )


def _total(losses: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.zeros([], tf.float64), *(tf.reduce_sum(tf.cast(own, tf.float64)) for own in losses)])


def _losses_of_call(site: Site, training: bool, rows: tf.RaggedTensor) -> list[tf.Tensor]:
    mode = site.call.training(training)
    run = functools.partial(site.route((calls.Form(True),), mode).run, [rows], mode)
    with keras_names.own_call_context(mode):
        return keras_names.losses_of_trial(keras_names.all_layers(site.operation), run)


def _are_means(layer: keras.Layer, losses: _Losses, like: tf.Tensor) -> list[bool | None]:
    """For each loss, on made-up rows that are cut in two: True for a mean, False for a sum, or else None."""
    random = np.random.default_rng(0)
    with tf.init_scope():
        # Weights that start at zero would hide the difference.
        weights = [(own, random.uniform(0.1, 0.5, own.shape)) for own in layer.trainable_weights]
        shape = (9, *like.shape[1:])
        values = random.uniform(0.1, 1, shape) if like.dtype.is_floating else np.ones(shape)
        rows = segments.by_lengths(tf.cast(values, like.dtype), [3, 6])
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
