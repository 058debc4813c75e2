"""The data of `fit`, `evaluate` and `predict`, as batches for our loops or for Keras's."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, keras_training, tensorflow_names
from varseq_tf.data import batch_plans, components, declarations, leaks, origins, reader
from varseq_tf.data.origins import Origin
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.data.sources import Source
from varseq_tf.flat import checks, host
from varseq_tf.graph import entry
from varseq_tf.models import class_weights, python_batches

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
            declared.unpadded(tensor)
        return source.with_element(class_weights.weighed(model, source.element, class_weight))
    elif isinstance(data, tf.data.Dataset):
        leaks.refuse_split(data)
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
    """Looks for padding in dense batches for ragged inputs."""
    inputs = _inputs(model, dataset.element_spec)
    for spec, declared in inputs:
        declared.refuse_sparse(spec)

    def watch(*parts: Any) -> Any:
        batch = parts if type(dataset.element_spec) is tuple else parts[0]
        for tensor, declared in _inputs(model, batch):
            declared.unpadded(tensor)
        return batch

    is_needed = any(declared.may_be_padded(spec) for spec, declared in inputs)
    return dataset.map(tf.autograph.experimental.do_not_convert(watch)) if is_needed else dataset


def in_order(data: Any) -> Any:
    """For `predict`, whose results are matched to the rows by their places."""
    if isinstance(data, Source):
        return data.in_order() if data.shuffler else data
    if shufflers(data) or (is_ragged(data) and origins.reshuffles(data)):
        raise ValueError(
            "These batches are shuffled, so the predictions would not be in the order of the rows. Pass the "
            "rows themselves, or batches that are not shuffled."
        )
    if any(origin.is_stream for origin in origins.of(data)):
        raise ValueError(
            "These batches are grouped by length, so the predictions would not be in the order of the rows. "
            "Batch the stream with its own ragged_batch."
        )
    return data


def is_ragged(data: object) -> bool:
    """Whether a Source or a Dataset has a ragged part."""
    parts = data.element if isinstance(data, Source) else getattr(data, "element_spec", None)
    is_ours = isinstance(data, Source | tf.data.Dataset)
    return is_ours and any(
        isinstance(part, tf.RaggedTensor | tf.RaggedTensorSpec) for part in tf.nest.flatten(parts)
    )


def batch_count(data: Source | tf.data.Dataset) -> int:
    return data.count if isinstance(data, Source) else int(data.cardinality())


def whole_data(data: object) -> Iterator[Any]:
    """The user's rows that the batches are cut from, where those are in memory."""
    records = [Origin(rows=data.element)] if isinstance(data, Source) else origins.of(data)
    if known := [origin.rows for origin in records if origin.rows is not None]:
        yield from known
    elif isinstance(data, tf.data.Dataset):
        made_from = tensorflow_names.ancestors(data)
        slices = [part for part in made_from if tensorflow_names.transformation(part) == "tensorslice"]
        if len(slices) == 1 and not (type(spec := slices[0].element_spec) is tuple and len(spec) > 3):
            yield from slices[0].batch(len(slices[0]))


def shufflers(data: object) -> list[Shuffler]:
    """The shuffles of `vs.data` that the batches have been through."""
    records = [data] if isinstance(data, Source) else origins.of(data)
    return [own.shuffler for own in records if own.shuffler]


def for_keras(data: Any) -> Any:
    return data.dataset() if isinstance(data, Source) else data
