"""One vector for each sequence, from its real steps. An empty row pools to zeros."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf.engines import working_dtype
from varseq_tf.flat import checks, row_maths, segments
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import OwnLayer, register

_REDUCTIONS = {"mean": row_maths.mean, "max": row_maths.greatest, "sum": row_maths.total}
_MODES = (*_REDUCTIONS, "first", "last")


@register
class GlobalPooling1D(OwnLayer):
    """Pools each row's real steps. An empty row pools to zeros.

    >>> vs.layers.GlobalPooling1D("max")(vs.ragged([[[-3.0], [-1.0]], [], [[2.0]]])).numpy().tolist()
    [[-1.0], [0.0], [2.0]]

    Args:
        mode: `"mean"`, `"max"`, `"sum"`, `"first"` or `"last"`.
    """

    per_row = True
    _saved = ("mode",)

    def __init__(self, mode: str, **kwargs: Any) -> None:
        if mode not in _MODES:
            raise ValueError(f"Expected `mode` to be one of {_MODES}, got {mode!r}.")
        super().__init__(**kwargs)
        self.mode = mode

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)

    def _compute(self, steps: Sequences, training: bool | None) -> tf.Tensor:
        # Half precision cannot add up a long row.
        pooled = self._pool(tf.cast(steps.values, working_dtype(self.compute_dtype)), steps)
        return tf.cast(pooled, self.compute_dtype)

    def _pool(self, values: tf.Tensor, steps: Sequences) -> tf.Tensor:
        if self.mode in ("first", "last"):
            return segments.edge_steps(values, steps.row_splits, last=self.mode == "last")
        return _REDUCTIONS[self.mode](values, steps.row_splits)


@register
class AttentionPooling1D(OwnLayer):
    """A learned weighted mean of each row's real steps. An empty row pools to zeros.

    >>> vs.layers.AttentionPooling1D(16)(vs.ragged([np.ones((5, 3)), np.ones((2, 3))])).shape
    TensorShape([2, 3])

    The weights are the softmax, over the row, of `tanh(x @ kernel + bias) @ query`.

    Args:
        units: Size of the hidden layer that scores a step.

    Call arguments:
        return_attention_scores: Also give each step's weight, `[rows, steps]`, in the form of the input.
    """

    per_row = True
    _saved = ("units",)

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = checks.positive_integer("units", units)

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], self.units))
        self.bias = self.add_weight(name="bias", shape=(self.units,), initializer="zeros")
        self.query = self.add_weight(name="query", shape=(self.units, 1))

    def call(
        self,
        inputs: Batch,
        mask: Batch | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> Batch | tuple[tf.Tensor, Batch]:
        steps = self._read(inputs, mask)
        self._check_features(steps.source.shape, self.kernel.shape[0])
        values = tf.cast(steps.values, working_dtype(self.compute_dtype))
        kernel, bias, query = (tf.cast(w, values.dtype) for w in (self.kernel, self.bias, self.query))
        shares = row_maths.softmax(tf.tanh(values @ kernel + bias) @ query, steps.row_splits)
        pooled = row_maths.total(shares * values, steps.row_splits)
        output = self._finish(tf.cast(pooled, self.compute_dtype), steps)
        if not return_attention_scores:
            return output
        return output, steps.restore(tf.cast(tf.squeeze(shares, 1), self.compute_dtype))

    def compute_output_spec(
        self,
        inputs: keras.KerasTensor,
        mask: keras.KerasTensor | None = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> keras.KerasTensor | tuple[keras.KerasTensor, keras.KerasTensor]:
        scores = keras.KerasTensor(inputs.shape[:2], self.compute_dtype, ragged=inputs.ragged)
        return (self._output_spec(inputs), scores) if return_attention_scores else self._output_spec(inputs)
