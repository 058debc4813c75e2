"""`batch` and `flat_map` for pipelines whose iterators may be checkpointed.

TensorFlow's own two let go of their input when it runs out, which reading ahead makes happen early. A
checkpoint then lacks the state of any shuffle before them, and the later epochs of a restored run differ.
"""

from collections.abc import Callable

import tensorflow as tf

_plain = tf.autograph.experimental.do_not_convert


def batch(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    return dataset.group_by_window(
        _plain(lambda *_: tf.zeros([], tf.int64)), _plain(lambda _, window: window.batch(size)), size
    )


def flat_map(dataset: tf.data.Dataset, function: Callable[..., tf.data.Dataset]) -> tf.data.Dataset:
    return dataset.interleave(_plain(function), cycle_length=1)
