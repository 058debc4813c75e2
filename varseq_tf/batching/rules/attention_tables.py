"""Follows a table of scores through its scale, masks and softmax, so that attention never has to make it."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.batching import aligning, dataflow, patterns, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.patterns import Ahead, Cases, Flag
from varseq_tf.batching.values import Dim, Value
from varseq_tf.flat import checks, row_maths, segments

_HIDES = -1e4  # A score that is this much lower gets no weight beside any other.
_SWAMPS = -1e9  # One that is this much lower is also rounded away, so all such are equal.


class _Sight(NamedTuple):
    """Which keys a query sees."""

    causal: bool
    window: int
    flags: list[tuple[Value, bool]]  # each with the answer that a visible key has
    low: float  # the most that a mask gives a hidden key


class Scores(NamedTuple):
    """Each table in it is `(first steps, second steps, heads or 1)`."""

    first: Value  # (steps, heads..., depth...), as is the second
    second: Value
    heads: int
    scale: float = 1.0
    added: tuple[Value, ...] = ()
    shown: tuple[Value, ...] = ()  # Where one of these is false, the score is replaced by a very low number.
    lows: frozenset[float] = frozenset()  # those numbers
    keys: int | None = None  # After the softmax: the side that it was taken over.
    condition: tuple[object, int] | None = None  # in the trace, of the last of those
    zeroed: bool = False  # A query that sees no key has no weights, and not equal ones.
    dropout: keras.Layer | None = None

    def swapped(self) -> "Scores":
        added, shown = (tuple(values.moved_axis(x, 0, 1) for x in xs) for xs in (self.added, self.shown))
        keys = None if self.keys is None else 1 - self.keys
        return self._replace(first=self.second, second=self.first, keys=keys, added=added, shown=shown)

    def normalized(self) -> "Scores | None":
        """None if a query could find all its keys hidden, but some more than others."""
        lowest = min((table.cases.table.min() for table in self.added if table.cases), default=0)
        are_rivals = len(self.lows) > 1 or any(lowest < low / 2 for low in self.lows)
        if are_rivals and ((sight := self._sight()) is None or sight.flags):
            return None
        return self._replace(keys=1) if self.keys is None and 0 not in self.lows else None

    def attend(self, call: Call, queries: Length, value: Value) -> tf.Tensor:
        """The contexts `[queries, heads x features]`, where the second side is that of the keys."""
        keys, stream, dtype = value.lengths[0], call.run.rows.stream, value.dtype
        wide = tf.float64 if dtype == tf.float64 else tf.float32
        given = self.first, self.second, value
        tensors = [tf.cast(values.shape_data(x.data, [math.prod(x.fixed)]), wide) for x in given]
        # In a stream only the masks say what is seen. Elsewhere they join a true bias.
        biases = [table for table in self.added if keys.is_chunk and not table.cases]
        masks = self._replace(added=tuple(table for table in self.added if table not in biases))
        sight, bias, offsets = masks._sight(), None, None
        flags = [tf.reshape(flag.data, [-1]) == answer for flag, answer in (sight.flags if sight else ())]
        visible = functools.reduce(tf.logical_and, flags) if flags else None
        if stream and (keys.is_chunk or (queries.is_chunk and sight and sight.causal)):
            if not (sight and sight.causal and queries is keys):
                stream.refuse("attention must be to a whole memory, or else causal and to its own steps")
            if biases:
                bias = _total(biases, wide)
                bias = _unless_rivalled(call, bias, ~(tf.abs(bias) > -sight.low / 2))
            kept = 0 if biases else sight.window
            tensors[1:], visible, keys = _with_earlier(keys, tensors[1:], visible, kept)
            offsets = keys.lengths - queries.lengths
        sees = None
        if sight is None:
            bias, sees = self._as_bias(call, keys.under(queries).splits, wide)
        elif visible is not None and not self.zeroed:
            sees = _sees_any(visible, queries, keys, sight, offsets)[:, None]
        options: dict[str, Any] = {"heads": self.heads, "scale": self.scale, "dropout": self.dropout}
        options |= {"offsets": offsets, "visible": visible, "bias": bias}
        options |= {"causal": sight.causal, "window": sight.window} if sight else {}
        contexts = call.run.known.attend(tensors, [queries.splits, keys.splits], call, **options)
        if sees is not None and not self.zeroed and offsets is not None:
            name = call.operation.name
            message = f"A step in '{name}' has all the steps so far masked, and so reads later ones."
            contexts = checks.require(contexts, tf.reduce_all(sees), message)
        elif sees is not None and not self.zeroed:  # Equal scores give each key the same weight.
            shape = [-1, self.heads, contexts.shape[1] // self.heads]
            means = segments.take(row_maths.mean(tensors[2], keys.splits), queries.owners)
            contexts = tf.where(sees[..., None], tf.reshape(contexts, shape), tf.reshape(means, shape))
        return tf.cast(contexts, dtype)

    def _as_bias(self, call: Call, splits: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The masks and the bias as one, and which queries are shown any key."""
        if not self.shown:
            return _total(self.added, dtype), None
        shown = functools.reduce(functools.partial(aligning.apply, tf.logical_and), self.shown)
        bias = _total([*self.added, shown.like(tf.where(shown.data, tf.zeros([], dtype), -np.inf))], dtype)
        sees = row_maths.total(tf.cast(shown.data, tf.float32), splits) > 0
        if not all(table.cases for table in self.added) and (low := max(self.lows)) > -math.inf:
            is_rivalled = segments.max_rows(tf.stop_gradient(bias), splits) <= low / 2
            bias = _unless_rivalled(call, bias, ~(is_rivalled & sees))
        return bias, sees

    def _sight(self) -> _Sight | None:
        """None if the masks are no band of steps and flags on the keys, or if there is a true bias."""
        bias = patterns.combined(_sum, [table.cases for table in self.added])
        shown = patterns.combined(_all, [table.cases for table in self.shown])
        if bias is None or shown is None or len(set(bias.table[bias.table > bias.table.max() + _HIDES])) != 1:
            return None
        seen = patterns.combined(lambda shown, bias: shown & (bias == bias.max()), [shown, bias])
        low = set((bias.table - bias.table.max())[bias.table < bias.table.max()].flat)
        sight = seen and _as_sight(seen, max([-math.inf, *low, *self.lows]))
        if sight and sight.flags:  # A query may then see no key at all, and gets the mean of all the values.
            is_swamped = len(low) == 1 and not shown.questions and max(low) <= _SWAMPS and not self.zeroed
            is_swamped &= self.first.dtype != tf.float64
            return sight if (is_swamped or not low) and (self.zeroed or not sight.window) else None
        return sight


