"""Whether a user's layer really takes ragged input, or only happens to trace on it.

`x + embed(arange(0, shape(x)[1]))` traces on a RaggedTensor and then fails, and Keras's Reshape moves steps
from one row into another. Only a run on a few made-up rows shows that.
"""

import warnings
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph.calls import Call, Form
from varseq_tf.ops.sequences import Batch

_LENGTHS = (8, 12, 4)  # The longest is also run alone.


def is_accidental(call: Call, forms: Sequence[Form | None]) -> bool:
    """True if the call works on dense rows, but on ragged ones fails or depends on the other rows."""
    if any(None in t.shape[2 if form else 1 :] for t, form in zip(call.inputs, forms, strict=True)):
        return False
    random = np.random.default_rng(0)

    def draw(tensor: keras.KerasTensor, form: Form | None, length: int) -> tf.Tensor:
        shape = (length, *tensor.shape[2:]) if form else tensor.shape[1:]
        if tensor.dtype == "string":
            return tf.fill(shape, "a")
        return tf.cast(random.uniform(1, 2, shape), tensor.dtype)

    def run(rows: list[list[tf.Tensor]], *, ragged: bool) -> list[Batch] | None:
        def stack(own: Sequence[tf.Tensor], form: Form | None) -> Batch:
            if not (form and ragged):
                return tf.stack(own)
            return tf.RaggedTensor.from_row_lengths(tf.concat(own, 0), [len(row) for row in own])

        try:
            with keras.StatelessScope(), keras_names.own_call_context(), keras_names.inferring_shapes():
                return list(keras.tree.flatten(call(list(map(stack, zip(*rows, strict=True), forms)), False)))
        except Exception:  # Layers refuse input with errors of every type.
            return None

    with tf.init_scope(), warnings.catch_warnings(action="ignore"):
        rows = [[draw(t, form, n) for t, form in zip(call.inputs, forms, strict=True)] for n in _LENGTHS]
        together, alone = run(rows, ragged=True), run(rows[1:2], ragged=True)
        if together is not None and alone is not None and all(map(_agree, together, alone)):
            return False
        return run(rows[1:2], ragged=False) is not None


def _agree(together: Batch, alone: Batch) -> bool:
    """A dense output may hold padding that the layer has made on purpose, so only its shape is compared."""
    if isinstance(together, tf.Tensor) and isinstance(alone, tf.Tensor):
        return bool(together.shape[1:] == alone.shape[1:])
    if not isinstance(together, tf.RaggedTensor) or not isinstance(alone, tf.RaggedTensor):
        return True
    if together.shape[0] != len(_LENGTHS) or together.dtype == tf.string:
        return together.dtype == tf.string
    a, b = (np.asarray(own.flat_values, float) for own in (together[1:2], alone))
    return a.shape == b.shape and np.allclose(a, b, rtol=3e-2, atol=3e-2, equal_nan=True)
