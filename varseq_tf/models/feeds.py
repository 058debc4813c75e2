"""Where a loop of steps inside a graph gets its batches.

A feed has the `count` of batches in a pass, if known, and its `position` in the current one. `arguments`
gives the flat tensors of `argument_spec`. In the graph, `read` returns `use(batch)` or else `otherwise()`.
"""

import itertools
from typing import Any, TypeAlias

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data import components
from varseq_tf.data.sources import Source


class MemoryFeed:
    """The graph gathers each batch itself, so there is no iterator to make and no thread to wait for."""

    def __init__(self, source: Source) -> None:
        self._source, self.position = source, 0
        self.count: int | None = source.count
        self._data = tf.nest.flatten(source.element, expand_composites=True)
        self._rows: list[tf.Tensor] = []
        self.batch_spec = tf.nest.map_structure(any_rows, source.element)
        self.argument_spec = (
            self.batch_spec,
            tf.TensorSpec([None], tf.int64),
            tf.TensorSpec([None], tf.int64),
        )

    def restart(self) -> None:
        rows, self.position = self._source.next_epoch(), 0
        self._rows = [rows.values, rows.row_splits]

    def skip(self, count: int) -> None:
        self.position = min(self.position + count, self._source.count)

    def arguments(self) -> list[tf.Tensor]:
        return [*self._data, *self._rows]

    @staticmethod
    def read(arguments: Any, position: tf.Tensor, use: Any, otherwise: Any) -> Any:
        element, rows, splits = arguments
        return use(components.take(element, rows[splits[position] : splits[position + 1]]))


class DatasetFeed:
    def __init__(self, dataset: tf.data.Dataset, *, whole_passes: bool) -> None:
        count = int(dataset.cardinality())
        self.count, self.position = count if count >= 0 else None, 0
        # Making an iterator can take longer than a short epoch, so one serves them all where it can.
        self._repeats = whole_passes and count > 0
        self._dataset = _repeated(dataset) if self._repeats else dataset
        self._iterator: tf.data.Iterator | None = None
        self.batch_spec = dataset.element_spec
        self.argument_spec = tf.data.IteratorSpec(dataset.element_spec)

    def restart(self) -> None:
        if self._iterator is None or not (self._repeats and self.position == self.count):
            self._iterator = iter(self._dataset)
        self.position = 0

    def skip(self, count: int) -> None:
        count = count if self.count is None else min(count, self.count - self.position)
        self.position += sum(1 for _ in itertools.islice(self._iterator or (), count))

    def arguments(self) -> list[tf.Tensor]:
        return list(tf.nest.flatten(self._iterator, expand_composites=True))

    @staticmethod
    def read(arguments: Any, position: tf.Tensor, use: Any, otherwise: Any) -> Any:
        batch = arguments.get_next_as_optional()
        result = tf.cond(batch.has_value(), lambda: use(batch.get_value()), otherwise)
        tensorflow_names.keep_as_function_call()
        return result


Feed: TypeAlias = MemoryFeed | DatasetFeed


def _repeated(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Reads ahead within an epoch only, so that a callback's change between epochs takes effect at once."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.prefetch(1).repeat().with_options(options)


def any_rows(tensor: Any) -> tf.TypeSpec:
    """The spec of a tensor, for any number of rows."""
    shape = [None, *tensor.shape[1:]]
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits.dtype)
    return tf.TensorSpec(shape, tensor.dtype)


def feed_of(data: Any, *, whole_passes: bool) -> Feed | None:
    """None for data that only Keras's own loops can read."""
    if isinstance(data, Source):
        plain = all(isinstance(t, tf.Tensor | tf.RaggedTensor) for t in tf.nest.flatten(data.element))
        # On a GPU host the pipeline keeps the data, and the gathering, on the CPU.
        if plain and not tf.config.list_logical_devices("GPU"):
            return MemoryFeed(data)
        data = data.dataset()
    if not isinstance(data, tf.data.Dataset):
        return None
    specs = tf.nest.flatten(data.element_spec)
    known = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec
    return DatasetFeed(data, whole_passes=whole_passes) if all(isinstance(s, known) for s in specs) else None