def _total(tables: Sequence[Value], dtype: tf.DType) -> tf.Tensor:
    terms = [table.like(tf.cast(table.data, dtype)) for table in tables]
    return functools.reduce(functools.partial(aligning.apply, tf.add), terms).data


def _unless_rivalled(call: Call, bias: tf.Tensor, is_clear: tf.Tensor) -> tf.Tensor:
    message = (
        f"Expected the bias of the attention in '{call.operation.name}' to be small beside the number with "
        "which its mask hides keys, got one as large. Join the masks into one, or hide with minus infinity."
    )
    return checks.require(bias, tf.reduce_all(is_clear), message)


def _sum(*tables: np.ndarray) -> np.ndarray:
    return sum(tables, np.zeros(()))


def _all(*tables: np.ndarray) -> np.ndarray:
    return functools.reduce(np.logical_and, tables, np.array(True))


def _as_sight(seen: Cases, low: float) -> _Sight | None:
    flags = [question for question in seen.questions if isinstance(question, Flag)]
    bounds = sorted(question.steps for question in seen.questions if isinstance(question, Ahead))
    if any(flag.side != 1 for flag in flags):
        return None

    def at(distance: int, answers: Sequence[bool]) -> bool:
        of_flags = iter(answers)
        index = (distance > q.steps if isinstance(q, Ahead) else next(of_flags) for q in seen.questions)
        return bool(seen.table[tuple(map(int, index))])

    # The last distance of each stretch in which the answers stay the same.
    distances = [*bounds, (bounds[-1] if bounds else 0) + 1]
    cases = list(itertools.product((False, True), repeat=len(flags)))
    found = [(distance, answers) for distance in distances for answers in cases if at(distance, answers)]
    if len({answers for _, answers in found}) != 1:
        return None
    wanted = list(zip((flag.value for flag in flags), found[0][1], strict=True))
    stretch = [distance for distance, _ in found]
    if stretch == distances:
        return _Sight(False, 0, wanted, low)
    first = distances.index(stretch[0])
    if stretch[-1] != 0 or 0 not in bounds or stretch != distances[first : first + len(stretch)]:
        return None
    return _Sight(True, -distances[first - 1] if first else 0, wanted, low)


def _sees_any(
    visible: tf.Tensor, queries: Length, keys: Length, sight: _Sight, offsets: tf.Tensor | None
) -> tf.Tensor:
    counts = segments.splits_of(tf.cast(visible, tf.int64))
    starts, ends = queries.at_steps(keys.splits), queries.at_steps(keys.splits[1:])
    if sight.causal:
        earlier = 0 if offsets is None else queries.at_steps(offsets)
        ends = tf.minimum(ends, starts + earlier + queries.times + 1)
    return tf.gather(counts, ends) > tf.gather(counts, starts)


