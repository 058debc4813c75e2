"""Any layer on each row, with no padding."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.layers import known, time_distributed
from varseq_tf.layers.base import register
from varseq_tf.layers.wrapper import Wrapper


@register
class PerSequence(Wrapper):
    """Runs any Keras layer or model so that each row gets what it would get alone, with no padding.

    >>> x = vs.ragged([np.ones((5, 3)), np.ones((2, 3))])
    >>> vs.layers.PerSequence(keras.layers.MaxPooling1D(2))(x).row_lengths().numpy()
    array([2, 1])
    >>> attend = vs.layers.PerSequence(keras.layers.MultiHeadAttention(2, 4))
    >>> attend([x, x], use_causal_mask=True).shape
    TensorShape([2, None, 3])

    A `vs.Model` does this by itself. Use this layer in a plain `keras.Model`.

    Args:
        layer: Any that is right for one sequence.

    Call arguments:
        inputs: One tensor, or a list or dict of them: ragged, masked, or with one entry for each row. A
            list becomes separate arguments if the layer needs several, as `(query, value)`.
        **options: Passed on to the layer.
    """

    def __call__(self, inputs: Nested, *more: Any, **options: Any) -> Nested:
        if more and tf.as_dtype(getattr(keras.tree.flatten(more[0])[0], "dtype", "bool")).is_floating:
            raise ValueError(
                f"Layer '{self.name}' expected one argument, got {1 + len(more)}. Put several inputs in a "
                "list, as in layer([query, value])."
            )
        return super().__call__(inputs, *more, **options)

    def build(self, input_shape: Nested) -> None:
        if not self.layer.built:
            dtype = self.layer.input_dtype
            shapes = keras.tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, *s[1:]), dtype), input_shape
            )
            self._call_layer(shapes, {})

    def call(
        self, inputs: Nested, mask: Nested = None, training: bool | None = None, **options: Any
    ) -> Nested:
        if given := [
            name for name, value in options.items() if any(map(tf.is_tensor, keras.tree.flatten(value)))
        ]:
            raise ValueError(
                f"Layer '{self.name}' expected all its tensors in its first argument, got some as {given}. "
                "Put the call in a keras.Model with several inputs, and wrap that."
            )
        tensors = keras.tree.flatten(inputs)
        masks = [None] * len(tensors) if mask is None else keras.tree.flatten(mask)
        tensors = [
            own if m is None else keras_names.with_mask(sequences.without_mask(own), m)
            for own, m in zip(tensors, masks, strict=True)
        ]

        def function(rows: list[Batch]) -> Nested:
            return self._call_layer(
                keras.tree.pack_sequence_as(inputs, rows), {**options, "training": training}
            )

        has_lengths = any(map(sequences.has_lengths, tensors))
        self._check_lengths_were_kept(tensors[0], has_lengths)
        if has_lengths or (targets.is_one_row() and any(None in tensor.shape[1:] for tensor in tensors)):
            structure = repr(keras.tree.map_structure(lambda _: 0, inputs))
            outputs = known.run_alone(function, tensors, self.layer, training, (structure, options))
        else:
            outputs = function(tensors)
        for output in keras.tree.flatten(outputs) if self._step_regularizer else ():
            real = sequences.real_steps(output)
            self._regularize(real, sequences.row_count(output))
        return outputs

    def _call_layer(self, inputs: Nested, options: dict[str, Any]) -> Nested:
        spread = isinstance(inputs, list | tuple) and keras_names.required_arguments(self.layer) > 1
        return (
            self.layer(*inputs, **options) if spread else time_distributed.call(self.layer, inputs, **options)
        )

    def compute_output_spec(
        self, inputs: Nested, mask: Nested = None, training: bool | None = None, **options: Any
    ) -> Nested:
        return self._output_spec(inputs, **options)

    def _output_spec(self, inputs: Nested, **options: Any) -> Nested:
        ragged = any(tensor.ragged for tensor in keras.tree.flatten(inputs))
        dense = keras.tree.map_structure(lambda t: keras.KerasTensor(t.shape, t.dtype), inputs)
        return keras.tree.map_structure(
            lambda t: keras.KerasTensor(t.shape, t.dtype, ragged=ragged and None in t.shape[1:]),
            self._call_layer(dense, options),
        )
