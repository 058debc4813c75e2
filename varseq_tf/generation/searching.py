"""The loop that chooses tokens: the best, one that is drawn, or those of a beam.

Each row has `width` candidates, which lie together. One that has ended is given no more tokens.
"""

import warnings
from typing import NamedTuple

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.generation.reading_on import Reader, State
from varseq_tf.ops import checks, segments, sequences
from varseq_tf.ops.aliases import Nested


class Rule(NamedTuple):
    """What a trace is made for."""

    draws: bool
    top_k: int | None
    width: int


class Limits(NamedTuple):
    """What a trace is given."""

    max_steps: tf.Tensor
    end: tf.Tensor | None
    temperature: tf.Tensor | None
    seed: tf.Tensor | None


class _Candidates(NamedTuple):
    logits: tf.Tensor  # of the next token
    state: State
    tokens: tf.Tensor  # [candidates, steps so far]
    lengths: tf.Tensor  # without the end
    running: tf.Tensor


def search(reader: Reader, rule: Rule, limits: Limits) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The new tokens, and whether the model had anything to say after each prompt."""
    logits, started, state = reader.read(reader.prompts, None)
    rows, width, classes = tf.size(started), rule.width, logits.shape[1]
    end = tf.constant(-1) if limits.end is None else tf.cast(limits.end, tf.int32)
    if limits.end is not None:
        message = f"Expected `end` to be one of the model's {classes} tokens, got {{}}."
        logits = checks.require(logits, (limits.end >= 0) & (limits.end < classes), message, limits.end)
    first = _Candidates(
        logits,
        state,
        tf.zeros([rows, 0], tf.int32),
        tf.zeros([rows], tf.int64),
        started & (limits.max_steps > 0),
    )
    totals = tf.tile(tf.constant([0] + [float("-inf")] * (width - 1), tf.float64), [rows])
    if width > 1:
        owners = tf.repeat(tf.range(rows), width)
        reader.repeat(owners)
        first = _taken(first, owners)
        first = first._replace(running=first.running & (totals == 0))

    def body(
        step: tf.Tensor, own: _Candidates, totals: tf.Tensor
    ) -> tuple[tf.Tensor, _Candidates, tf.Tensor]:
        own = own._replace(logits=_checked(own, width))
        if width > 1:
            own, totals, chosen = _best_of_beams(own, totals, width)
        else:
            chosen = (
                _drawn(own.logits, rule, limits, step) if rule.draws else tf.argmax(own.logits, 1, tf.int32)
            )
        goes_on = own.running & (chosen != end)
        running = goes_on & (step + 1 < limits.max_steps)
        if width > 1:  # Totals only fall, so a row is done once its best candidate has ended.
            running &= tf.repeat(running[::width], width)
        splits = segments.splits_of(tf.cast(running, tf.int64))
        fed = segments.by_splits(tf.gather(chosen, segments.true_positions(running)), splits)
        logits, given, state = reader.read(fed, own.state)
        # A token that the model masks, as `mask_zero` does, leaves its output as it was.
        logits = tf.where(given[:, None], logits, own.logits)
        tokens = tf.concat([own.tokens, chosen[:, None]], 1)
        return (
            step + 1,
            _Candidates(logits, state, tokens, own.lengths + tf.cast(goes_on, tf.int64), running),
            totals,
        )

    shapes = tf.nest.map_structure(_any_rows, first)._replace(tokens=tf.TensorShape([None, None]))
    _, last, _ = tf.while_loop(
        lambda _, own, __: tf.reduce_any(own.running),
        body,
        (tf.constant(0, tf.int64), first, totals),
        (tf.TensorShape([]), shapes, tf.TensorShape([None])),
        parallel_iterations=1,
    )
    tensorflow_names.keep_as_function_call()
    tokens = last.tokens[::width]
    return sequences.from_input(
        tokens, tf.sequence_mask(last.lengths[::width], tf.shape(tokens, tf.int64)[1])
    ).to_ragged(), started


def finished(tokens: tf.RaggedTensor, started: tf.Tensor) -> tf.RaggedTensor:
    def warn(rows: list[int]) -> None:
        warnings.warn(
            f"Nothing follows the prompts of the rows {rows[:8]}, since they are empty or all masked, and "
            "the model has an output only at each step. Begin each prompt with a token that stands for the "
            "start. With `mask_zero`, that cannot be 0.",
            stacklevel=2,
        )

    checks.notify_of_rows(~started, warn)
    return tokens


def _checked(own: _Candidates, width: int) -> tf.Tensor:
    usable = tf.math.is_finite(tf.reduce_max(own.logits, 1)) & ~tf.reduce_any(tf.math.is_nan(own.logits), 1)
    good = tf.reduce_all(tf.reshape(usable | ~own.running, [-1, width]), 1)
    return checks.require_rows(own.logits, good, "The model gives NaN or infinity as scores for row {}.")


def _drawn(logits: tf.Tensor, rule: Rule, limits: Limits, step: tf.Tensor) -> tf.Tensor:
    best = None
    if rule.top_k is not None and rule.top_k < logits.shape[1]:
        logits, best = tf.math.top_k(logits, rule.top_k)
    # Less the best, so that a tiny temperature does not overflow.
    scaled = (logits - tf.reduce_max(logits, 1, keepdims=True)) / tf.cast(limits.temperature, logits.dtype)
    drawn = tf.random.stateless_categorical(scaled, 1, [tf.cast(limits.seed, tf.int64), step], tf.int32)[:, 0]
    drawn = tf.minimum(drawn, logits.shape[1] - 1)  # A row that has ended may hold anything.
    return drawn if best is None else tf.gather(best, drawn, batch_dims=1)


def _best_of_beams(
    own: _Candidates, totals: tf.Tensor, width: int
) -> tuple[_Candidates, tf.Tensor, tf.Tensor]:
    """Each row's best continuations, the best first. A candidate that has ended has one, at no cost."""
    classes, never = own.logits.shape[1], float("-inf")
    free = tf.constant([0] + [never] * (classes - 1), tf.float64)
    added = tf.where(own.running[:, None], tf.cast(tf.nn.log_softmax(own.logits), tf.float64), free)
    totals, best = tf.math.top_k(tf.reshape(totals[:, None] + added, [-1, width * classes]), width)
    parents = tf.reshape(best // classes + tf.range(tf.shape(best)[0])[:, None] * width, [-1])
    own, totals = _taken(own, parents), tf.reshape(totals, [-1])
    return own._replace(running=own.running & (totals > never)), totals, tf.reshape(best % classes, [-1])


def _taken(structure: Nested, rows: tf.Tensor) -> Nested:
    return tf.nest.map_structure(lambda own: segments.take_rows(own, rows), structure)


def _any_rows(tensor: tf.Tensor | tf.RaggedTensor) -> tf.TensorShape | tf.TypeSpec:
    shape = tf.TensorShape([None, *tensor.shape[1:]])
    return tf.RaggedTensorSpec(shape, tensor.dtype, 1) if isinstance(tensor, tf.RaggedTensor) else shape