def _with_earlier(
    keys: Length, tensors: list[tf.Tensor], visible: tf.Tensor | None, window: int
) -> tuple[list[tf.Tensor], tf.Tensor | None, Length]:
    """The keys, values and flags of the chunk, after those of the steps so far."""
    assert keys.rows.stream is not None
    parts = tensors + ([] if visible is None else [tf.cast(visible[:, None], tensors[0].dtype)])
    dropped = (lambda lengths: tf.maximum(lengths - window, 0)) if window else None
    joined, keys = keys.rows.stream.with_earlier(tf.concat(parts, 1), keys, dropped)
    parts = tf.split(joined, [part.shape[1] for part in parts], 1)
    return parts[:2], None if visible is None else parts[2][:, 0] > 0, keys


def after(node: Node, given: Sequence[Value], dims: Sequence[Dim]) -> Scores | None:
    """What an operation on single entries makes of the scores among its aligned inputs."""
    places = [place for place, value in enumerate(given) if value.scores]
    if not places or given[places[0]].dims != tuple(dims):
        return None
    place, kind = places[0], node.type
    scores, others = given[place].scores, [*given[:place], *given[place + 1 :]]
    assert scores is not None
    lengths = values.lengths_in(dims)

    def table(value: Value) -> Value:
        is_wide = value.cases is None and math.prod(value.fixed) > 1
        value = _narrow(value) if value.cases else value
        full = [dim if is_wide or not values.is_fixed(dim) else 1 for dim in dims]
        return values.reshaped(aligning.broadcast(value, full), [*lengths, scores.heads if is_wide else 1])

    if kind == "Cast":
        return scores if node.outputs[0].dtype.is_floating else None
    if kind.startswith("Select") and place and (low := given[3 - place].constant) is not None:
        shown = table(given[0]) if place == 1 else _negated(table(given[0]))
        condition = dataflow.through_casts(node.inputs[0]).ref(), place
        if scores.keys is None and low <= _HIDES:
            lows = scores.lows | {float(low)}
            return scores._replace(shown=(*scores.shown, shown), lows=lows, condition=condition)
        # Keras's Softmax sets the weights to 0 that it has just hidden.
        if scores.keys is not None and low == 0 and len(scores.shown) == 1 and scores.condition:
            return scores._replace(zeroed=True) if scores.condition == condition else None
    if scores.keys is not None or len(others) != 1:
        return None
    other = others[0]
    if kind in ("Add", "AddV2") or (kind == "Sub" and place == 0):
        terms = [table(aligning.with_rank(term, len(dims))) for term in other.terms or [other]]
        added = list(map(_negated, terms)) if kind == "Sub" else terms
        return _lowered(scores, added) if scores.shown else scores._replace(added=(*scores.added, *added))
    if kind == "Mul" and other.lengths and other.cases and set(other.cases.table.flat) == {0, 1}:
        ones = table(other)
        shown = ones.like(lambda: ones.data != 0, dtype=tf.bool)
        shown.cases = patterns.combined(lambda numbers: numbers != 0, [ones.cases])
        return None if scores.shown else scores._replace(shown=(shown,), lows=frozenset([0]))
    is_scaled = kind == "Mul" or (kind == "RealDiv" and place == 0)
    if scores.added or scores.shown or not (is_scaled and other.shared):
        return None
    if other.constant is not None and 0 < float(other.constant) < math.inf:
        return scores._replace(scale=scores.scale * float(other.constant) ** (1 if kind == "Mul" else -1))
    first, scaled = scores.first, tf.multiply if kind == "Mul" else tf.truediv
    new = first.like(lambda: scaled(first.data, tf.cast(tf.reshape(other.data, []), first.dtype)))
    return scores._replace(first=new) if math.prod(other.fixed) == 1 else None


def _lowered(scores: Scores, added: list[Value]) -> Scores | None:
    """As in GPT-2's `scores * mask - 1e4 * (1 - mask)`, where the product has put 0 for the hidden scores."""
    total = patterns.combined(_sum, [table.cases for table in added])
    if total is None or not total.table.any():
        return total and scores
    low, cases = total.table.min(), [scores.shown[0].cases, total]
    fits = patterns.combined(lambda shown, term: term == np.where(shown, 0, low), cases)
    is_mask = scores.lows == {0} and low <= _HIDES and fits and fits.table.all()
    return scores._replace(lows=frozenset([float(low)])) if is_mask else None


def _narrow(value: Value) -> Value:
    """One that is the same for all its features, with just one."""
    dims = [1 if values.is_fixed(dim) else dim for dim in value.dims]
    if value.constant is not None:
        return values.filled(value.rows, dims, value.constant, value.dtype)
    key = (slice(None), *[slice(1)] * len(value.fixed))
    return value.same_numbers(lambda: value.data[key], dims) if list(value.dims) != dims else value


def _negated(table: Value) -> Value:
    negate: Any = operator.invert if table.dtype == tf.bool else operator.neg
    result = table.like(lambda: negate(table.data))
    result.cases = table.cases and table.cases._replace(table=np.asarray(negate(table.cases.table)))
    return result
