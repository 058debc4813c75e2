"""What a model's steps return, in forms that Keras can gather over batches and workers."""

from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested


def logs(values: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Keras averages the logs of several workers along an axis that scalars lack."""
    across_workers = tensorflow_names.has_other_workers() and tf.distribute.has_strategy()
    return {name: tf.expand_dims(value, 0) for name, value in values.items()} if across_workers else values


class _Parts(NamedTuple):
    """A ragged prediction as plain tensors, since only those can be gathered from several workers."""

    values: tf.Tensor
    lengths: tuple[tf.Tensor, ...]


def prediction(output: Batch) -> Batch | _Parts:
    if sequences.has_lengths(output):
        output = sequences.to_ragged(output)
        if tensorflow_names.has_other_workers():
            return _Parts(output.flat_values, output.nested_row_lengths())
    return output


def reassemble(outputs: Nested) -> Nested:
    def join(node: object) -> tf.RaggedTensor | None:
        return tf.RaggedTensor.from_nested_row_lengths(*node) if isinstance(node, _Parts) else None

    return keras.tree.traverse(join, outputs)
