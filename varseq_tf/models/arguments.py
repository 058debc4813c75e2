"""The data of `fit`, `evaluate` and `predict`, as batches for our loops or for Keras's."""

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training, tensorflow_names
from varseq_tf.data import batch_plans, components, declarations, origins, reader
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.data.sources import Source
from varseq_tf.graph import entry
from varseq_tf.models import class_weights, python_batches
from varseq_tf.ops import checks, host

_signature = functools.cache(inspect.signature)


def bind(method: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """All the arguments of a bound method by name, defaults included."""
    bound = _signature(method.__func__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    options = dict(list(bound.arguments.items())[1:])
    return {**options.pop("kwargs", {}), **options}


def read(model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """A tuple of three for data in memory. What gives batches is returned as it is."""
    if reader.in_memory(x):
        return entry.examples(model, x, y, sample_weight)
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"When `x` is a {type(x).__name__}, `y` and `sample_weight` should not be passed. Put them in "
            "its batches, as (x, y, sample_weight)."
        )
    return x


def batch_size(given: int | None, steps: int | None, rows: int) -> int:
    """As in Keras, a number of steps with no batch size shares all the rows among them."""
    shared = -(-rows // steps) if steps and steps > 0 and rows else 32
    return checks.positive_integer("batch_size", shared if given is None else given)


@host.for_data
def batches(
    model: keras.Model,
    data: Any,
    size: int | None,
    steps: int | None,
    shuffle: bool | str = False,
    class_weight: dict[int, float] | None = None,
    *,
    again: bool = False,
) -> Any:
    """The result of `read`, with its class weights: a Source, a Dataset, or what only Keras reads."""
    if isinstance(data, tuple):
        rows = components.count_rows(data)
        size, data = batch_size(size, steps, rows), class_weights.weighed(model, data, class_weight)
        if any(isinstance(own, tf.SparseTensor) for own in tf.nest.flatten(data)):
            return keras_training.array_adapter(*data, batch_size=size, shuffle=shuffle)
        shuffle = bool(shuffle) and shuffle != "batch"  # That is the order inside each batch.
        element, _ = reader.element(*data)
        plan = batch_plans.make(components.lengths(element, rows), size, None, shuffle=shuffle)
        return Source(element, plan, Shuffler(None) if shuffle else None)
    if python_batches.is_one(data):
        data = python_batches.adapter(model, data, bool(shuffle), class_weight, read_ahead=not again)
    elif source := origins.source_of(data):
        for tensor, declared in _inputs(model, source.element):
            declared.warn_if_padded(tensor)
        return source.with_element(class_weights.weighed(model, source.element, class_weight))
    elif isinstance(data, tf.data.Dataset):
        data = _watched(model, class_weights.add_to(model, data, class_weight) if class_weight else data)
    elif class_weight:
        raise ValueError(
            f"`class_weight` cannot be added to a {type(data).__name__}. Put weights in its batches."
        )
    is_split = isinstance(data, tf.data.Dataset) and model.distribute_strategy.num_replicas_in_sync > 1
    return tensorflow_names.keeping_features(data) if is_split else data


def _inputs(model: keras.Model, batch: Any) -> list[tuple[Any, declarations.Declared]]:
    graph, x = keras_names.graph_of(model), batch[0] if isinstance(batch, tuple) else batch
    declared = keras.tree.flatten(entry.declared(model))
    return [] if graph is None else list(zip(keras_names.match_inputs(graph, x), declared, strict=False))


def _watched(model: keras.Model, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Looks for padding in dense batches for ragged inputs. A traced model cannot see their values."""
    pending = {}
    for index, (spec, own) in enumerate(_inputs(model, dataset.element_spec)):
        if isinstance(spec, tf.TensorSpec) and own.tensor.ragged and not own.is_masked:
            pending[index] = own

    def look(index: int, tensor: tf.Tensor) -> None:
        if index in pending and pending[index].warn_if_padded(tensor):
            pending.pop(index, None)

    def watch(*parts: Any) -> Any:
        batch = parts if type(dataset.element_spec) is tuple else parts[0]
        for index in list(pending):
            tf.py_function(functools.partial(look, index), [_inputs(model, batch)[index][0]], [])
        return batch

    return dataset.map(tf.autograph.experimental.do_not_convert(watch)) if pending else dataset


def shufflers(data: object) -> list[Shuffler]:
    """The shuffles of `vs.data` that the batches have been through."""
    records = [data] if isinstance(data, Source) else origins.of(data)
    return [own.shuffler for own in records if own.shuffler]


def for_keras(data: Any) -> Any:
    return data.dataset() if isinstance(data, Source) else data
