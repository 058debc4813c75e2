"""Makes attention with a sliding window linear in the steps, on TensorFlow's ops."""

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.engines.grouped_attention import Bias, Rules, Side
from varseq_tf.flat import host, segments

_LEAST_QUERIES = 128  # Fewer would make the products too small.


def cut(queries: Side, keys: Side, rules: Rules) -> tuple[Side, Side, Rules]:
    """Each block of a row's queries becomes a row, with only the keys that its window reaches."""
    assert rules.window
    if targets.current().exporting:  # Each format has its own attention, in blocks of whole rows.
        return queries, keys, rules
    size = max(rules.window, _LEAST_QUERIES)
    with host.scope():
        index, splits = segments.times((segments.lengths_of(queries.row_splits) + size - 1) // size)
        rows = segments.row_ids(splits)
        starts = tf.gather(queries.row_splits, rows) + index * size
        query_splits = tf.concat([starts, queries.row_splits[-1:]], 0)
        place = index * size + (0 if rules.offsets is None else tf.gather(rules.offsets, rows))
        reach = place + segments.lengths_of(query_splits) + (0 if rules.causal else rules.window - 1)
        end = tf.minimum(reach, tf.gather(segments.lengths_of(keys.row_splits), rows))
        first = tf.minimum(tf.maximum(place - rules.window + 1, 0), end)
        origins = tf.gather(keys.row_splits, rows)
        positions, key_splits = segments.ranges(origins + first, origins + end)
        rules = rules._replace(offsets=place - first)
        if (bias := rules.bias) is not None:
            strides = tf.gather(bias.strides, rows)
            corners = tf.gather(bias.starts, rows) + index * size * strides + first
            rules = rules._replace(
                bias=Bias(bias.values, corners, strides, segments.lengths_of(query_splits))
            )
        if rules.visible is not None:
            rules = rules._replace(visible=tf.gather(rules.visible, positions))
    reached = Side([segments.take(own, positions) for own in keys.tensors], key_splits)
    return Side(queries.tensors, query_splits), reached, rules
