"""Forecasting windows over many series. A window is cut only when its batch is read."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from varseq_tf.data import components, conversion, reader, sources
from varseq_tf.data.origins import Origin
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.ops import checks, host, segments


@host.for_data
def windows(
    x: Any,
    y: Any = None,
    *,
    steps: int,
    horizon: int = 1,
    stride: int = 1,
    min_steps: int | None = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int | None = None,
) -> tf.data.Dataset:
    """A Dataset of batches of (a window of `x`, the `horizon` steps of `y` that follow it).

    >>> (past, future), = vs.data.windows([[1, 2, 3, 4], [5, 6, 7]], steps=2)
    >>> past.to_list(), future.numpy().tolist()
    ([[1, 2], [2, 3], [5, 6]], [[3], [4], [7]])

    The windows are ragged, `[rows, (steps), ...]`, and the targets dense, `[rows, horizon, ...]`. No window
    spans two series, and none is stored. A warning counts the series that are too short for any.

    Args:
        x: The series, as in `batches`. A dense part of a tuple or dict has one entry for each series, which
            comes with each of its windows.
        y: What to forecast, with as many steps as `x`. By default `x` itself.
        steps: The length of a window.
        horizon: How many steps to forecast.
        stride: The distance between the ends of two windows.
        min_steps: The length of each series' first window. Later ones grow until they have `steps`.
        batch_size: The most windows in a batch.
        shuffle: Whether the order changes with each epoch. If not, it is by series and then by time.
        seed: As in `batches`.
    """
    sizes = {"steps": steps, "horizon": horizon, "stride": stride, "batch_size": batch_size}
    steps, horizon, stride, batch_size = (checks.positive_integer(*own) for own in sizes.items())
    first_end = steps if min_steps is None else checks.positive_integer("min_steps", min_steps)
    if first_end > steps:
        raise ValueError(f"Expected `min_steps` to be at most steps={steps}, got {min_steps}. Lower it.")
    x, y, row_splits = _series(x, y)
    window_splits = np.cumsum([0, *_window_counts(np.diff(row_splits), first_end, horizon, stride)])
    total = int(window_splits[-1])

    def numbers(seed: tf.Tensor | None) -> tf.data.Dataset:
        def of_batch(start: tf.Tensor) -> tf.Tensor:
            own = tf.range(start, tf.minimum(start + batch_size, total))
            return own if seed is None else _permuted(own, total, seed)

        return tf.data.Dataset.range(0, total, batch_size).map(
            tf.autograph.experimental.do_not_convert(of_batch)
        )

    def cut(data: Any, number: tf.Tensor) -> tuple[Any, Any]:
        x, y, row_splits, window_splits = data
        series = tf.searchsorted(window_splits[1:], number, side="right", out_type=tf.int64)
        first_step = tf.gather(row_splits, series)
        ends = first_step + first_end + stride * (number - tf.gather(window_splits, series))
        future = ends[:, None] + tf.range(horizon, dtype=tf.int64)

        def window(part: Any) -> Any:
            if not isinstance(part, tf.RaggedTensor):
                return tf.gather(part, series)
            return segments.spans(part.values, tf.maximum(ends - steps, first_step), ends)

        targets = tf.nest.map_structure(lambda part: tf.gather(part.values, future), y)
        return tf.nest.map_structure(window, x), targets

    count = -(-total // batch_size)
    shuffler = Shuffler(seed) if shuffle else None
    keys = shuffler.each_pass(numbers, count) if shuffler else numbers(None)
    return sources.pipeline(
        keys, (x, y, tf.constant(row_splits), tf.constant(window_splits)), cut, Origin(shuffler)
    )


def _series(x: Any, y: Any) -> tuple[Any, Any, np.ndarray]:
    """`x` and `y` as tensors, and the row splits that all their sequences share."""
    x, y = components.without_padding((reader.read(x, "x"), reader.read(y, "y")))
    if isinstance(x, tf.Tensor) and x.shape.rank > 2:  # series of equal length
        x = conversion.ragged(x, dtype=x.dtype)
    if isinstance(y, tf.Tensor) and y.shape.rank > 1:
        y = conversion.ragged(y, dtype=y.dtype)
    components.count_rows((x, y))
    ragged = {name: part for name, part in components.leaves(x, "x") if isinstance(part, tf.RaggedTensor)}
    if not ragged:
        raise ValueError(
            "Expected `x` as a list of series, got a dense array. Put a single series in a list; for an "
            "array [series, steps], use vs.ragged(x)."
        )
    if y is None:
        if len(ragged) > 1:
            raise ValueError(
                f"Expected one thing to forecast, but `x` holds {list(ragged)}. Pass one as `y`."
            )
        (y,) = ragged.values()
    first, expected = next((name, part.row_lengths().numpy()) for name, part in ragged.items())
    for name, part in [*ragged.items(), *components.leaves(y, "y")]:
        if not isinstance(part, tf.RaggedTensor):
            raise ValueError(
                f"Expected {name} to have a value at each step, got an array of shape {part.shape}. Pass a "
                "list with one array for each series."
            )
        got = part.row_lengths().numpy()
        if (differs := got != expected).any():
            row = differs.argmax()
            raise ValueError(
                f"Series {row} has {expected[row]} steps in {first}, but {got[row]} in {name}. Give them "
                "the same steps: `windows` does the shifting."
            )
    return x, y, np.concatenate([[0], np.cumsum(expected, dtype=np.int64)])


def _window_counts(lengths: np.ndarray, first_end: int, horizon: int, stride: int) -> np.ndarray:
    least = first_end + horizon
    counts = np.maximum((lengths - least) // stride + 1, 0)
    remedy = "Lower `steps` or `horizon`, or allow shorter windows with `min_steps`."
    if not counts.any():
        raise ValueError(
            f"A window and its horizon need {least} steps, but the longest series has {lengths.max()}. "
            f"{remedy}"
        )
    if len(short := np.flatnonzero(counts == 0)):
        warnings.warn(
            f"{len(short)} of {len(lengths)} series are too short for a window and are left out, first "
            f"series {short[0]}: a window and its horizon need {least} steps. {remedy}",
            stacklevel=4,
        )
    return counts


def _permuted(numbers: tf.Tensor, total: int, seed: tf.Tensor) -> tf.Tensor:
    """Where a random permutation of range(total) sends the numbers, without making all of it."""

    def permute(numbers: tf.Tensor, last: int) -> tf.Tensor:
        key = tf.concat([seed, [0]], 0)
        return tf.reshape(
            tf.raw_ops.RandomIndexShuffle(
                index=numbers, seed=key, max_index=tf.constant(last, tf.int64), rounds=16
            ),
            [-1],
        )

    if total <= 2**16 or (total - 1).bit_count() > 1:
        return permute(numbers, total - 1)
    # The op never gives a last number that is a large power of 4. So one more is permuted, and skipped.
    permuted = permute(numbers, total)
    return tf.where(permuted == total, permute(permuted, total), permuted)
