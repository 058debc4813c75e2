"""Which rows share a batch. The batch sizes are fixed once; only the order of the rows changes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf import checks

# With `max_tokens`, rows whose lengths are within this ratio may trade places.
_BAND = 1.1
# With `batch_size`, a row may move by this many batches from its place in the order of lengths.
_DRIFT = 2


class Plan(NamedTuple):
    splits: np.ndarray  # batch i holds order[splits[i]:splits[i + 1]]
    order: Callable[[tf.Tensor], tf.Tensor]  # from an epoch's seed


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
    bucket: bool,
    drop_remainder: bool,
) -> Plan:
    batch_size, max_tokens = check_sizes(batch_size, max_tokens)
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
        if not shuffle:
            return Plan(_fill(lengths, batch_size, max_tokens), lambda _: tf.range(count, dtype=tf.int64))
        bounds = _band_bounds(lengths)
        keys = tf.constant(bounds)
        return Plan(
            _fill(np.sort(bounds), batch_size, max_tokens), lambda seed: _sort(permutation(count, seed), keys)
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
    keys = tf.constant(lengths)

    def order(seed: tf.Tensor) -> tf.Tensor:
        if not shuffle:
            return tf.range(count, dtype=tf.int64)
        rows = permutation(len(lengths), seed)[:count]  # Dropped before sorting, or it would be the longest.
        if not bucket:
            return rows
        drift = tf.random.stateless_uniform([count], [seed, 1], 0, _DRIFT * batch_size, tf.float64)
        return tf.gather(_sort(rows, keys), tf.argsort(tf.range(count, dtype=tf.float64) + drift))

    return Plan(splits, order)


def permutation(count: int, seed: tf.Tensor, stream: int = 0) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(tf.range(count, dtype=tf.int64), [seed, stream])


def _sort(rows: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    return tf.gather(rows, tf.argsort(tf.gather(keys, rows), stable=True))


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
