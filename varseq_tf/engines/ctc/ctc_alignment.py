"""The best path that spells each row's labels, by Viterbi's algorithm.

A row's path goes through places: a blank, the first label, a blank, the second label, and so on. The places
of all rows lie end to end, longest row first. Memory is one byte for each step and place of a row.
"""

import tensorflow as tf

from varseq_tf.flat import checks, segments

MOST_PAIRS = 2**29  # steps x labels of one row
_PAIRS_TOGETHER = 2**26  # Rows are aligned together up to this many.
_VECTOR = tf.TensorSpec([None], tf.int64)


def align(scores: tf.RaggedTensor, labels: tf.RaggedTensor, blank: int) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Each label's span of steps, and each row's log-probability in float64. Check the labels first."""
    order = tf.argsort(scores.row_lengths(), direction="DESCENDING", stable=True)
    chances = tf.nn.log_softmax(tf.stop_gradient(tf.cast(scores.values, tf.float64)))
    own = segments.take_rows(labels, order)
    firsts = tf.gather(scores.row_splits, order) * scores.shape[2]
    spans, totals = _in_groups(
        tf.reshape(chances, [-1]),
        firsts,
        tf.gather(scores.row_lengths(), order),
        tf.cast(own.values, tf.int64),
        own.row_splits,
        tf.constant([blank, scores.shape[2]], tf.int64),
    )
    rank = tf.math.invert_permutation(order)
    spans, totals = segments.take_rows(own.with_values(spans), rank), tf.gather(totals, rank)
    message = (
        "The labels of row {} cannot be aligned: its scores give each of their paths a probability of 0."
    )
    return checks.require_rows((spans, totals), totals > float("-inf"), message)


# Always a graph, since a step takes a twentieth of the time there.
@tf.function(input_signature=[tf.TensorSpec([None], tf.float64), *[_VECTOR] * 5], autograph=False)
def _in_groups(
    chances: tf.Tensor,
    firsts: tf.Tensor,
    lengths: tf.Tensor,
    labels: tf.Tensor,
    label_splits: tf.Tensor,
    classes: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`_search` on as many rows at a time as fit in a fixed amount of memory."""
    pairs = segments.splits_of(lengths * segments.lengths_of(label_splits))

    def group(start: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        end = tf.maximum(tf.searchsorted(pairs, [pairs[start] + _PAIRS_TOGETHER], "right")[0] - 1, start + 1)
        splits = label_splits[start : end + 1]
        spelt = labels[splits[0] : splits[-1]]
        found = _search(chances, firsts[start:end], lengths[start:end], spelt, splits - splits[0], classes)
        return end, [array.write(array.size(), own) for array, own in zip(arrays, found, strict=True)]

    arrays = [
        tf.TensorArray(own.dtype, 1, True, infer_shape=False, element_shape=[None, *own.shape[1:]]).write(
            0, own
        )
        for own in (tf.zeros([0, 2], tf.int32), tf.zeros([0], tf.float64))
    ]
    _, (spans, totals) = tf.while_loop(
        lambda start, _: start < tf.size(lengths), group, (0, arrays), parallel_iterations=1
    )
    return spans.concat(), totals.concat()


def _search(
    chances: tf.Tensor,
    firsts: tf.Tensor,
    lengths: tf.Tensor,
    labels: tf.Tensor,
    label_splits: tf.Tensor,
    classes: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`firsts` says where each row starts in the flat `chances`. `classes` has the blank and their number."""
    (blank, width), never = tf.unstack(classes, 2), tf.constant(float("-inf"), tf.float64)
    counts = segments.lengths_of(label_splits)
    index, splits = segments.times(2 * counts + 1)
    label_places = segments.true_positions(index % 2)
    spelt = blank + segments.put(labels - blank, label_places, splits[-1])
    may_step, may_skip = index > 0, (index > 1) & (spelt != _shifted(spelt, 2, 0))
    sources = tf.gather(firsts, segments.row_ids(splits)) + spelt
    steps = tf.cast(segments.longest(lengths), tf.int32)
    running = tf.searchsorted(-lengths, -tf.range(steps, dtype=tf.int64))  # the rows at each step

    def forward(
        time: tf.Tensor, totals: tf.Tensor, moves: tf.TensorArray
    ) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
        end = splits[running[time]]
        stay, ended = tf.split(totals, tf.stack([end, -1]), num=2)
        step, skip = (
            tf.where(may[:end], _shifted(stay, by, never), never)
            for by, may in ((1, may_step), (2, may_skip))
        )
        near = tf.maximum(stay, step)
        move = tf.where(skip > near, tf.constant(2, tf.uint8), tf.cast(step > stay, tf.uint8))
        best = tf.maximum(near, skip) + tf.gather(chances, sources[:end] + tf.cast(time, tf.int64) * width)
        return time + 1, tf.concat([best, ended], 0), moves.write(time, move)

    def array(dtype: tf.DType) -> tf.TensorArray:
        return tf.TensorArray(dtype, steps + 1, infer_shape=False, element_shape=[None]).write(
            steps, tf.zeros([0], dtype)
        )

    start = tf.where(may_step, never, tf.zeros([], tf.float64))
    _, totals, moves = tf.while_loop(
        lambda time, *_: time < steps, forward, (0, start, array(tf.uint8)), parallel_iterations=1
    )
    last = splits[1:] - 1
    last -= tf.cast(
        (counts > 0) & (tf.gather(_shifted(totals, 1, never), last) > tf.gather(totals, last)), tf.int64
    )

    def backward(
        time: tf.Tensor, places: tf.Tensor, path: tf.TensorArray
    ) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
        here, waiting = tf.split(places, tf.stack([running[time], -1]), num=2)
        before = here - tf.cast(tf.gather(moves.read(time), here), tf.int64)
        return time - 1, tf.concat([before, waiting], 0), path.write(time, here)

    *_, path = tf.while_loop(
        lambda time, *_: time >= 0, backward, (steps - 1, last, array(tf.int64)), parallel_iterations=1
    )
    places, times = path.concat(), tf.repeat(tf.range(steps), running)
    bounds = (
        tf.math.unsorted_segment_min(times, places, splits[-1]),
        tf.math.unsorted_segment_max(times + 1, places, splits[-1]),
    )
    return tf.gather(tf.stack(bounds, 1), label_places), tf.gather(totals, last)


def _shifted(vector: tf.Tensor, by: int, fill: tf.Tensor | int) -> tf.Tensor:
    return tf.pad(vector, [[by, 0]], constant_values=fill)[:-by]
