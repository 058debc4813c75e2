"""Runs a user's layer on made-up rows, with no effect on it, and compares two such runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import attributes, hard_rows, tracing
from varseq_tf.batching.tracing import Function, Spec
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch


def draw(operation: keras.Operation, specs: Sequence[Spec], lengths: Sequence[int]) -> list[Batch]:
    ids = hard_rows.fewest_ids(keras_names.all_layers(operation)) or 2

    def one(number: int, spec: Spec) -> Batch:
        rows = functools.partial(hard_rows.draw, ids=ids, number=number)
        if spec.ragged:
            return rows(tf.RaggedTensorSpec(spec.shape, spec.dtype, 1), lengths)
        if spec.shape[:1] == (None,):
            return rows(spec, lengths)
        return rows(Spec((None, *spec.shape), spec.dtype), lengths[:1])[0]

    with tf.init_scope():
        return [one(*pair) for pair in enumerate(specs)]


def run(operation: keras.Operation, function: Function, values: list[Batch]) -> list[Batch] | Exception:
    """The flat outputs of `function`, which calls the operation."""

    def outputs() -> list[Batch]:
        with _stirred(operation):
            found = keras.tree.flatten(function(list(map(sequences.without_mask, values))))
            return [own for own in found if own is not None]

    return tracing.attempt(outputs)


def agree(operation: keras.Operation, got: list[Batch] | Exception, expected: list[Batch]) -> bool:
    if isinstance(got, Exception):
        return False
    share = hard_rows.tolerance(operation)
    with tf.init_scope():
        a, b = (tf.nest.flatten(own, expand_composites=True) for own in (got, expected))
    return len(a) == len(b) and not any(
        hard_rows.difference(*pair, share, 1e-6) for pair in zip(a, b, strict=True)
    )


@contextlib.contextmanager
def _stirred(operation: keras.Operation) -> Iterator[None]:
    """Weights that start as zeros or ones would hide what they multiply or add, until they are trained."""
    random, values = np.random.default_rng(0), []
    with tf.init_scope():
        for weight in getattr(operation, "weights", ()):
            value = tf.cast(weight.value, weight.dtype) if "float" in weight.dtype else None
            if value is not None and tf.size(value) and tf.reduce_min(value) == tf.reduce_max(value):
                values.append((weight, value + tf.cast(random.uniform(0.1, 0.5, weight.shape), value.dtype)))
    with hard_rows.no_effects(values), attributes.restored(operation), keras_names.inferring_shapes():
        yield
