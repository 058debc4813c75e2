"""The loop that chooses tokens: the best, one that is drawn, or those of a beam.

Each row has `width` candidates, which lie together. One that has ended is given no more tokens.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Nested
from varseq_tf.generation import stopping
from varseq_tf.generation.reading_on import Reader, State

MOST_STEPS, MOST_WIDTH = 1_000_000, 4_096
_MOST_CANDIDATES = 250_000  # of all the rows' beams. Each has its own states, and a copy of its context.
_MOST_NUMBERS = 250_000_000  # a gigabyte: of tokens in all, or of a beam search's scores at one step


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
    stop: tf.Tensor | None = None  # a `stopping.flag`


class _Candidates(NamedTuple):
    logits: tf.Tensor  # of the next token
    state: State
    lengths: tf.Tensor  # without the end
    running: tf.Tensor


class _Loop(NamedTuple):
    step: tf.Tensor
    candidates: _Candidates
    totals: tf.Tensor
    # Lists with an entry for each step. A tensor would be copied whole at each.
    tokens: tf.Tensor
    parents: tf.Tensor  # in a beam search: which candidate of the step before each one continues


def search(reader: Reader, rule: Rule, limits: Limits) -> tf.RaggedTensor:
    """The new tokens."""
    width = rule.width
    logits, started, state = reader.read(_within_limits(reader.prompts, width, limits.max_steps), None)
    rows = _checked_start(started, logits.shape[1], width, limits.end)
    end = tf.constant(-1) if limits.end is None else tf.cast(limits.end, tf.int32)
    first = _Candidates(logits, state, tf.zeros([rows], tf.int64), tf.fill([rows], limits.max_steps > 0))
    totals = tf.tile(tf.constant([0] + [float("-inf")] * (width - 1), tf.float64), [rows])
    if width > 1:
        owners = tf.repeat(tf.range(rows), width)
        reader.repeat(owners)
        first = _taken(first, owners)
        first = first._replace(running=first.running & (totals == 0))

    def body(loop: _Loop) -> list[_Loop]:
        step, own, totals, tokens, parents = loop
        own = own._replace(logits=_checked(own, width))
        if width > 1:
            totals, sources, chosen = _best_of_beams(own, totals, width)
            own, parents = _taken(own, sources), _appended(parents, sources)
            own = own._replace(running=own.running & (totals > float("-inf")))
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
        own = _Candidates(logits, state, own.lengths + tf.cast(goes_on, tf.int64), running)
        return [_Loop(step + 1, own, totals, _appended(tokens, chosen), parents)]

    def is_unfinished(loop: _Loop) -> tf.Tensor:
        running = tf.reduce_any(loop.candidates.running)
        return running if limits.stop is None else running & ~stopping.is_raised(limits.stop)

    scalar = tf.TensorShape([])
    (last,) = tf.while_loop(
        is_unfinished,
        body,
        [_Loop(tf.constant(0, tf.int64), first, totals, _new_list(), _new_list())],
        [_Loop(scalar, tf.nest.map_structure(_any_rows, first), tf.TensorShape([None]), scalar, scalar)],
        parallel_iterations=1,
    )
    tensorflow_names.keep_as_function_call()
    tokens = tf.transpose(_of_best_beams(last, rows, width) if width > 1 else _stacked(last.tokens, rows))
    real = tf.sequence_mask(last.candidates.lengths[::width], last.step)
    return sequences.from_input(tokens, real).to_ragged()


def _within_limits(prompts: tf.RaggedTensor, width: int, max_steps: tf.Tensor) -> tf.RaggedTensor:
    count = prompts.nrows(tf.int64) * width
    if width > 1:
        message = (
            f"Expected rows x `beam_width` to be at most {_MOST_CANDIDATES:,}, got {{}}. Pass fewer "
            "prompts at a time."
        )
        prompts = checks.require(prompts, count <= _MOST_CANDIDATES, message, count)
    message = (
        f"Expected rows x `beam_width` x `max_steps` to be at most {_MOST_NUMBERS:,}, got {{}}. Pass fewer "
        "prompts at a time, or lower `max_steps`."
    )
    return checks.require(prompts, count * max_steps <= _MOST_NUMBERS, message, count * max_steps)


def _checked_start(started: tf.Tensor, classes: int, width: int, end: tf.Tensor | None) -> tf.Tensor:
    """The number of rows, once it is known that each can be searched."""
    message = (
        "Expected scores after the prompt of row {}, but the model gives none: the prompt is empty, all "
        "masked, or shorter than a window. Begin each prompt with a token that stands for the start. With "
        "`mask_zero`, that cannot be 0."
    )
    rows = checks.require_rows(tf.size(started), started, message)
    if end is not None:
        message = f"Expected `end` to be one of the model's {classes} tokens, got {{}}."
        rows = checks.require(rows, (end >= 0) & (end < classes), message, end)
    if width > 1:
        count = tf.cast(rows, tf.int64) * (width * classes)
        message = (
            f"Expected rows x `beam_width` x the model's {classes} tokens to be at most {_MOST_NUMBERS:,}, "
            "got {}. Pass fewer prompts at a time, or lower `beam_width`."
        )
        rows = checks.require(rows, count <= _MOST_NUMBERS, message, count)
    return rows


def _checked(own: _Candidates, width: int) -> tf.Tensor:
    usable = tf.math.is_finite(tf.reduce_max(own.logits, 1)) & ~tf.reduce_any(tf.math.is_nan(own.logits), 1)
    good = tf.reduce_all(tf.reshape(usable | ~own.running, [-1, width]), 1)
    message = "The model gives NaN or infinity as scores for row {}, or allows it no token."
    return checks.require_rows(own.logits, good, message)


def _drawn(logits: tf.Tensor, rule: Rule, limits: Limits, step: tf.Tensor) -> tf.Tensor:
    best = None
    if rule.top_k is not None and rule.top_k < logits.shape[1]:
        logits, best = tf.math.top_k(logits, rule.top_k)
    # One that rounds to 0 or infinity would give NaN. So would a tiny one, unless the best logit is 0.
    least = float(np.finfo(logits.dtype.as_numpy_dtype).tiny)
    temperature = tf.cast(tf.clip_by_value(limits.temperature, least, 1 / least), logits.dtype)
    scaled = (logits - tf.reduce_max(logits, 1, keepdims=True)) / temperature
    drawn = tf.random.stateless_categorical(scaled, 1, [tf.cast(limits.seed, tf.int64), step], tf.int32)[:, 0]
    drawn = tf.minimum(drawn, logits.shape[1] - 1)  # A row that has ended may hold anything.
    return drawn if best is None else tf.gather(best, drawn, batch_dims=1)


def _best_of_beams(own: _Candidates, totals: tf.Tensor, width: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each row's best continuations, the best first: their totals, their candidates and their tokens.

    A candidate that has ended has one continuation, at no cost.
    """
    count = min(width, own.logits.shape[1])  # No candidate can give more.
    added, tokens = tf.math.top_k(tf.nn.log_softmax(own.logits), count)
    free = tf.constant([0] + [float("-inf")] * (count - 1), tf.float64)
    added = tf.where(own.running[:, None], tf.cast(added, tf.float64), free)
    totals, best = tf.math.top_k(tf.reshape(totals[:, None] + added, [-1, width * count]), width)
    best = tf.reshape(best + tf.range(tf.shape(best)[0])[:, None] * (width * count), [-1])
    return tf.reshape(totals, [-1]), best // count, tf.gather(tf.reshape(tokens, [-1]), best)


