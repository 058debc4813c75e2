"""What `vs.ctc_decode` adds to a model."""

from typing import Any

import keras
import tensorflow as tf

from varseq_tf.batching.carrying import checked_states
from varseq_tf.engines.ctc import ctc_paths
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Batch, Nested, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import Before, Chunk, OwnLayer, register


@register
class CtcDecode(OwnLayer):
    """It is not public, but saved files hold its name and its arguments."""

    streams = True
    _saved = ("beam_width", "blank", "top_paths")

    def __init__(self, beam_width: int, blank: int, top_paths: int | None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.beam_width, self.blank, self.top_paths = beam_width, blank, top_paths

    def _compute(self, steps: Sequences, training: bool | None) -> Nested:
        return ctc_paths.decode(steps.source, self.blank, self.beam_width, self.top_paths)

    def _restore(self, result: Any, steps: Sequences) -> Batch:
        return result

    def _can_stream(self) -> bool:
        return self.beam_width == 1 and self.top_paths is None

    def _stream(self, inputs: Batch, before: Before) -> Chunk:
        """The state is 1 more than the class of the last step, so that a repeat across chunks is merged."""
        scores, blank = ctc_paths.usable_scores(inputs, self.blank)
        (earlier,) = checked_states(before.states, [tf.zeros([scores.nrows(), 1], tf.int64)])
        path = tf.cast(ctc_paths.best_path(scores).values, tf.int64)[:, None] + 1
        after = segments.where_rows(
            scores.row_lengths() > 0, segments.edge_steps(path, scores.row_splits, last=True), earlier
        )
        return Chunk(ctc_paths.greedy(scores, blank, tf.cast(earlier[:, 0], tf.int32) - 1), [after])

    def compute_output_shape(self, input_shape: Shape) -> Nested:
        rows = input_shape[0]
        return (rows, None) if self.top_paths is None else ((rows, None, None), (rows, None))

    def _output_spec(self, inputs: keras.KerasTensor) -> Nested:
        ctc_paths.checked_classes(tf.TensorShape(inputs.shape), tf.as_dtype(inputs.dtype), self.blank)
        shapes = self.compute_output_shape(inputs.shape)
        if self.top_paths is None:
            return keras.KerasTensor(shapes, "int32", ragged=True)
        dtypes = ("int32", ctc_paths.result_dtype(inputs.dtype).name)
        return tuple(keras.KerasTensor(*own, ragged=True) for own in zip(shapes, dtypes, strict=True))
