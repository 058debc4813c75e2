"""The arguments of `fit`, `evaluate` and `predict`, made ready for our loops or for Keras's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data import buffers, shuffling, sources
from varseq_tf.models import class_weights, feeds, loops, python_batches


def batches(
    model: keras.Model,
    x: Any,
    shuffle: bool = False,
    class_weight: dict[int, float] | None = None,
    *,
    again: bool = False,
) -> Any:
    """A dataset, PyDataset or generator, with its class weights, in the form that the loops should read."""
    if python_batches.is_one(x):
        x = python_batches.adapter(model, x, shuffle=shuffle, class_weight=class_weight, read_ahead=not again)
        class_weight = None
    source = sources.source_of(x) if isinstance(x, tf.data.Dataset) else x
    if isinstance(source, sources.Source):
        if not class_weight:
            return source
        return source.with_element(
            buffers.on_host(class_weights.weighed)(model, source.element, class_weight)
        )
    if not isinstance(x, tf.data.Dataset):
        if class_weight:
            raise ValueError(
                f"`class_weight` cannot be added to a {type(x).__name__}. Put weights in its batches."
            )
        return x
    x = class_weights.add_to(model, x, class_weight) if class_weight else x
    return tensorflow_names.keeping_features(x) if model.distribute_strategy.num_replicas_in_sync > 1 else x


def feed(
    model: keras.Model, mode: str, x: Any, options: dict[str, Any], wanted: int | None, *, once: bool = False
) -> feeds.Feed | None:
    """None where Keras's own loop must run, or must refuse the arguments."""
    if options["y"] is not None or options["sample_weight"] is not None or not loops.can_run(model, mode):
        return None
    return feeds.feed_of(x, whole_passes=not wanted and not once)


def shufflers(x: object) -> list[shuffling.Shuffler]:
    """The shuffles of `vs.data` that the batches have been through."""
    if isinstance(x, sources.Source):
        return [] if x.shuffler is None else [x.shuffler]
    return shuffling.shufflers_of(x) if isinstance(x, tf.data.Dataset) else []


def for_keras(x: Any) -> Any:
    return x.dataset() if isinstance(x, sources.Source) else x


_signature = functools.cache(inspect.signature)


def bind(method: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """All the arguments of a bound method by name, defaults included."""
    bound = _signature(method.__func__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    options = dict(list(bound.arguments.items())[1:])
    return {**options.pop("kwargs", {}), **options}


def are_known(options: dict[str, Any], method: Callable[..., object]) -> bool:
    return options.keys() <= _signature(method).parameters.keys()
