"""From per-step outputs to one vector for each sequence."""

from typing import Any, cast

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching.carrying import checked_states
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import Before, Chunk, OwnLayer, register
from varseq_tf.layers.bidirectional import Bidirectional
from varseq_tf.layers.padding import ToPadded, ToRagged
from varseq_tf.layers.time_distributed import TimeDistributed

# Layers after which each feature still belongs to the direction that it came from.
_KEEP_FEATURES = (
    ToPadded,
    ToRagged,
    keras.layers.Activation,
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.Identity,
    keras.layers.LayerNormalization,
)


@register
class FinalState(OwnLayer):
    """Each row's last step, from the per-step outputs of a recurrent layer. Zeros for an empty row.

    The backward half of a bidirectional layer finishes at a row's first step, so it is read there. Here the
    features count the steps that each half has seen, the backward one with a minus sign:

    >>> outputs = vs.ragged([[[1.0, -3.0], [2.0, -2.0], [3.0, -1.0]]])
    >>> vs.layers.FinalState(bidirectional=False)(outputs).numpy()
    array([[ 3., -1.]], dtype=float32)
    >>> vs.layers.FinalState(bidirectional=True)(outputs).numpy()
    array([[ 3., -3.]], dtype=float32)

    Args:
        bidirectional: Whether the input joins a forward and a backward half. There is no default, since a
            wrong guess is silent. A flag that the model's graph contradicts raises.
    """

    per_row = True
    streams = True
    _saved = ("bidirectional",)

    def __init__(self, *, bidirectional: bool, **kwargs: Any) -> None:
        if not isinstance(bidirectional, bool):
            raise ValueError(f"Expected `bidirectional` to be True or False, got {bidirectional!r}.")
        super().__init__(**kwargs)
        self.bidirectional = bidirectional

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)
        if self.bidirectional and cast(int, input_shape[-1]) % 2:
            raise ValueError(
                f"FinalState(bidirectional=True) expected two halves of one width, got {input_shape[-1]} "
                "features. After a layer of one direction, pass bidirectional=False."
            )

    def _compute(self, steps: Sequences, training: bool | None) -> tf.Tensor:
        final = segments.edge_steps(steps.values, steps.row_splits, last=True)
        if self.bidirectional:
            first, half = segments.edge_steps(steps.values, steps.row_splits, last=False), final.shape[1] // 2
            final = tf.concat([final[:, :half], first[:, half:]], 1)
        return final

    def _can_stream(self) -> bool:
        return super()._can_stream() and not self.bidirectional

    def _stream(self, inputs: Batch, before: Before) -> Chunk:
        """A row that is empty in this chunk keeps its earlier result: `last` if given, or else the state."""
        with self._reading_chunk(inputs) as steps:
            if before.last is not None:
                return Chunk(tf.cast(before.last, self.compute_dtype), [])
            final = self._compute(steps, False)
            (earlier,) = checked_states(before.states, [tf.zeros_like(final)])
            final = segments.where_rows(steps.lengths > 0, final, earlier)
            return Chunk(final, [final])

    def _output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        self.check_source(_source(inputs))
        return super()._output_spec(inputs)

    def check_source(self, source: keras.Operation | None) -> None:
        """Raises if the layer that arranged the input's features contradicts `bidirectional`."""
        if problem := self._contradiction(source):
            raise ValueError(f"FinalState(bidirectional={self.bidirectional}) follows {problem}")

    def _contradiction(self, source: keras.Operation | None) -> str | None:
        if isinstance(source, keras.layers.RNN) and self.bidirectional:
            return f"'{source.name}', which has one direction. Pass bidirectional=False."
        if not isinstance(source, Bidirectional | keras.layers.Bidirectional):
            return None
        instead = "Build that layer with return_sequences=False, which gives the final states itself."
        if source.merge_mode != "concat":
            return f"'{source.name}', with merge_mode={source.merge_mode!r}, but needs 'concat'. {instead}"
        if not self.bidirectional:
            return f"'{source.name}', which is bidirectional. Pass bidirectional=True."
        widths = [
            getattr(own.cell, "output_size", None) for own in (source.forward_layer, source.backward_layer)
        ]
        if widths[0] != widths[1]:
            return f"'{source.name}', whose halves have the unequal widths {widths}. {instead}"
        return None


def _source(tensor: keras.KerasTensor) -> keras.Operation | None:
    """The layer that arranged the tensor's features, or None."""
    while call := keras_names.producer(tensor):
        layer = call.operation
        if (graph := keras_names.graph_of(layer)) is not None:
            return _source(graph.outputs[[id(output) for output in call.outputs].index(id(tensor))])
        if not isinstance(layer.layer if isinstance(layer, TimeDistributed) else layer, _KEEP_FEATURES):
            return layer
        tensor = call.inputs[0]
    return None
