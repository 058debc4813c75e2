"""What convolutions and local pooling share: windows that never leave their row."""

from typing import Any, cast

import tensorflow as tf

from varseq_tf._compat import keras_hooks
from varseq_tf.batching.carrying import checked_states
from varseq_tf.flat import checks, host, segments, sequences
from varseq_tf.flat.aliases import Batch, Shape
from varseq_tf.flat.sequences import Sequences
from varseq_tf.flat.windows import Windows
from varseq_tf.layers import hooked, limits
from varseq_tf.layers.base import Before, Chunk, OwnLayer, Steps


class Windowed(OwnLayer):
    """A mixin to list before a Keras layer that has `strides`, `padding` and `data_format`."""

    streams = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.data_format != "channels_last":
            raise ValueError(
                f'Expected data_format="channels_last", got {self.data_format!r}. For [features, steps] '
                "items, build the input with vs.ragged(items, time_axis=-1)."
            )
        self._check_window()

    def _check_window(self) -> None:
        remedy = "Stack several layers with smaller ones, or pool whole rows with GlobalPooling1D."
        limits.within("`strides`", self.strides[0], remedy)
        limits.within("`dilation_rate`", self._taps().step, remedy)
        limits.within("the window, with any dilation,", self._span, remedy)

    def _taps(self) -> range:
        """The places in a window that are read."""
        return range(0, self.kernel_size[0] * self.dilation_rate[0], self.dilation_rate[0])

    def _features_in(self) -> int | None:
        """None if any number will do."""
        return None

    def _features_out(self, features: int) -> int:
        return features

    def _reduce(self, values: tf.Tensor, windows: Windows) -> tf.Tensor:
        """One output step from each window."""
        raise NotImplementedError

    @property
    def _span(self) -> int:
        return self._taps()[-1] + 1

    @property
    def _keeps_lengths(self) -> bool:
        return self.strides[0] == 1 and (self.padding != "valid" or self._span == 1)

    @host.pinned
    def _output_lengths(self, lengths: tf.Tensor | int, padding: str | None = None) -> tf.Tensor:
        lost = self._span - 1 if (padding or self.padding) == "valid" else 0
        return segments.quotient(tf.maximum(lengths - lost, 0) + self.strides[0] - 1, self.strides[0])

    def build(self, input_shape: Shape) -> None:
        self._check_features(input_shape)
        super().build(input_shape)
        self.input_spec = None

    def _compute(self, steps: Sequences, training: bool | None) -> Steps | tf.RaggedTensor:
        self._check_features(steps.source.shape, self._features_in())
        values = tf.cast(steps.values, self.compute_dtype)
        if keras_hooks.overridden(self):
            rows = hooked.on_rows(self, steps.to_ragged().with_values(values))
            message = f"Expected the hook of '{self.name}' to keep row {{}} at {{}} output steps, got {{}}."
            expected, got = self._output_lengths(steps.lengths), rows.row_lengths()
            outputs = checks.require_rows(rows.values, expected == got, message, expected, got)
        else:
            outputs = self._slide(values, steps.row_splits, self.padding, training)
        if self._keeps_lengths:
            return Steps(outputs)
        with host.scope():
            return segments.by_lengths(outputs, self._output_lengths(steps.lengths))

    def _slide(
        self, values: tf.Tensor, row_splits: tf.Tensor, padding: str, training: bool | None
    ) -> tf.Tensor:
        """The output steps of all the rows."""
        given = segments.lengths_of(row_splits)
        lengths = self._output_lengths(given, padding)
        before = tf.zeros_like(lengths)
        if padding == "same":
            before = segments.quotient(tf.maximum((lengths - 1) * self.strides[0] + self._span - given, 0), 2)
        elif padding == "causal":
            before += self._span - 1
        with host.scope():
            index, output_splits = segments.times(lengths)
        rows = segments.row_ids(output_splits)[:, None]
        start, end = tf.gather(row_splits, rows), tf.gather(row_splits, rows + 1)
        origin = start - tf.gather(before, rows) + index[:, None] * self.strides[0]
        return self._reduce(values, Windows(origin, start, end, self._taps()))

    def _restore(self, result: Batch | Steps, steps: Sequences) -> Batch:
        if isinstance(result, Steps):
            return steps.restore(result.values)
        if steps.is_ragged:
            return result
        # As wide as the output of Keras's layer.
        padded = sequences.pad(result, self._output_lengths(tf.shape(steps.source, tf.int64)[1]))
        padded.set_shape(self.compute_output_shape(steps.source.shape))
        return padded if steps.mask is not None else sequences.without_mask(padded)

    def _can_stream(self) -> bool:
        return super()._can_stream() and (self.padding != "same" or self._span == 1)

    def _stream(self, inputs: Batch, before: Before) -> Chunk:
        """The first state is the last inputs so far, which go in front of each row. If the lengths change, a
        second counts the inputs, less any whole strides after the first window."""
        past, stride = self._span - 1, self.strides[0]
        if not past and self._keeps_lengths:
            return super()._stream(inputs, before)
        with self._reading_chunk(inputs) as steps:
            zeros = [tf.zeros([steps.rows, past, steps.values.shape[1]], self.compute_dtype)] if past else []
            zeros += [] if self._keeps_lengths else [tf.zeros([steps.rows, 1], tf.int64)]
            states, rows, after = checked_states(before.states, zeros), steps.to_ragged(), []
            if past:
                rows = segments.join_rows(sequences.to_ragged(states[0]), rows)
                after.append(
                    tf.gather(rows.values, rows.row_splits[1:, None] + tf.range(-past, 0, dtype=tf.int64))
                )
            if self._keeps_lengths:
                outputs = self._slide(rows.values, rows.row_splits, "valid", before.training)
                return Chunk(self._finish(Steps(outputs), steps), after)
            first = past if self.padding == "valid" else 0  # the step at which the first window ends

            def whole_strides(count: tf.Tensor) -> tf.Tensor:
                return segments.quotient(tf.maximum(count - first, 0), stride) * stride

            seen = tf.maximum(states[-1][:, 0], 0)
            unread = tf.maximum(first + whole_strides(seen + stride - 1) - seen, 0)
            ends = rows.row_splits[1:]
            rows = segments.spans(rows.values, tf.minimum(rows.row_splits[:-1] + unread, ends), ends)
            outputs = self._slide(rows.values, rows.row_splits, "valid", before.training)
            self._regularize(outputs, steps.rows)
            lengths = self._output_lengths(segments.lengths_of(rows.row_splits), "valid")
            seen += steps.lengths
            return Chunk(_laid_out(outputs, lengths, steps), [*after, (seen - whole_strides(seen))[:, None]])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_features(input_shape, self._features_in() if self.built else None)
        steps = input_shape[1]
        if steps is not None:
            with tf.init_scope():
                steps = int(self._output_lengths(tf.constant(steps)))
        return (input_shape[0], steps, self._features_out(cast(int, input_shape[2])))


def _laid_out(values: tf.Tensor, lengths: tf.Tensor, steps: Sequences) -> Batch:
    """The rows of a stream may be out of phase, so even a dense chunk gives rows of different lengths."""
    if not steps.is_ragged and steps.mask is None and steps.source.shape[0] == 1:
        return tf.expand_dims(values, 0)
    rows = segments.by_lengths(values, lengths)
    return rows if steps.is_ragged else sequences.pad(rows, segments.longest(lengths))