def _of_best_beams(last: _Loop, rows: tf.Tensor, width: int) -> tf.Tensor:
    """`[steps, rows]`: the tokens of each row's best candidate, followed back from its last step."""
    tokens, parents = (_stacked(own, rows * width) for own in (last.tokens, last.parents))

    def body(step: tf.Tensor, best: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        token, parent = (tf.gather(tf.gather(own, step), best) for own in (tokens, parents))
        return step - 1, parent, _appended(found, token)

    start = (last.step - 1, tf.range(rows) * width, _new_list())
    shapes = (tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([]))
    *_, found = tf.while_loop(lambda step, *_: step >= 0, body, start, shapes, parallel_iterations=1)
    tensorflow_names.keep_as_function_call()
    return _stacked(found, rows)[::-1]


def _new_list() -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(element_shape=[-1], max_num_elements=-1, element_dtype=tf.int32)


def _appended(items: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListPushBack(input_handle=items, tensor=item)


def _stacked(items: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    stacked = tf.raw_ops.TensorListStack(input_handle=items, element_shape=[size], element_dtype=tf.int32)
    return tf.ensure_shape(stacked, [None, None])


def _taken(structure: Nested, rows: tf.Tensor) -> Nested:
    return tf.nest.map_structure(lambda own: segments.take_rows(own, rows), structure)


def _any_rows(tensor: tf.Tensor | tf.RaggedTensor) -> tf.TensorShape | tf.TypeSpec:
    shape = tf.TensorShape([None, *tensor.shape[1:]])
    return tf.RaggedTensorSpec(shape, tensor.dtype, 1) if isinstance(tensor, tf.RaggedTensor) else shape
