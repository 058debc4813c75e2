"""A new seed for each pass over a data set, in a way that survives a checkpoint."""

import os
import random
from collections.abc import Callable

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data import checkpointable
from varseq_tf.flat import host

# A pass gets its seed from the order of this many numbers. TensorFlow's own shuffle supplies it, since no
# other source of randomness both changes with each pass and is saved with an iterator that has run out.
_DIGITS = 16


class Shuffler:
    """The passes over its datasets, and the calls of `next_seed`, all draw from one series of seeds."""

    @host.for_data
    def __init__(self, seed: int | None) -> None:
        if seed is None:
            must_agree = tensorflow_names.has_other_workers() or "TF_CONFIG" in os.environ
            seed = 0 if must_agree else random.getrandbits(31)
        self.seed = seed
        self._digits = tensorflow_names.shuffled(tf.data.Dataset.range(_DIGITS), _DIGITS, seed)
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False  # It would use up later passes.
        # Once it has started, saving or restoring this iterator saves or restores the place in the series.
        self.bookmark = iter(self._digits.batch(_DIGITS, True).repeat().with_options(options))
        next(self.bookmark)

    def next_seed(self) -> tf.Tensor:
        return _as_seed(next(self.bookmark))

    def each_pass(self, make: Callable[[tf.Tensor], tf.data.Dataset], count: int) -> tf.data.Dataset:
        """The `count` elements of `make(seed)`, with a new seed of shape [2] at each pass."""
        blocks = checkpointable.batch(self._digits, _DIGITS)
        dataset = checkpointable.flat_map(blocks, lambda digits: make(_as_seed(digits)))
        return dataset.apply(tf.data.experimental.assert_cardinality(count))


def _as_seed(digits: tf.Tensor) -> tf.Tensor:
    places = [_DIGITS**place for place in range(_DIGITS // 2)]
    return tf.reduce_sum(tf.reshape(digits, [2, -1]) * tf.constant(places, tf.int64), 1)
