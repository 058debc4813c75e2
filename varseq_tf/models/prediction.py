"""`predict` for data in memory: no pipeline, one traced function, and flat tensors."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training, tensorflow_names
from varseq_tf.data import buffers, components
from varseq_tf.models import feeds, loops, programs, reading
from varseq_tf.ops.aliases import Nested
from varseq_tf.ops.sequences import Batch

# After this many shapes of dense input, a model that declares none is traced for any size of step axis.
_MOST_SHAPES = 2


class Column(NamedTuple):
    """One input: its flat values, and its row splits from the outermost in."""

    values: np.ndarray
    splits: list[np.ndarray]

    def cut(self, start: int, stop: int) -> list[tf.Tensor]:
        """The flat tensors of those rows."""
        parts = []
        for own in self.splits:
            own = own[start : stop + 1]
            start, stop = own[0], own[-1]
            parts.append(own - start)
        return [buffers.adopt(array) for array in (self.values[start:stop], *parts)]


class Rows(NamedTuple):
    size: int
    columns: list[Column]
    specs: Nested  # in the structure that `predict_step` takes
    key: Hashable  # stands for the specs


def read(model: keras.Model, x: Nested) -> Rows | None:
    """None for data, such as a sparse tensor, that only Keras's own loop can read."""
    graph = keras_names.graph_of(model)
    if graph is not None and (rows := _plain_rows(graph, x)):
        return rows
    element = components.without_padding(reading.inputs(model, x))
    tensors = tf.nest.flatten(element)
    if not all(isinstance(t, tf.Tensor | tf.RaggedTensor) and t.shape.rank for t in tensors):
        return None
    count = components.count_rows({"x": element}, may_be_empty=True)
    columns = [
        Column(tensorflow_names.view(values), list(map(tensorflow_names.view, splits)))
        for values, *splits in (tf.nest.flatten(tensor, expand_composites=True) for tensor in tensors)
    ]
    specs = tf.nest.map_structure(feeds.any_rows, element)
    if graph is not None:
        declared = dict(zip(map(id, keras_names.match_inputs(graph, specs)), graph.inputs, strict=False))
        specs = tf.nest.map_structure(lambda spec: _as_declared(spec, declared.get(id(spec))), specs)
    return Rows(count, columns, specs, repr(specs))


def _plain_rows(graph: keras.Function, x: Nested) -> Rows | None:
    """The commonest case with nothing to convert or check: a list of float arrays for one input of steps."""
    declared = graph.inputs[0]
    if type(x) is not list or not x or len(graph.inputs) > 1 or isinstance(graph.input, dict):
        return None
    _, *shape = declared.shape
    if declared.dtype != "float32" or len(shape) < 2 or shape[0] is not None or None in shape[1:]:
        return None
    features = tuple(shape[1:])
    if not all(type(row) is np.ndarray and row.dtype.kind == "f" and row.shape[1:] == features for row in x):
        return None
    if reading.takes_ids(graph):
        return None
    splits = np.array([0, *itertools.accumulate(map(len, x))], np.int64)
    values = np.concatenate(x, out=buffers.empty((splits[-1], *features), np.float32))
    return Rows(len(x), [Column(values, [splits])], None, "plain")


def _as_declared(spec: tf.TypeSpec, declared: keras.KerasTensor | None) -> tf.TypeSpec:
    """So that one trace serves every width of padding."""
    if declared is None or not isinstance(spec, tf.TensorSpec) or len(declared.shape) != spec.shape.rank:
        return spec
    return tf.TensorSpec(
        [free and size for free, size in zip(declared.shape, spec.shape, strict=True)], spec.dtype
    )


def predict(model: keras.Model, rows: Rows, batch_size: int, options: dict[str, Any]) -> Nested:
    starts = range(0, rows.size, batch_size)[: options["steps"] or None]
    batches: Iterator[Nested] = (on_batch(model, rows, start, start + batch_size) for start in starts)
    if options["callbacks"] or options["verbose"] != 0:
        batches = _with_callbacks(
            model, batches, len(starts), loops.callback_list(model, options, 1, len(starts))
        )
    first, *others = batches
    if others:
        first = keras.tree.map_structure(lambda *parts: _joined(parts), first, *others)
    return as_numpy(first)


def on_batch(model: keras.Model, rows: Rows, start: int, stop: int) -> Nested:
    tensors = [tensor for column in rows.columns for tensor in column.cut(start, stop)]
    return _program(model, rows)(tensors)


def _program(model: keras.Model, rows: Rows) -> programs.Program:
    known, specs, key = programs.attached(model.predict_function), rows.specs, rows.key
    assert known is not None
    if key not in known and len(known) >= _MOST_SHAPES and keras_names.graph_of(model) is None:
        specs = tf.nest.map_structure(_any_steps, specs)
        key = repr(specs)

    def make() -> programs.Program:
        features = rows.columns[0].values.shape[1:]
        own = tf.RaggedTensorSpec([None, None, *features], tf.float32, 1) if specs is None else specs
        return programs.Program(lambda x: model.predict_step((x,)), [own])

    return known.get(key, make)


def _any_steps(spec: tf.TypeSpec) -> tf.TypeSpec:
    is_padded = isinstance(spec, tf.TensorSpec) and (spec.shape.rank > 2 or spec.dtype.is_integer)
    return tf.TensorSpec([None, None, *spec.shape[2:]][: spec.shape.rank], spec.dtype) if is_padded else spec


def _with_callbacks(
    model: keras.Model, batches: Iterator[Nested], count: int, callbacks: keras.callbacks.CallbackList
) -> Iterator[Nested]:
    model.stop_predicting = False
    callbacks.on_predict_begin()
    for index in range(count):
        callbacks.on_predict_batch_begin(index)
        outputs = next(batches)
        yield outputs
        callbacks.on_predict_batch_end(index, {"outputs": outputs})
        if model.stop_predicting:
            break
    callbacks.on_predict_end()


def _joined(parts: tuple[Batch, ...]) -> Batch | np.ndarray | None:
    if (
        isinstance(parts[0], tf.Tensor)
        and parts[0].shape.rank
        and len({tuple(t.shape[1:]) for t in parts}) == 1
    ):
        return np.concatenate(list(map(tensorflow_names.view, parts)))
    return None if parts[0] is None else keras_training.join_batches(list(parts))


def as_numpy(outputs: Nested) -> Nested:
    if isinstance(outputs, tf.Tensor):
        return outputs.numpy()
    return keras.tree.map_structure(lambda t: t.numpy() if isinstance(t, tf.Tensor) else t, outputs)
