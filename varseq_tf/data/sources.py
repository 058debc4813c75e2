"""Data in memory together with the plan of its batches. A Dataset reads it, and so can `fit` itself."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from varseq_tf.data import batch_plans, components, origins
from varseq_tf.data.batch_plans import Plan
from varseq_tf.data.origins import Origin
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.flat import host


class Source:
    def __init__(self, element: Any, plan: Plan, shuffler: Shuffler | None) -> None:
        """With no shuffler, the rows stay in their order."""
        self.element, self.count, self.shuffler, self._plan = element, len(plan.splits) - 1, shuffler, plan

    def with_element(self, element: Any) -> "Source":
        """The same batches of other tensors for the same rows."""
        return Source(element, self._plan, self.shuffler)

    def in_order(self) -> "Source":
        """All the rows as they were given, in batches that are no larger."""
        lengths = components.lengths(self.element, len(self._plan.low))
        return Source(self.element, batch_plans.make(lengths, *self._plan.sizes, shuffle=False), None)

    def with_seed(self, seed: int) -> "Source":
        return Source(self.element, self._plan, Shuffler(seed))

    @host.for_data
    def next_epoch(self) -> tf.RaggedTensor:
        """The rows of each batch, as the next pass over the Dataset would have them."""
        return self._plan.batches(None if self.shuffler is None else self.shuffler.next_seed())

    @host.for_data
    def dataset(self) -> tf.data.Dataset:
        def batches(seed: tf.Tensor | None) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensor_slices(self._plan.batches(seed))

        rows = batches(None) if self.shuffler is None else self.shuffler.each_pass(batches, self.count)
        return pipeline(rows, self.element, components.take, Origin(self.shuffler, self, rows=self.element))


def pipeline(
    keys: tf.data.Dataset, element: Any, read: Callable[[Any, tf.Tensor], Any], origin: Origin
) -> tf.data.Dataset:
    """A batch `read(element, key)` for each key, made ahead of time and ready for tf.distribute."""
    dataset = keys.map(components.for_map(element, read), num_parallel_calls=2, deterministic=True)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return origins.finish(dataset.prefetch(2).with_options(options), origin)
