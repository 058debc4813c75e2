"""Counts over the replicas of a tf.distribute strategy."""

import tensorflow as tf


def exist() -> bool:
    return bool(tf.distribute.get_strategy().num_replicas_in_sync > 1)


def are_several() -> bool:
    """Whether this code runs as one replica among others."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def total(count: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce("SUM", count) if are_several() else count


def fraction(count: tf.Tensor) -> tf.Tensor | float:
    """This replica's part of a count over all replicas."""
    if not are_several():
        return 1 / tf.distribute.get_strategy().num_replicas_in_sync
    return tf.math.divide_no_nan(count, tf.stop_gradient(total(count)))
