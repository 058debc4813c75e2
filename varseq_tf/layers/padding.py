"""Between ragged rows and a padded array with a mask."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import heads
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import OwnLayer, Steps, register


class _Conversion(OwnLayer):
    streams = True
    _takes_nested = True
    _gives_ragged: bool

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def _compute(self, steps: Sequences, training: bool | None) -> Steps:
        return Steps(steps.values)

    def _finish(self, results: Steps, steps: Sequences) -> Batch:
        """The real steps are the same, so a CRF before this layer still gets its loss."""
        return heads.attach(super()._finish(results, steps), heads.source_of(steps.source))

    def _output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(
            self.compute_output_shape(inputs.shape), inputs.dtype, ragged=self._gives_ragged
        )


@register
class ToPadded(_Conversion):
    """Pads ragged input with zeros on the right, and attaches the mask. Padded input keeps its mask.

    >>> vs.layers.ToPadded()(vs.ragged([[1, 2, 3], [4]])).numpy().tolist()
    [[1, 2, 3], [4, 0, 0]]

    Outside a functional or Sequential `vs.Model`, a later layer that ignores the mask reads the padding. Wrap
    such a layer in `PerSequence`.
    """

    _gives_ragged = False

    def _restore(self, result: Batch | Steps, steps: Sequences) -> tf.Tensor:
        restored = steps.restore(steps.values)
        if not steps.is_ragged:
            return restored
        padded, mask = sequences.pad(restored), keras_names.get_mask(restored)
        return padded if mask is None else keras_names.with_mask(padded, sequences.to_tensor(mask))


@register
class ToRagged(_Conversion):
    """Keeps the steps that the mask calls real, as a RaggedTensor.

    >>> vs.layers.ToRagged()(np.array([[1, 2, 3], [9, 4, 9]]), mask=np.array([[1, 1, 1], [0, 1, 0]], bool))
    <tf.RaggedTensor [[1, 2, 3], [4]]>
    """

    _gives_ragged = True

    def _restore(self, result: Batch | Steps, steps: Sequences) -> tf.RaggedTensor:
        values = sequences.real_steps(steps.values)
        return segments.by_splits(values, steps.row_splits)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], None, *input_shape[2:])
