"""Tells each step where in its row it lies."""

from typing import Any, cast

import numpy as np
import tensorflow as tf

from varseq_tf.batching.carrying import checked_states
from varseq_tf.flat import checks, segments
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import Before, Chunk, OwnLayer, Steps, register


@register
class PositionEmbedding(OwnLayer):
    """Adds a vector for each step's position among the real steps of its row.

    >>> added = vs.layers.PositionEmbedding()(vs.ragged([np.zeros((2, 2))]))
    >>> added.values.numpy().astype(float).round(2).tolist()
    [[0.0, 1.0], [0.84, 0.54]]

    Args:
        max_length: The vectors are learnt for this many positions, and a longer row raises. With None they
            are fixed: features `2i` and `2i + 1` are the sine and cosine of
            `position / 10000**(2i / features)`.
    """

    streams = True
    _saved = ("max_length",)

    def __init__(self, max_length: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_length = None if max_length is None else checks.positive_integer("max_length", max_length)

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)
        self._features = cast(int, input_shape[2])
        if self.max_length is not None:
            self.embeddings = self.add_weight(
                name="embeddings", shape=(self.max_length, self._features), initializer="uniform"
            )

    def _compute(self, steps: Sequences, training: bool | None) -> Steps:
        return self._added(steps, tf.zeros_like(steps.lengths))

    def _stream(self, inputs: Batch, before: Before) -> Chunk:
        """The state is the number of steps so far."""
        with self._reading_chunk(inputs) as steps:
            (seen,) = checked_states(before.states, [tf.zeros([steps.rows, 1], tf.int64)])
            outputs = self._finish(self._added(steps, seen[:, 0]), steps)
            return Chunk(outputs, [seen + steps.lengths[:, None]])

    def _added(self, steps: Sequences, starts: tf.Tensor) -> Steps:
        self._check_features(steps.source.shape, self._features)
        ends = starts + steps.lengths
        if self.max_length is None:
            index = np.arange(self._features)
            rates, phases = 10000.0 ** (-(index - index % 2) / self._features), index % 2 * np.pi / 2
            added = segments.sines(*segments.ranges(starts, ends), rates, phases, self.compute_dtype)
        else:
            message = (
                f"PositionEmbedding expected at most {self.max_length} steps, but row {{}} has {{}}. Raise "
                "`max_length`, or leave it out for fixed positions of any length."
            )
            ends = checks.require_rows(ends, ends <= self.max_length, message, ends)
            added = segments.take(tf.convert_to_tensor(self.embeddings), segments.ranges(starts, ends)[0])
        return Steps(tf.cast(steps.values, self.compute_dtype) + tf.cast(added, self.compute_dtype))
