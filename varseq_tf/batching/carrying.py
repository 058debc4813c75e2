"""The states of a stream: what the calls and operations on one chunk leave for the next."""

from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import CannotStream
from varseq_tf.batching.values import Value
from varseq_tf.flat import checks, segments, sequences

# The states of each call or operation that has any, numbered in running order. Each has the rows first.
States = dict[int, list[tf.Tensor]]
_Change = Callable[[tf.Tensor], tf.Tensor]


class Stream:
    def __init__(self, chunked: frozenset[int], before: States | None) -> None:
        """`chunked` has the numbers of the inputs that come in chunks. At the start, `before` is None."""
        self.chunked, self._before = chunked, before
        self.sequences: frozenset[int] = frozenset()  # the inputs that have steps, even if they are dense
        self.after: States = {}
        self.title = ""  # of the call that is running
        self.attend: Callable[..., Any] | None = None  # what runs a layer of attention, in place of `_stream`
        self.lasts: dict[Value, tf.Tensor | None] = {}  # for a layer's output: each row's last step so far

    def refuse(self, problem: str) -> NoReturn:
        raise CannotStream(f"{self.title} cannot run chunk by chunk: {problem}.")

    def given(self) -> list[tf.Tensor] | None:
        """The states of whoever calls `keep` next."""
        return (self._before or {}).get(len(self.after))

    def keep(self, states: list[tf.Tensor]) -> None:
        if states:
            self.after[len(self.after)] = states

    def carry(self, zeros: tf.Tensor, update: _Change) -> tuple[tf.Tensor, tf.Tensor]:
        """One state of a fixed shape, before and after this chunk."""
        (state,) = checked_states(self.given(), [zeros])
        self.keep([new := update(state)])
        return state, new

    def seen(self, length: Length) -> tf.Tensor:
        """Each row's number of steps before this chunk."""
        if length.is_arithmetic:
            self.refuse("it computes with the number of steps")

        def count() -> tf.Tensor:
            added = length.lengths[:, None]
            return tf.maximum(self.carry(tf.zeros_like(added), lambda seen: seen + added)[0][:, 0], 0)

        return length.kept("seen", count)

    def with_earlier(
        self, data: tf.Tensor, length: Length, dropped: Callable[[tf.Tensor], tf.Tensor] | None
    ) -> tuple[tf.Tensor, Length]:
        """The chunk after the steps that were kept. All but the first `dropped(lengths)` stay kept."""
        rows, is_private = segments.by_splits(data, length.splits), self.attend is not None
        if (states := self.given()) is not None:
            name, count = length.rows.name, length.rows.count
            earlier = states[0] if is_private else earlier_steps(states, data.dtype, count, name)
            rows = segments.join_rows(earlier, rows)
        joined = Length(length.rows, rows.row_lengths, length)
        kept = rows if dropped is None else segments.cut_rows(rows, dropped(joined.lengths), joined.lengths)
        if is_private:  # States that no user sees stay ragged.
            self.keep([kept])
        else:
            self.keep([sequences.without_mask(sequences.pad(kept)), kept.row_lengths()[:, None]])
        return segments.with_shape(rows.values, [None, *data.shape[1:]]), joined


def checked_states(given: list[tf.Tensor] | None, zeros: list[tf.Tensor]) -> list[tf.Tensor]:
    """The states that a chunk starts from, with the shapes and types of `zeros`."""
    if given is None:
        return zeros
    message = "Expected a state of shape {}, one row for each sequence, got {}."
    return [
        checks.require_state(tf.cast(state, zero.dtype), zero, message)
        for state, zero in zip(given, zeros, strict=True)
    ]


def earlier_steps(states: list[tf.Tensor], dtype: tf.DType, rows: tf.Tensor, name: str) -> tf.RaggedTensor:
    """From two states: the steps so far, padded, and their number."""
    (seen,) = checked_states(states[1:], [tf.zeros([rows, 1], tf.int64)])
    earlier = checks.same_rows(tf.cast(states[0], dtype), tf.cast(rows, tf.int32), name)
    fits = (seen[:, 0] >= 0) & (seen[:, 0] <= tf.shape(earlier, tf.int64)[1])
    message = "The states do not belong together: row {} counts {} steps that are not there."
    seen = checks.require_rows(seen[:, 0], fits, message, seen[:, 0])
    width = segments.longest(seen)  # A state of no rows may claim any width.
    return sequences.from_input(earlier[:, :width], tf.sequence_mask(seen, width)).to_ragged()
