"""Length-bucketed ragged batches from a stream of single examples."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from varseq_tf.data import batch_plans, checkpointable, origins
from varseq_tf.flat import checks, host, sequences

_plain = tf.autograph.experimental.do_not_convert
_MOST_BUCKETS = 32
# Past the boundaries, and wherever they lie far apart, each bucket is this much wider than the last.
_GROWTH = 1.2


@host.for_data
def bucket_by_sequence_length(
    dataset: tf.data.Dataset,
    *,
    batch_size: int | None = None,
    max_tokens: int | None = None,
    boundaries: Sequence[int] | None = None,
    sample_size: int = 512,
) -> tf.data.Dataset:
    """Groups a stream of single examples into ragged batches of like length. Nothing is dropped.

    >>> stream = tf.data.Dataset.from_tensor_slices([1, 5, 2, 6]).map(tf.range)
    >>> buckets = vs.data.bucket_by_sequence_length(stream, batch_size=2, boundaries=[3])
    >>> [batch.row_lengths().numpy().tolist() for batch in buckets]
    [[1, 2], [5, 6]]

    A component is a sequence if it is ragged or its first axis has no fixed size. If none is, those of `x`
    are. An example's length is that of its longest sequence. Memory holds at most one batch for each bucket,
    and `sample_size` examples while boundaries are estimated. The stream is read once in each epoch.

    Args:
        dataset: Unbatched examples: a tensor, tuple or dict each.
        batch_size, max_tokens: As in `batches`.
        boundaries: Rising lengths, each the first of a new bucket. By default they are estimated from the
            first `sample_size` examples, which are then batched like the rest.
        sample_size: How many examples the estimate uses.
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise ValueError(
            f"Expected a tf.data.Dataset, got a {type(dataset).__name__}. For data in memory, use "
            "vs.data.batches."
        )
    batch_size, max_tokens = batch_plans.check_sizes(batch_size, max_tokens)
    checks.positive_integer("sample_size", sample_size)
    is_tuple = type(dataset.element_spec) is tuple
    measured = dataset.map(_plain(lambda *parts: _measure(parts if is_tuple else parts[0])))

    def rows(bound: tf.Tensor) -> tf.Tensor:
        if max_tokens is None:
            return tf.constant(batch_size, tf.int64)
        return tf.clip_by_value(max_tokens // tf.maximum(bound, 1), 1, batch_size or max_tokens)

    # An example's key is the greatest length that its bucket takes, which sets the rows of its batch.
    if boundaries is None:
        keyed = _with_estimated_keys(measured, sample_size, rows)
    else:
        bounds = tf.constant(_checked(boundaries), tf.int64) - 1

        def key(length: tf.Tensor, element: Any) -> Any:
            past = _rung(length) if max_tokens else tf.constant(tf.int64.max, tf.int64)
            return _bound(bounds, length[None], past[None])[0], element

        keyed = measured.map(_plain(key))
    batched = keyed.group_by_window(
        _plain(lambda bound, _: bound),
        _plain(
            lambda bound, window: window.map(_plain(lambda _, element: element)).ragged_batch(rows(bound))
        ),
        window_size_func=_plain(rows),
    )
    return origins.finish(batched, origins.Origin(is_stream=True))


def _checked(boundaries: Sequence[int]) -> list[int]:
    values = [checks.positive_integer("boundaries", value) for value in boundaries]
    if any(a >= b for a, b in itertools.pairwise(values)):
        raise ValueError(f"Expected rising `boundaries`, got {values}. Sort them and remove repeats.")
    return values


def _measure(element: Any) -> tuple[tf.Tensor, Any]:
    element = tf.nest.map_structure(sequences.dense_if_uniform, element)
    if any(part.shape.rank is None for part in tf.nest.flatten(element)):
        raise ValueError(
            "A component of the stream has no known rank. Give it one with tf.ensure_shape, as [None, "
            "features]."
        )
    if not any(map(_is_sequence, tf.nest.flatten(element))):
        x = tf.nest.map_structure(_forget_length, element[0] if type(element) is tuple else element)
        element = (x, *element[1:]) if type(element) is tuple else x
    parts = [part for part in tf.nest.flatten(element) if _is_sequence(part)]
    if not parts:
        raise ValueError(
            "Expected examples that hold a sequence, got only scalars. Split text into tokens first."
        )
    return tf.reduce_max(list(map(sequences.row_count, parts))), element


def _is_sequence(part: Any) -> bool:
    return isinstance(part, tf.RaggedTensor) or (part.shape.rank > 0 and part.shape[0] is None)


def _forget_length(part: tf.Tensor) -> tf.Tensor:
    """So that a stream whose rows happen to be equally long gives ragged batches too."""
    return tf.compat.v1.placeholder_with_default(part, [None, *part.shape[1:]]) if part.shape.rank else part


def _rung(lengths: tf.Tensor) -> tf.Tensor:
    """The next length up on a geometric ladder."""
    exponent = tf.math.ceil(tf.math.log(tf.cast(tf.maximum(lengths, 1), tf.float64)) / math.log(_GROWTH))
    return tf.maximum(tf.cast(tf.exp(exponent * math.log(_GROWTH)), tf.int64), lengths)


def _bound(bounds: tf.Tensor, lengths: tf.Tensor, past: tf.Tensor) -> tf.Tensor:
    index = tf.searchsorted(bounds, lengths)
    return tf.where(index < tf.size(bounds), tf.gather(tf.pad(bounds, [[0, 1]]), index), past)


def _with_estimated_keys(measured: tf.data.Dataset, sample_size: int, rows: Any) -> tf.data.Dataset:
    """Estimates inside the pipeline, so that a source that can be read only once loses nothing."""

    def estimate(lengths: tf.Tensor) -> tf.Tensor:
        # A stream that ends within the sample gets fewer buckets, or it would be all remainders.
        count = tf.size(lengths, tf.int64)
        filled = tf.cast(tf.reduce_sum(tf.ones_like(lengths) / rows(lengths)) / 2, tf.int64)
        buckets = tf.where(count < sample_size, tf.clip_by_value(filled, 1, _MOST_BUCKETS), _MOST_BUCKETS)
        quantiles = tf.minimum(tf.range(1, _MOST_BUCKETS + 1, dtype=tf.int64), buckets)
        return tf.gather(tf.sort(lengths), (count - 1) * quantiles // buckets)

    def key_block(bounds: tf.Tensor, block: tuple[tf.Tensor, tf.Tensor]) -> Any:
        lengths, boxes = block
        is_first = bounds[0] < 0
        bounds = tf.where(is_first, estimate(lengths), bounds)
        keys = _bound(bounds, lengths, _rung(lengths))
        is_all = is_first & (tf.size(lengths) < sample_size)
        return bounds, (tf.where(is_all, keys, tf.minimum(keys, _rung(lengths))), boxes)

    # In a box, an example of any shape is one scalar, and can be batched without being copied.
    def box(length: tf.Tensor, element: Any) -> tuple[tf.Tensor, tf.Tensor]:
        (boxed,) = tf.nest.flatten(tf.experimental.Optional.from_value(element), expand_composites=True)
        return length, boxed

    def unbox(key: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, Any]:
        spec = tf.OptionalSpec(measured.element_spec[1])
        return key, tf.nest.pack_sequence_as(spec, [boxed], expand_composites=True).get_value()

    unknown = tf.fill([_MOST_BUCKETS], tf.constant(-1, tf.int64))
    blocks = checkpointable.batch(measured.map(_plain(box)), sample_size).scan(unknown, _plain(key_block))
    keyed = checkpointable.flat_map(blocks, lambda *block: tf.data.Dataset.from_tensor_slices(block))
    return keyed.map(_plain(unbox))
