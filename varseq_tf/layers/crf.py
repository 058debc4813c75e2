"""A linear-chain conditional random field."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from varseq_tf.engines import working_dtype
from varseq_tf.layers.base import OwnLayer, Steps, register
from varseq_tf.ops import alignment, checks, heads, segments
from varseq_tf.ops.aliases import Batch, Shape, TensorLike
from varseq_tf.ops.scan import scan
from varseq_tf.ops.sequences import Sequences


@register
class CRF(OwnLayer):
    """A linear-chain head. Its output is the best tag path of each row, one-hot.

    >>> model = vs.Sequential([
    ...     keras.Input((None, 3), ragged=True),
    ...     keras.layers.Dense(4),
    ...     vs.layers.CRF(4),
    ... ])
    >>> model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    >>> history = model.fit([np.ones((3, 3)), np.ones((1, 3))], [[0, 1, 2], [3]], verbose=0)

    A loss of `vs.Model` or `vs.losses.PerStep` does not see that output. It sees each step's tag
    distribution given the true tag before it and all the scores. By the chain rule, a cross-entropy on
    those is exactly the negative log-likelihood of the path, divided by the real steps. The layer must
    therefore be the last of its output, apart from `ToPadded` and `ToRagged`.

    A path scores `start[first tag] + sum(scores) + sum(transitions[tag, next tag]) + end[last tag]`.

    Args:
        num_tags: Number of tags, which is also the width of the input: unnormalised scores.
    """

    _saved = ("num_tags",)

    def __init__(self, num_tags: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_tags = tags = checks.positive_integer("num_tags", num_tags)
        self.transitions, self.start, self.end = (
            self.add_weight(name=name, shape=shape, initializer="zeros", autocast=False)
            for name, shape in [("transitions", (tags, tags)), ("start", (tags,)), ("end", (tags,))]
        )

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 3 or input_shape[-1] != self.num_tags:
            raise ValueError(
                f"CRF expected scores of shape [rows, steps, {self.num_tags}], got {tuple(input_shape)}. "
                f"Put vs.layers.TimeDistributed(keras.layers.Dense({self.num_tags})) before it."
            )

    def call(self, scores: Batch, mask: Batch | None = None) -> Batch:
        return self._apply(scores, mask, training=False)

    def _compute(self, steps: Sequences, training: bool | None) -> Steps:
        return Steps(tf.one_hot(self._best_path(steps), self.num_tags, dtype=self.compute_dtype))

    def _restore(self, result: Batch | Steps, steps: Sequences) -> Batch:
        return heads.attach(super()._restore(result, steps), heads.Source(self, steps))

    def decode(self, scores: TensorLike, mask: Batch | None = None) -> Batch:
        """Each row's best path: int32 tags, ragged or padded like the scores `[rows, steps, num_tags]`."""
        steps = self._read_scores(scores, mask)
        return steps.restore(self._best_path(steps))

    def log_likelihood(self, scores: TensorLike, tags: TensorLike, mask: Batch | None = None) -> tf.Tensor:
        """`[rows]`: the log-probability of each row's `tags`, `[rows, steps]`. It is 0 for an empty row."""
        steps = self._read_scores(scores, mask)
        flat_tags = alignment.per_step(tags, steps, "tags")
        logits = self._conditionals(steps, flat_tags)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(flat_tags, tf.int32), logits)
        return -segments.sum_rows(losses, steps.row_splits)

    def _read_scores(self, scores: TensorLike, mask: Batch | None) -> Sequences:
        scores = alignment.as_tensor(scores)
        self._check_features(scores.shape, self.num_tags)
        return self._read(scores, mask)

    def _tensors(self, steps: Sequences) -> list[tf.Tensor]:
        """The scores, the end weights, and the transitions with the start weights as a last row."""
        scores, end, transitions, start = (
            tf.cast(tensor, working_dtype(self.compute_dtype))
            for tensor in (steps.values, self.end, self.transitions, self.start)
        )
        return [scores, end, tf.concat([transitions, start[None]], 0)]

    def _futures(self, steps: Sequences, reduce: Callable[..., tf.Tensor]) -> tf.Tensor:
        """[N, tags]: the score of a tag and of all that can follow it, up to a constant for each step."""
        scores, end, transitions = self._tensors(steps)
        transitions = transitions[:-1]

        def step(score: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            future = score + states[0]
            # Only differences matter, and without this a long row's total would round them away.
            future -= tf.stop_gradient(tf.reduce_max(future, axis=1, keepdims=True))
            return future, [reduce(transitions + future[:, None], axis=2)]

        last = tf.tile(end[None], [steps.rows, 1])
        return scan(step, scores, steps.row_splits, [last], output_shape=[self.num_tags], reverse=True)[0]

    def _best_path(self, steps: Sequences) -> tf.Tensor:
        futures = tf.stop_gradient(self._futures(steps, tf.reduce_max))
        transitions = tf.stop_gradient(self._tensors(steps)[2])

        def step(future: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            tag = tf.argmax(tf.gather(transitions, states[0]) + future, axis=1, output_type=tf.int32)
            return tag, [tag]

        start = tf.fill([steps.rows], self.num_tags)
        return scan(step, futures, steps.row_splits, [start], output_shape=[])[0]

    def _conditionals(self, steps: Sequences, tags: tf.Tensor, known: tf.Tensor | None = None) -> tf.Tensor:
        """[N, tags]: the logits of each step's tag, given the known tags before it. Others are never read."""
        tags = tags if known is None else tf.where(known, tags, tf.zeros_like(tags))
        valid = (tags >= 0) & (tags < self.num_tags) & (tf.cast(tf.cast(tags, tf.int32), tags.dtype) == tags)
        message = f"Expected tags from 0 to {self.num_tags - 1}, but step {{}} has {{}}."
        tags = tf.cast(checks.require_rows(tags, valid, message, tags), tf.int32)
        transitions, futures = self._tensors(steps)[2], self._futures(steps, tf.reduce_logsumexp)
        if known is not None:
            return self._filtered(steps, transitions, futures, tf.where(known, tags, -1))
        starts = tf.gather(steps.row_splits, segments.row_ids(steps.row_splits))
        before = tf.where(
            starts == tf.range(steps.row_splits[-1]), self.num_tags, tf.pad(tags, [[1, 0]])[:-1]
        )
        return segments.take(transitions, before) + futures

    def _filtered(
        self, steps: Sequences, transitions: tf.Tensor, futures: tf.Tensor, tags: tf.Tensor
    ) -> tf.Tensor:
        """Sums over the unknown tags, marked -1. The state is the log-probability of the tag before."""
        never, count = -1e30, self.num_tags

        def step(inputs: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            future, certain = tf.split(inputs, 2, axis=1)
            moves = tf.nn.log_softmax(transitions + future[:, None])
            logits = tf.reduce_logsumexp(states[0][:, :, None] + moves, axis=1)
            is_known = tf.reduce_max(certain, axis=1, keepdims=True) == 0
            return logits, [
                tf.pad(tf.where(is_known, certain, logits), [[0, 0], [0, 1]], constant_values=never)
            ]

        certain, start = (
            tf.cast(tf.one_hot(own, width, 0.0, never), futures.dtype)
            for own, width in [(tags, count), (tf.fill([steps.rows], count), count + 1)]
        )
        values = tf.concat([futures, certain], 1)
        return scan(step, values, steps.row_splits, [start], output_shape=[count])[0]
