"""Whether a user's layer really takes ragged input, or only happens to trace on it.

`x + embed(arange(0, shape(x)[1]))` traces on a RaggedTensor and then fails, and Keras's Reshape moves steps
from one row into another. Only a run on a few made-up rows shows that.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph.calls import Call, Form
from varseq_tf.ops import hard_rows, tracing
from varseq_tf.ops.aliases import Batch

_LENGTHS = (8, 12, 4)  # The longest is also run alone.


def is_accidental(call: Call, forms: Sequence[Form | None]) -> bool:
    """True if the call works on dense rows, but on ragged ones fails or depends on the other rows."""
    if any(None in t.shape[2 if form else 1 :] for t, form in zip(call.inputs, forms, strict=True)):
        return False

    def run(rows: slice, ragged: bool) -> list[Batch]:
        inputs = [
            own[rows].to_tensor() if form and not ragged else own[rows]
            for own, form in zip(batch, forms, strict=True)
        ]
        with hard_rows.no_effects(), keras_names.inferring_shapes():
            return list(keras.tree.flatten(call(inputs, False)))

    with tf.init_scope():
        specs = [
            tf.RaggedTensorSpec([None, None, *t.shape[2:]], t.dtype, 1)
            if form
            else tf.TensorSpec(t.shape, t.dtype)
            for t, form in zip(call.inputs, forms, strict=True)
        ]
        batch = [hard_rows.draw(spec, _LENGTHS) for spec in specs]
        together, alone = (tracing.attempt(run, rows, True) for rows in (slice(None), slice(1, 2)))
        if isinstance(together, list) and isinstance(alone, list) and all(map(_agree, together, alone)):
            return False
        return isinstance(tracing.attempt(run, slice(1, 2), False), list)


def _agree(together: Batch, alone: Batch) -> bool:
    """A dense output may hold padding that the layer has made on purpose, so only its shape is compared."""
    if isinstance(together, tf.Tensor) and isinstance(alone, tf.Tensor):
        return bool(together.shape[1:] == alone.shape[1:])
    if not isinstance(together, tf.RaggedTensor) or not isinstance(alone, tf.RaggedTensor):
        return True
    is_whole = together.shape[0] == len(_LENGTHS)
    return is_whole and not hard_rows.difference(together[1:2].flat_values, alone.flat_values, 3e-2, 3e-2)
