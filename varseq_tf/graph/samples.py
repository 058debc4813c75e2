"""Made-up inputs that a model is likely to take, for the checks of a conversion or an export."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import plans
from varseq_tf.ops.sequences import Batch


def draw(model: keras.Model, specs: Sequence[tf.TypeSpec], lengths: Sequence[int]) -> list[Batch]:
    """A batch for each input, with a row for each length. No id is 0, which may stand for padding."""
    plan, random = plans.plan_of(model), np.random.default_rng(lengths)
    layers = keras_names.all_layers(model)
    tables = [own.input_dim for own in layers if isinstance(own, keras.layers.Embedding)]
    ids = min(tables, default=2)

    def values(shape: list[int | None], dtype: tf.DType, takes_ids: bool) -> tf.Tensor:
        sizes = [max(lengths) if size is None else size for size in shape]
        if dtype == tf.string:
            return tf.fill(sizes, "a")
        is_whole = takes_ids or not dtype.is_floating
        drawn = random.integers(min(1, ids - 1), ids, sizes) if is_whole else random.uniform(0.1, 1, sizes)
        return tf.cast(drawn, dtype)

    def batch(spec: tf.TypeSpec, takes_ids: bool) -> Batch:
        levels, count = [], len(lengths)
        for level in range(getattr(spec, "ragged_rank", 0)):
            levels.append(np.array(lengths, "int64") if level == 0 else np.arange(1, count + 1) % 4 + 1)
            count = int(levels[-1].sum())
        flat = values([count, *spec.shape[len(levels) + 1 :]], spec.dtype, takes_ids)
        return tf.RaggedTensor.from_nested_row_lengths(flat, levels, validate=False)

    return list(map(batch, specs, [False] * len(specs) if plan is None else plan.takes_ids))
