"""CTC's prefix beam search, in TensorFlow's own ops so that a SavedModel can hold it.

At each step a prefix stays as it is or grows by a label, and the `width` likeliest results are kept. Only two
numbers are stored for each step and prefix, so memory does not grow with the classes.
"""

from typing import NamedTuple

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import checks, host, segments

WIDEST = 2**16
_MOST_STORED = 2**27  # steps x width of one row, at 8 bytes each
_STORED_TOGETHER = 2**22  # Rows are searched together up to this many.
_NEVER = float("-inf")


class _Beams(NamedTuple):
    """Each is `[rows, width]`, with the likeliest prefix first. Unused places have a probability of 0."""

    on_blank: tf.Tensor  # the log-probability of the paths that end in a blank
    on_label: tf.Tensor  # and of those that end in the last label
    last: tf.Tensor  # that label, or the blank for the empty prefix
    key: tf.Tensor  # a 64-bit fingerprint of the row's number and the prefix
    parent_key: tf.Tensor  # that of the prefix without its last label


@targets.primitive
def search(
    scores: tf.RaggedTensor, blank: int, width: int, paths: int
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """Each row's best label sequences, and their log-probabilities in float64."""
    with host.scope():
        lengths, most = tf.cast(scores.row_lengths(), tf.int64), _MOST_STORED // width
        message = (
            f"Row {{}} has {{}} steps, and a `beam_width` of {width} takes at most {most}. "
            "Pass a narrower beam, or cut the row."
        )
        lengths = checks.require_rows(lengths, lengths <= most, message, lengths)
        order = tf.argsort(lengths, direction="DESCENDING", stable=True)
        starts = tf.gather(tf.cast(scores.row_splits, tf.int64), order)
        labels, sizes, totals, counts = _IN_A_GRAPH[scores.dtype](
            tf.stop_gradient(scores.values), starts, tf.gather(lengths, order), [blank, width, paths]
        )
        found = (segments.by_lengths(own, counts) for own in (segments.by_lengths(labels, sizes), totals))
        labels, totals = (segments.take_rows(own, tf.math.invert_permutation(order)) for own in found)
    return labels, totals


def _in_groups(
    values: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor, options: tf.Tensor
) -> list[tf.Tensor]:
    """For rows sorted longest first: all labels, each sequence's size and score, and each row's count."""
    blank, width, paths = tf.unstack(options, 3)

    def group(done: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        near = lengths[done : done + WIDEST // width]
        padded = tf.range(1, tf.size(near, tf.int64) + 1) * near[0]
        fits = (padded <= 2 * tf.cumsum(near)) & (padded * tf.cast(width, tf.int64) <= _STORED_TOGETHER)
        end = done + tf.maximum(tf.math.count_nonzero(fits, dtype=tf.int32), 1)
        found = _search(values, starts[done:end], lengths[done:end], blank, width, paths)
        return end, [array.write(array.size(), own) for array, own in zip(arrays, found, strict=True)]

    arrays = [
        tf.TensorArray(dtype, 1, True, infer_shape=False, element_shape=[None]).write(0, tf.zeros([0], dtype))
        for dtype in (tf.int32, tf.int64, tf.float64, tf.int64)
    ]
    _, arrays = tf.while_loop(
        lambda done, _: done < tf.size(lengths), group, (0, arrays), parallel_iterations=1
    )
    return [array.concat() for array in arrays]


# Always a graph, where a step is many times as fast.
_IN_A_GRAPH = {
    dtype: tf.function(
        _in_groups,
        [
            tf.TensorSpec([None, None], dtype),
            *[tf.TensorSpec([None], tf.int64)] * 2,
            tf.TensorSpec([3], "int32"),
        ],
        autograph=False,
    )
    for dtype in (tf.float32, tf.float64)
}


def _search(
    values: tf.Tensor,
    starts: tf.Tensor,
    lengths: tf.Tensor,
    blank: tf.Tensor,
    width: tf.Tensor,
    paths: tf.Tensor,
) -> list[tf.Tensor]:
    rows, classes, steps = tf.size(lengths), tf.shape(values)[1], tf.cast(lengths[0], tf.int32)
    zero, never = tf.constant(0, tf.float64), tf.constant(_NEVER, tf.float64)
    # After its end a row reads blanks for certain, which changes nothing.
    silence = tf.one_hot(blank, classes, zero, never)
    no_blank = tf.one_hot(blank, classes, never, zero)
    ranks = tf.minimum(width + 1, classes - 1)
    firsts = tf.range(rows)[:, None] * width
    grown, rank = _worth_trying(width, ranks)
    grown_in_all = firsts + grown
    sources = tf.concat([firsts + tf.range(width), grown_in_all], 1)

    def forward(
        time: tf.Tensor, beams: _Beams, history: tf.TensorArray
    ) -> tuple[tf.Tensor, _Beams, tf.TensorArray]:
        is_running = (now := tf.cast(time, tf.int64)) < lengths
        scores = tf.cast(tf.gather(values, tf.where(is_running, starts + now, starts[0])), tf.float64)
        chances = tf.where(is_running[:, None], tf.nn.log_softmax(scores), silence)
        total = _add(beams.on_blank, beams.on_label)

        def growing(parents: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            """A label that repeats the last one must come after a blank."""
            return tf.where(
                _at(beams.last, parents) == labels, _at(beams.on_blank, parents), _at(total, parents)
            )

        # A prefix stays by a blank or a repeat. Its parent, if still in the beam, also grows into it.
        parent = _places(beams.parent_key, beams.key)
        has_parent = (parent >= 0) & (total > never)
        inherited = tf.where(has_parent, growing(tf.maximum(parent, 0), beams.last), never)
        on_label = _add(beams.on_label, inherited) + tf.gather(chances, beams.last, batch_dims=1)
        on_blank = total + tf.gather(chances, [blank], axis=1)

        added, labels = (tf.gather(own, rank, axis=1) for own in tf.math.top_k(chances + no_blank, ranks))
        children = _pair(tf.where(has_parent, parent, -1), beams.last, classes)
        is_new = _places(_pair(grown_in_all, labels, classes), children) < 0
        fresh = tf.where(is_new, growing(grown_in_all, labels) + added, never)

        chosen = tf.math.top_k(tf.concat([_add(on_blank, on_label), fresh], 1), width).indices
        source, on_label, last = (
            tf.gather(own, chosen, batch_dims=1)
            for own in (sources, tf.concat([on_label, fresh], 1), tf.concat([beams.last, labels], 1))
        )
        stays, key = chosen < width, _at(beams.key, source)
        beams = _Beams(
            tf.where(stays, _at(on_blank, source), never),
            on_label,
            last,
            tf.where(stays, key, _fingerprint(key, last)),
            tf.where(stays, _at(beams.parent_key, source), key),
        )
        return time + 1, beams, history.write(time, tf.stack([source, tf.where(stays, -1, last)]))

    def array(rank: int) -> tf.TensorArray:
        return tf.TensorArray(tf.int32, steps + 1, element_shape=[None] * rank, infer_shape=False)

    blanks = tf.fill([rows, width], blank)
    empty = _Beams(
        tf.tile(tf.one_hot([0], width, zero, never), [rows, 1]),
        tf.fill([rows, width], never),
        blanks,
        _fingerprint(tf.cast(firsts + tf.range(width), tf.int64), blanks),
        tf.zeros([rows, width], tf.int64) - 1,
    )
    _, beams, history = tf.while_loop(
        lambda time, *_: time < steps, forward, (0, empty, array(3)), parallel_iterations=1
    )
    totals = _add(beams.on_blank, beams.on_label)[:, :paths]
    is_found = totals > never
    ends = tf.boolean_mask(firsts + tf.range(paths), is_found)

    def backward(
        time: tf.Tensor, places: tf.Tensor, spelt: tf.TensorArray
    ) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
        places, labels = tf.unstack(tf.gather(tf.reshape(history.read(time), [2, -1]), places, axis=1), 2)
        return time - 1, places, spelt.write(time, labels)

    spelt = array(1).write(steps, tf.fill(tf.shape(ends), -1))
    *_, spelt = tf.while_loop(
        lambda time, *_: time >= 0, backward, (steps - 1, ends, spelt), parallel_iterations=1
    )
    labels = tf.transpose(spelt.stack())
    return [
        tf.boolean_mask(labels, labels >= 0),
        tf.math.count_nonzero(labels >= 0, 1),
        tf.boolean_mask(totals, is_found),
        tf.math.count_nonzero(is_found, 1),
    ]


def _worth_trying(width: tf.Tensor, ranks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The pairs of a prefix's rank and a label's rank that can reach the beam, both counted from 0.

    Prefix p with label r is no likelier than any of the p + 1 best prefixes with any of the r + 1 best
    labels, but for a repeat of its last. So with (p + 1) r above the width, enough others fill the beam.
    """
    pairs = tf.ragged.range(tf.minimum(width // tf.range(1, width + 1) + 1, ranks), row_splits_dtype=tf.int32)
    return pairs.value_rowids(), pairs.values


def _add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The sum of two probabilities, as logarithms that may both be minus infinity."""
    most = tf.maximum(a, b)
    return most + tf.math.log1p(tf.exp(tf.minimum(a, b) - tf.maximum(most, tf.float64.min)))


def _at(table: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(table, [-1]), places)


def _places(wanted: tf.Tensor, among: tf.Tensor) -> tf.Tensor:
    """Where each number first occurs in the flattened `among`, or -1."""
    count = tf.size(among)
    _, kinds = tf.unique(tf.concat([tf.reshape(among, [-1]), tf.reshape(wanted, [-1])], 0))
    known, asked = tf.split(kinds, [count, -1], num=2)
    first = tf.math.unsorted_segment_min(tf.range(count), known, count + 1)
    places = tf.gather(first, tf.minimum(asked, count))
    return tf.reshape(tf.where(places < count, places, -1), tf.shape(wanted))


def _pair(places: tf.Tensor, labels: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.cast(places, tf.int64) * tf.cast(classes, tf.int64) + tf.cast(labels, tf.int64)


def _fingerprint(keys: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    pairs = tf.reshape(tf.stack([keys, tf.cast(labels, tf.int64)], 2), [-1, 2])
    return tf.reshape(tf.bitcast(tf.fingerprint(pairs), tf.int64), tf.shape(keys))
