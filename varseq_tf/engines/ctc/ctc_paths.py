"""Connectionist temporal classification on ragged scores: the checks of its input, its loss and its decoding.

TensorFlow's loss wants padded, time-major scores with the blank last, and fails on a batch that has no steps.
"""

import numbers
from typing import NamedTuple

import tensorflow as tf

from varseq_tf.engines.ctc import ctc_beams, ctc_logits
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Batch

MOST_PAIRS_IN_LOSS = 10**8  # steps x labels of one row. TensorFlow's op keeps 32 bytes for each.
_MOST_PAIRS_IN_LOGARITHMS = 5 * 10**7  # of a padded batch
_MOST_PADDED, _MOST_PADDED_PER_REAL = 2**28, 16  # scores of a batch


class _Padded(NamedTuple):
    scores: tf.Tensor  # [steps, rows + 1, classes]. The extra row has one step.
    lengths: tf.Tensor  # int32


def checked_blank(blank: object) -> int:
    if isinstance(blank, bool) or not isinstance(blank, numbers.Integral):
        raise ValueError(f"Expected `blank` to be the number of a class, such as 0 or -1, got {blank!r}.")
    return int(blank)


def checked_classes(shape: tf.TensorShape, dtype: tf.DType, blank: int) -> int:
    if shape.rank != 3 or not dtype.is_floating or (shape[2] or 0) < 2:
        raise ValueError(
            f"CTC expected float scores [rows, steps, classes], with a class for the blank and one for each "
            f"label; got {dtype.name} {shape}. End the model with return_sequences=True and "
            "Dense(labels + 1), and put the scores of a single row in a list."
        )
    if not -shape[2] <= blank < shape[2]:
        raise ValueError(f"Expected `blank` to be one of the {shape[2]} classes of the scores, got {blank}.")
    return int(shape[2])


def result_dtype(dtype: tf.DType | str) -> tf.DType:
    return tf.float64 if dtype == tf.float64 else tf.float32


def read_scores(scores: Batch, blank: int) -> tuple[tf.RaggedTensor, int]:
    """The real steps, and the blank as a class from 0."""
    classes = checked_classes(scores.shape, scores.dtype, blank)
    return sequences.to_ragged(scores), blank % classes


def usable_scores(scores: Batch, blank: int) -> tuple[tf.RaggedTensor, int]:
    """As `read_scores`. The logarithm of a probability may be minus infinity, but not for every class."""
    scores, blank = read_scores(scores, blank)
    values = tf.cast(scores.values, result_dtype(scores.dtype))
    # A NaN makes the sum NaN, which fails any comparison. None is negated, since TensorFlow would turn
    # `not <` into `>=`.
    is_finite = tf.abs(tf.reduce_max(values, 1)) < float("inf")
    usable = tf.cast(is_finite & (tf.reduce_sum(values, 1) <= float("inf")), tf.float32)
    bad = segments.sum_rows(1 - usable, scores.row_splits)
    message = "Expected scores that are numbers, but row {} has NaN or infinity at {} of its steps."
    return checks.require_rows(scores.with_values(values), bad < 1, message, tf.cast(bad, tf.int64)), blank


def read_labels(labels: Batch, blank: int | None, rows: tf.Tensor | None = None) -> tf.RaggedTensor:
    """Int32. Labels that have no lengths end where only blanks or negative numbers follow."""
    if labels.shape.rank == 3 and labels.shape[2] == 1:
        labels = sequences.to_ragged(labels)[:, :, 0] if sequences.has_lengths(labels) else labels[:, :, 0]
    if labels.shape.rank == 1:  # One label for each row, and so no padding.
        labels = segments.by_lengths(labels, tf.ones(tf.shape(labels), tf.int64))
    if labels.shape.rank != 2 or labels.dtype == tf.string:
        raise ValueError(
            f"Expected a sequence of class numbers for each row, got {labels.dtype.name} {labels.shape}. "
            "Encode text with keras.layers.StringLookup, and one-hot labels with argmax."
        )
    real = None
    if not sequences.has_lengths(labels):
        is_label = tf.cast(labels, tf.float64) >= 0
        is_label = is_label if blank is None else is_label & (tf.cast(labels, tf.float64) != blank)
        real = tf.cumsum(tf.cast(is_label, tf.int32), 1, reverse=True) > 0
    ragged = sequences.from_input(labels, real).to_ragged()
    if rows is not None:
        ragged = checks.require_equal(ragged, rows, ragged.nrows(), "Expected labels for {} rows, got {}.")
    return checks.exact_cast(ragged, tf.int32, "the labels", "Labels are the numbers of classes.")


