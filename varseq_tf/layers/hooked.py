"""Runs a layer whose Keras hooks are overridden: by Keras's own `call`, on rows of equal length."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_hooks
from varseq_tf.batching import recipes, static_sizes, tracing
from varseq_tf.flat import by_length
from varseq_tf.flat.aliases import Batch, Nested


def run(layer: keras.Layer, function: tracing.Function, inputs: Sequence[Batch], shortest: int = 0) -> Nested:
    """Each input is ragged, or has an entry for each row. Rows below `shortest` give no steps."""
    specs = list(map(recipes.group_spec, inputs))
    try:
        recipe = recipes.make(function, specs, layer)
    except recipes.Unfit as problem:
        raise ValueError(
            f"Layer '{layer.name}' overrides `{keras_hooks.overridden(layer)[0]}`, so it must run on rows of "
            f"equal length. But it {problem} {problem.remedy}"
        ) from problem
    recipe = recipe._replace(shortest=max(recipe.shortest, shortest))
    return by_length.run(static_sizes.kept(function, specs, layer, recipe), inputs, recipe)


def on_rows(
    layer: keras.Layer, rows: tf.RaggedTensor, shortest: int = 0, **options: object
) -> tf.RaggedTensor:
    """For a layer of one input."""
    return run(layer, lambda group: keras_hooks.keras_call(layer)(group[0], **options), [rows], shortest)
