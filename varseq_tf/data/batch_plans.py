"""Which rows share a batch. The batch sizes are fixed once; only the order of the rows changes."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.flat import checks, segments

# With `max_tokens`, rows whose lengths are within this ratio may trade places.
_BAND = 1.1
# With `batch_size`, a row may move by this many batches from its place in the order of lengths.
_DRIFT = 2


class Plan(NamedTuple):
    """Each epoch sorts the rows by a key drawn from [low, low + spread), and cuts them at `splits`."""

    splits: np.ndarray
    low: np.ndarray
    spread: np.ndarray
    sizes: tuple[int | None, int | None]  # the `batch_size` and `max_tokens` that it was made for
    is_bucketed: bool = True  # If so, the batches take random turns. If not, a short one stays last.

    def batches(self, seed: tf.Tensor | None) -> tf.RaggedTensor:
        """The rows of each batch, for a seed of shape [2] or else in the input order."""
        count, kept = len(self.low), int(self.splits[-1])
        if seed is None:
            return segments.by_splits(np.arange(kept), self.splits)
        # Few and raw ops: tf.data optimizes this graph afresh at each epoch, at a cost for each op.
        noise = tf.raw_ops.StatelessRandomUniform(shape=[count], seed=seed, dtype=tf.float64)
        keys = tf.constant(-self.low, tf.float64) - noise * tf.constant(self.spread, tf.float64)
        if kept < count:  # Rows are dropped at random, or they would always be the longest.
            keys = tf.where(
                tf.random.experimental.stateless_shuffle(tf.range(count), seed) < kept, keys, -np.inf
            )
        order = tf.raw_ops.TopKV2(input=keys, k=kept).indices
        if not self.is_bucketed:
            return segments.by_splits(tf.cast(order, tf.int64), self.splits)
        turns = tf.raw_ops.StatelessRandomUniform(
            shape=[len(self.splits) - 1], seed=seed + 1, dtype=tf.float64
        )
        turns = tf.raw_ops.TopKV2(input=turns, k=len(self.splits) - 1).indices
        bounds = (tf.gather(own, turns) for own in (self.splits[:-1], self.splits[1:]))
        return segments.spans(tf.cast(order, tf.int64), *bounds)


def check_sizes(batch_size: int | None, max_tokens: int | None) -> tuple[int | None, int | None]:
    if max_tokens is None:
        return checks.positive_integer("batch_size", 32 if batch_size is None else batch_size), None
    rows = None if batch_size is None else checks.positive_integer("batch_size", batch_size)
    return rows, checks.positive_integer("max_tokens", max_tokens)


def make(
    lengths: np.ndarray,
    batch_size: int | None,
    max_tokens: int | None,
    *,
    shuffle: bool,
    bucket: bool = False,
    drop_remainder: bool = False,
) -> Plan:
    batch_size, max_tokens = sizes = check_sizes(batch_size, max_tokens)
    count = len(lengths)
    if max_tokens is not None:
        if drop_remainder:
            raise ValueError(
                "`drop_remainder` needs batches of one size, but `max_tokens` varies it. Pass only one."
            )
        if shuffle and not bucket:
            raise ValueError(
                "With shuffle=True, `max_tokens` needs bucket=True: the number of batches would vary."
            )
        bounds = _band_bounds(lengths) if shuffle else lengths
        return Plan(
            _fill(np.sort(bounds) if shuffle else bounds, batch_size, max_tokens), bounds, np.array(1), sizes
        )
    assert batch_size is not None
    if drop_remainder:
        if count < batch_size:
            raise ValueError(
                f"drop_remainder=True leaves no batch of {batch_size} from {count} sequences. Lower "
                "`batch_size`."
            )
        count -= count % batch_size
    splits = np.append(np.arange(0, count, batch_size), count)
    if not bucket:
        return Plan(splits, np.zeros_like(lengths), np.array(1), sizes, is_bucketed=False)
    _, index, ties = np.unique(lengths, return_inverse=True, return_counts=True)
    return Plan(splits, (np.cumsum(ties) - ties)[index], ties[index] + _DRIFT * batch_size, sizes)


def _band_bounds(lengths: np.ndarray) -> np.ndarray:
    """For each row, the greatest length in its band."""
    distinct, index = np.unique(lengths, return_inverse=True)
    bounds, start = np.empty_like(distinct), 0
    while start < len(distinct):
        end = int(np.searchsorted(distinct, max(distinct[start] * _BAND, 1), side="right"))
        bounds[start:end], start = distinct[end - 1], end
    return np.asarray(bounds[index])


def _fill(lengths: np.ndarray, batch_size: int | None, max_tokens: int) -> np.ndarray:
    """Closes a batch when one more row would take rows x longest row past `max_tokens`."""
    splits, rows, longest = [0], 0, 1
    for index, length in enumerate(lengths.tolist()):
        if rows and (rows == batch_size or (rows + 1) * max(longest, length) > max_tokens):
            splits.append(index)
            rows, longest = 0, 1
        rows, longest = rows + 1, max(longest, length)
    return np.array([*splits, len(lengths)])