def checked_labels(
    labels: tf.RaggedTensor, scores: tf.RaggedTensor, blank: int, read: tf.Tensor, *, remedy: str | None = ""
) -> tf.RaggedTensor:
    """Raises unless each row that is to be `read` has labels in range, and enough steps for them.

    `remedy` ends the message for too few steps. With None, those are let through.
    """
    classes, rows = scores.shape[2], segments.row_ids(labels.row_splits)

    def count(flags: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(tf.cast(flags, tf.int64), rows, labels.nrows())

    is_wrong = (labels.values < 0) | (labels.values >= classes) | (labels.values == blank)
    wrong = tf.math.unsorted_segment_max(
        tf.where(is_wrong, labels.values, tf.int32.min), rows, labels.nrows()
    )
    message = (
        f"CTC expected labels from 0 to {classes - 1}, other than the blank {blank}, but row {{}} has the "
        "label {}. The last layer needs a class for each label and one for the blank."
        + (" Add 1 to labels that start at 0." if blank == 0 else "")
    )
    labels = checks.require_rows(labels, (count(is_wrong) == 0) | ~read, message, wrong)
    if remedy is None:
        return labels
    needed, steps = steps_needed(labels), scores.row_lengths()
    message = (
        "Row {} is too short for CTC: its output has {} steps, and its labels need {} (one each, and a blank "
        f"between equal ones). Pool or stride less, or leave the row out.{remedy}"
    )
    return checks.require_rows(labels, (steps >= needed) | ~read, message, steps, needed)


def within_limit(labels: tf.RaggedTensor, steps: tf.Tensor, most: int, job: str) -> tf.RaggedTensor:
    """Time and memory follow a row's steps times its labels."""
    steps, counts = (tf.cast(own, tf.int64) for own in (steps, labels.row_lengths()))
    message = (
        f"Row {{}} has {{}} steps and {{}} labels, but {job} takes at most {most:,} steps x labels. "
        "Cut the row and its labels into shorter ones."
    )
    return checks.require_rows(labels, steps * counts <= most, message, steps, counts)


def steps_needed(labels: tf.RaggedTensor) -> tf.Tensor:
    return labels.row_lengths() + segments.sum_rows(tf.cast(_repeats(labels), tf.int64), labels.row_splits)


def losses(labels: tf.RaggedTensor, scores: tf.RaggedTensor, blank: int) -> tf.Tensor:
    """Each row's negative log-likelihood, in float64. The labels must have been checked."""
    # The op takes the logarithm of a softmax, which in float32 is infinite for a score 100 below the best.
    scores = tf.cast(scores, tf.float64)
    labelled = tf.where(labels.row_lengths() > 0)[:, 0]
    own = segments.take_rows(labels, labelled)
    padded = _padded(segments.take_rows(scores, labelled), blank)
    sparse = as_sparse(own.with_values(own.values - tf.cast(own.values > blank, tf.int32)))

    def by_the_op() -> tf.Tensor:
        given = {"labels_indices": sparse.indices, "labels_values": sparse.values}
        return tf.raw_ops.CTCLoss(inputs=padded.scores, sequence_length=padded.lengths, **given).loss

    # Even in float64, that softmax is 0 for a score about 700 below the best.
    read = tf.gather(scores.values, tf.unique(tf.concat([own.values, [blank]], 0))[0], axis=1)
    is_near = tf.reduce_all(tf.reduce_max(scores.values, 1, keepdims=True) - read < 600)
    found = tf.cond(is_near, by_the_op, lambda: _in_logarithms(padded, sparse))
    # With no labels there is one path: all blanks.
    unlabelled = tf.where(labels.row_lengths() == 0)[:, 0]
    empty = segments.take_rows(scores, unlabelled)
    blanks = tf.reduce_logsumexp(empty.values, 1) - empty.values[:, blank]
    totals = tf.concat([found[:-1], segments.sum_rows(blanks, empty.row_splits)], 0)
    return segments.put(totals, tf.concat([labelled, unlabelled], 0), labels.nrows())


def as_sparse(labels: tf.RaggedTensor) -> tf.SparseTensor:
    """With one more row, since TensorFlow's ops fail on a batch that has no labels."""
    splits = tf.concat([labels.row_splits, labels.row_splits[-1:] + 1], 0)
    values = tf.pad(labels.values, [[0, 1]])
    return segments.by_splits(values, splits).to_sparse()


def _in_logarithms(padded: _Padded, labels: tf.SparseTensor) -> tf.Tensor:
    """The same losses for scores that are far apart. It is slower: a loop over the steps."""
    never, blank = tf.constant(-1e30, tf.float64), padded.scores.shape[2] - 1
    dense, counts = tf.sparse.to_dense(labels), tf.math.bincount(tf.cast(labels.indices[:, 0], tf.int32))
    pairs = tf.shape(padded.scores, tf.int64)[0] * (labels.dense_shape[0] - 1) * labels.dense_shape[1]
    message = (
        f"With scores that are over 600 apart, the CTC loss takes at most {_MOST_PAIRS_IN_LOGARITHMS:,} "
        "rows x steps x labels, got {}. Use smaller batches, or scores that are nearer."
    )
    dense = checks.require(dense, pairs <= _MOST_PAIRS_IN_LOGARITHMS, message, pairs)
    # A path goes through a blank, the first label, a blank, the second label, and so on.
    places = tf.reshape(tf.stack([tf.zeros_like(dense) + blank, dense], 2), [tf.shape(dense)[0], -1])
    places = tf.pad(places, [[0, 0], [0, 1]], constant_values=blank)
    may_skip = places != tf.pad(places, [[0, 0], [2, 0]], constant_values=blank)[:, :-2]
    logarithms = tf.transpose(tf.nn.log_softmax(tf.maximum(padded.scores, never)), [1, 0, 2])
    chances = tf.transpose(tf.gather(logarithms, places, axis=2, batch_dims=1), [1, 0, 2])

    def step(totals: tf.Tensor, given: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        before = tf.pad(totals, [[0, 0], [2, 0]], constant_values=never)
        ways = tf.stack([totals, before[:, 1:-1], tf.where(may_skip, before[:, :-2], never)])
        chance, time = given
        return tf.where(time < padded.lengths[:, None], tf.reduce_logsumexp(ways, 0) + chance, totals)

    start = tf.where(tf.range(tf.shape(places)[1]) == 0, tf.zeros_like(places, tf.float64), never)
    totals = tf.foldl(step, (chances, tf.range(tf.shape(chances)[0])), start)
    found = -tf.reduce_logsumexp(tf.gather(totals, 2 * counts[:, None] - [0, 1], batch_dims=1), 1)
    return tf.where(found > -never / 2, tf.constant(float("inf"), tf.float64), found)


def decode(
    scores: Batch, blank: int, width: int, paths: int | None
) -> tf.RaggedTensor | tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """What `vs.ctc_decode` returns."""
    real, blank = usable_scores(scores, blank)
    if width == 1 and paths is None:
        return greedy(real, blank)
    scores = ctc_logits.of(real, scores)
    if width > 1:
        labels, totals = ctc_beams.search(scores, blank, width, paths or 1)
        return labels.values if paths is None else (labels, tf.cast(totals, scores.dtype))
    labels = greedy(real, blank)
    totals = segments.sum_rows(tf.reduce_max(tf.nn.log_softmax(scores.values), 1), scores.row_splits)
    one_each = tf.range(tf.size(scores.row_splits, tf.int64))
    return segments.by_splits(labels, one_each), segments.by_splits(totals, one_each)


def best_path(scores: tf.RaggedTensor) -> tf.RaggedTensor:
    return scores.with_values(tf.argmax(scores.values, 1, tf.int32))


def greedy(scores: tf.RaggedTensor, blank: int, before: tf.Tensor | None = None) -> tf.RaggedTensor:
    """The best class of each step, without repeats and then without blanks. `before` is as in `_repeats`."""
    path = best_path(scores)
    kept = (path.values != blank) & ~_repeats(path, before)
    splits = tf.gather(segments.splits_of(tf.cast(kept, tf.int64)), path.row_splits)
    labels = tf.gather(path.values, tf.reshape(tf.where(kept), [-1]))
    return segments.by_splits(labels, splits)


def _repeats(labels: tf.RaggedTensor, before: tf.Tensor | None = None) -> tf.Tensor:
    """Whether each entry equals the one before it. `before` has the one that came before each row."""
    first = -1 if before is None else tf.gather(before, segments.row_ids(labels.row_splits))
    return labels.values == segments.previous(labels.values, labels.row_splits, first)


def _padded(scores: tf.RaggedTensor, blank: int) -> _Padded:
    before, blanks, after = tf.split(scores.values, [blank, 1, scores.shape[2] - blank - 1], 1)
    lengths = tf.pad(scores.row_lengths(), [[0, 1]], constant_values=1)
    times, _ = segments.times(scores.row_lengths())
    places = tf.stack([times, segments.row_ids(scores.row_splits)], 1)
    shape = [tf.reduce_max(lengths), tf.size(lengths, tf.int64), scores.shape[2]]
    size, real = shape[0] * shape[1] * shape[2], tf.size(scores.values, tf.int64)
    message = (
        "The CTC loss would pad {} scores to {}. Put rows of like length in a batch, as vs.data.batches does "
        "with `bucket=True`, or use smaller batches."
    )
    fits = size <= tf.maximum(_MOST_PADDED_PER_REAL * real, _MOST_PADDED)
    places = checks.require(places, fits, message, real, size)
    padded = tf.scatter_nd(places, tf.concat([before, after, blanks], 1), shape)
    return _Padded(padded, tf.cast(lengths, tf.int32))
