"""Dropout with one mask for all the steps of a row."""

import keras
import tensorflow as tf

from varseq_tf._compat import keras_hooks
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers import hooked
from varseq_tf.layers.base import OwnLayer, Steps, register


@register
class SpatialDropout1D(OwnLayer, keras.layers.SpatialDropout1D):
    """`keras.layers.SpatialDropout1D` for ragged or masked input: a row loses a feature at all its steps.

    >>> dropped = vs.layers.SpatialDropout1D(0.5)(vs.ragged([np.ones((5, 8))]), training=True)
    >>> len(np.unique(dropped[0], axis=0))
    1
    """

    streams = True

    def __init__(
        self,
        rate: float,
        seed: int | None = None,
        name: str | None = None,
        dtype: str | keras.DTypePolicy | None = None,
    ) -> None:
        super().__init__(rate, seed, name, dtype)

    def _compute(self, steps: Sequences, training: bool | None) -> Steps:
        self._check_features(steps.source.shape)
        values = tf.cast(steps.values, self.compute_dtype)
        if not training or not self.rate:
            return Steps(values)
        if keras_hooks.overridden(self):
            return Steps(hooked.on_rows(self, steps.to_ragged().with_values(values), training=True).values)
        ones = tf.ones([steps.rows, values.shape[1]], values.dtype)
        kept = keras.random.dropout(ones, self.rate, seed=self.seed_generator)
        return Steps(values * tf.gather(kept, segments.row_ids(steps.row_splits)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_features(input_shape)
        return input_shape
