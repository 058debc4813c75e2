"""Where each step and row of a batch lies in cuDNN's padded tensors. It is worked out on the host."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from varseq_tf.flat import host, segments

# Up to this many padded steps, memory is no concern and a second call would only add its own steps' time.
SMALL_BATCH = 2**15


class Places(NamedTuple):
    """Pairs n entries, which are steps or rows, with the slots of one padded grid for each group of rows.

    No entry is in two slots, so `spread` and `collect` are each other's gradient and both are gathers.
    """

    grids: list[tf.Tensor]  # [rows, columns] each: the entry in each slot, and n in padding
    slots: tf.Tensor  # [n]: each entry's slot, counted through all grids; one past the last if it has none

    def spread(self, entries: tf.Tensor) -> list[tf.Tensor]:
        """From `[n, width]` to `[rows, columns, width]` for each group, with zeros as padding."""
        return _move([entries], self.grids, [self.slots])

    def collect(self, groups: Sequence[tf.Tensor]) -> tf.Tensor:
        """The inverse of `spread`. An entry that has no slot is zero."""
        return _move(groups, [self.slots], self.grids)[0]


class Layout(NamedTuple):
    """Two groups: the ordinary rows, and the long ones, of which there are usually none."""

    lengths: list[tf.Tensor]  # int32, for each group
    rows: Places  # one column
    steps: dict[bool, Places]  # by whether the direction is backward
    has_long_rows: tf.Tensor
    is_empty: tf.Tensor  # [B, 1]. Empty rows are in no group, since cuDNN may crash on them.


@host.pinned
def of(row_splits: tf.Tensor, backward: Iterable[bool], small_batch: int) -> Layout:
    """One layout for all the directions, of which `backward` says which way each runs."""
    lengths = segments.lengths_of(row_splits)
    row_count, step_count = tf.size(lengths, tf.int64), row_splits[-1]
    with_filler = tf.pad(lengths, [[0, 1]])
    bound = _longest_ordinary_row(with_filler, small_batch)
    is_ordinary = (lengths > 0) & (lengths <= bound)
    # The first call is always made. If it has no rows, it gets one step of padding.
    groups = [tf.where(tf.concat([is_ordinary, [~tf.reduce_any(is_ordinary)]], 0)), tf.where(lengths > bound)]
    call_lengths: list[tf.Tensor] = []
    grids: dict[bool, list[tf.Tensor]] = {reverse: [] for reverse in backward}
    for rows in groups:
        starts, counts = tf.gather(row_splits, rows), tf.gather(with_filler, rows)
        call_lengths.append(tf.cast(tf.maximum(tf.squeeze(counts, 1), 1), tf.int32))
        times = tf.range(tf.maximum(tf.reduce_max(counts), 1))
        is_real = times < counts
        for reverse, own in grids.items():
            own.append(
                tf.where(is_real, starts + counts - 1 - times if reverse else starts + times, step_count)
            )
    return Layout(
        call_lengths,
        _places(groups, row_count),
        {reverse: _places(own, step_count) for reverse, own in grids.items()},
        tf.size(groups[1]) > 0,
        tf.expand_dims(lengths == 0, 1),
    )


def _longest_ordinary_row(lengths: tf.Tensor, small_batch: int) -> tf.Tensor:
    """Longer rows get their own call, but only if the padded batch is large and that more than halves it."""
    ordered = tf.sort(lengths)
    shorter = tf.cumsum(tf.cast(ordered > 0, tf.int64))
    padded = shorter * ordered + (shorter[-1] - shorter) * ordered[-1]
    best, whole = tf.argmin(padded), padded[-1]
    return tf.where((whole > small_batch) & (2 * padded[best] < whole), ordered[best], ordered[-1])


def _places(grids: list[tf.Tensor], count: tf.Tensor) -> Places:
    entries = tf.concat([tf.reshape(grid, [-1, 1]) for grid in grids], 0)
    size = tf.size(entries, tf.int64)
    return Places(
        grids, tf.tensor_scatter_nd_update(tf.fill([count + 1], size), entries, tf.range(size))[:-1]
    )


def _move(parts: Sequence[tf.Tensor], there: list[tf.Tensor], back: list[tf.Tensor]) -> list[tf.Tensor]:
    width = parts[0].shape[-1]

    def gather(parts: Sequence[tf.Tensor], indices: list[tf.Tensor]) -> list[tf.Tensor]:
        flat = [tf.reshape(part, [-1, width]) for part in parts]
        table = tf.concat([*flat, tf.zeros([1, width], flat[0].dtype)], 0)
        return [tf.gather(table, own) for own in indices]

    @tf.custom_gradient
    def move(*parts: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        return gather(parts, there), lambda *upstream: gather(upstream, back)

    return list(move(*parts))
