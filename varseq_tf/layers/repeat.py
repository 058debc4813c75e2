"""One vector for each row, at each of that row's steps."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf.flat import checks, segments
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.layers.base import SequenceLayer, Steps, register


@register
class RepeatLike(SequenceLayer):
    """Each row's vector at each of that row's steps: for static features, or an autoencoder's decoder.

    >>> vs.layers.RepeatLike()([np.array([[1.0], [2.0]]), vs.ragged([[7, 7], [7]])]).to_list()
    [[[1.0], [1.0]], [[2.0]]]

    Call arguments:
        inputs: `[vectors, sequences]`. The vectors are `[rows, ...]`. Of the sequences, ragged or masked,
            only the lengths are read, and the output has their form.
    """

    streams = True
    _takes_nested = True

    def call(self, inputs: Sequence[Batch], mask: Sequence[Batch | None] | Batch | None = None) -> Batch:
        vectors, like = self._pair(inputs)
        steps = self._read(like, mask[1] if isinstance(mask, list | tuple) else mask)
        vectors = checks.same_rows(vectors, steps.rows, self.name)
        return self._finish(Steps(segments.repeat_rows(vectors, steps.row_splits)), steps)

    def _pair(
        self, inputs: Sequence[Batch | keras.KerasTensor]
    ) -> tuple[Batch | keras.KerasTensor, Batch | keras.KerasTensor]:
        parts: list[Batch | keras.KerasTensor] = (
            list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        )
        shapes = [getattr(part, "shape", None) for part in parts]
        fits = len(parts) == 2 and all(shape is not None for shape in shapes)
        if not fits or len(parts[1].shape) < 2 or _has_steps(parts[0]):
            raise ValueError(
                f"Layer '{self.name}' expected [vectors, sequences], of shapes [rows, ...] and [rows, steps, "
                f"...] in that order, got the shapes {shapes}."
            )
        return parts[0], parts[1]

    def _output_spec(self, inputs: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
        vectors, like = self._pair(inputs)
        dtype = self.compute_dtype if tf.as_dtype(vectors.dtype).is_floating else vectors.dtype
        shape = self.compute_output_shape([vectors.shape, like.shape])
        return keras.KerasTensor(shape, dtype, ragged=like.ragged)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        vectors, like = input_shape
        return (*like[:2], *vectors[1:])


def _has_steps(tensor: Batch | keras.KerasTensor) -> bool:
    is_symbolic = isinstance(tensor, keras.KerasTensor)
    return isinstance(tensor, tf.RaggedTensor) or (
        is_symbolic and (tensor.ragged or None in tensor.shape[1:])
    )
