"""Cuts rows into pieces where `reset` is true. Each piece then runs as a row of its own."""

import tensorflow as tf

from varseq_tf.flat import host, segments, sequences
from varseq_tf.flat.sequences import Sequences


class Pieces:
    """An empty row is one empty piece."""

    def __init__(self, steps: Sequences, reset: tf.Tensor) -> None:
        with host.scope():
            splits, reset = steps.row_splits, tf.cast(reset, tf.int64)
            positions = tf.range(splits[-1])
            cuts = reset * tf.cast(positions != tf.gather(splits, segments.row_ids(splits)), tf.int64)
            self._firsts = tf.range(tf.size(splits, tf.int64)) + tf.gather(segments.splits_of(cuts), splits)
            self._rows = segments.row_ids(self._firsts)
            pieces = tf.range(self._firsts[-1])
            self._is_first = pieces == tf.gather(self._firsts, self._rows)
            later = tf.gather(tf.pad(segments.true_positions(cuts), [[1, 0]]), pieces - self._rows)
            starts = tf.where(self._is_first, tf.gather(splits, self._rows), later)
            piece_splits = tf.concat([starts, splits[-1:]], 0)
            self._is_reset = (tf.gather(tf.pad(reset, [[0, 1]]), starts) > 0) & (starts < piece_splits[1:])
        rows = segments.by_splits(tf.identity(steps.values), piece_splits)
        self.steps = sequences.from_input(rows)

    def starts(self, fresh: tf.Tensor, carried: tf.Tensor | None) -> tf.Tensor:
        """Each piece's state. A row's first piece goes on from `carried`, unless its first step is reset."""
        fresh = segments.take(fresh, self._rows)
        if carried is None:
            return fresh
        return segments.where_rows(
            self._is_first & ~self._is_reset, segments.take(carried, self._rows), fresh
        )

    def read_last(self, tensor: tf.Tensor, *, reverse: bool) -> tf.Tensor:
        return segments.take(tensor, self._firsts[:-1] if reverse else self._firsts[1:] - 1)
