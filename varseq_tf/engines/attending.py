"""Attention with several heads on flat values: one call for the native op and for the TensorFlow form."""

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.engines import attention_bands, grouped_attention
from varseq_tf.engines.native import attention_op
from varseq_tf.engines.native.attention_op import Heads
from varseq_tf.flat import checks, host, request_limits, segments


def attend(
    tensors: list[tf.Tensor],
    splits: list[tf.Tensor],
    heads: Heads,
    *,
    native: bool,
    offsets: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
    visible: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
) -> tf.Tensor:
    """The contexts, from the queries, keys and values. Each is `[steps, heads x features]`.

    `splits` are those of the queries and of the keys, and `offsets` say how many of each row's keys come
    before its first query. With a `seed`, int64 `[2]`, weights are dropped at `heads.rate`; the two forms
    drop different ones.

    `visible`, bool `[key steps]`, hides keys. `bias`, `[pairs, heads or 1]`, is added to the scaled scores.
    The pair of query i and key j of a row is at `start[row] + i * keys[row] + j`, and minus infinity hides
    it. A query that sees no key has a zero context.
    """
    bias = None if bias is None else tf.cast(bias, tensors[0].dtype)
    if native:
        return attention_op.attend(tensors, splits, heads, offsets, seed, visible, bias)
    problem = _problem(tensors, splits, heads, offsets, seed, visible, bias)
    problem = attention_bands.cut(*problem) if heads.window else problem
    return _side_by_side(grouped_attention.attend(*problem, with_weights=False)[0])


def attend_with_weights(
    tensors: list[tf.Tensor],
    splits: list[tf.Tensor],
    heads: Heads,
    *,
    offsets: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
    visible: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.RaggedTensor]:
    """As `attend` in the TensorFlow form, and the undropped weights `[rows, heads, (queries), (keys)]`."""
    bias = None if bias is None else tf.cast(bias, tensors[0].dtype)
    problem = _problem(tensors, splits, heads, offsets, seed, visible, bias)
    contexts, weights = grouped_attention.attend(*problem, with_weights=True)
    return _side_by_side(contexts), weights


def room_for_bias(counts: tf.Tensor, longest: tf.Tensor, columns: tf.Tensor) -> list[tf.Tensor]:
    """Each query's number of keys and the greatest, once an export has checked that their bias fits."""
    if not targets.current().exporting:
        return [counts, longest]
    held = tf.cast(tf.size(counts), tf.float32) * tf.cast(longest * columns, tf.float32)
    return list(request_limits.attention([counts, longest], held, in_blocks=False))


def _problem(
    tensors: list[tf.Tensor],
    splits: list[tf.Tensor],
    heads: Heads,
    offsets: tf.Tensor | None,
    seed: tf.Tensor | None,
    visible: tf.Tensor | None,
    bias: tf.Tensor | None,
) -> tuple[grouped_attention.Side, grouped_attention.Side, grouped_attention.Rules]:
    if visible is not None:
        if visible.shape.rank != 1:
            raise ValueError(f"Expected `visible` of shape [key steps], got {visible.shape}.")
        message = "Expected `visible` to have an entry for each of the {} keys, got {}."
        visible = checks.require_equal(visible, tf.shape(tensors[1])[0], tf.shape(visible)[0], message)
    if bias is not None:
        if bias.shape.rank != 2:
            raise ValueError(f"Expected `bias` of shape [pairs, {heads.heads} or 1], got {bias.shape}.")
        shape = tf.shape(bias, splits[0].dtype)
        with host.scope():
            pairs = tf.reduce_sum(segments.lengths_of(splits[0]) * segments.lengths_of(splits[1]))
            fits = (shape[0] == pairs) & ((shape[1] == 1) | (shape[1] == heads.heads))
        message = f"Expected `bias` of shape [{{}}, {heads.heads} or 1], a line for each pair, got {{}}."
        bias = checks.require(bias, fits, message, pairs, shape)
    rules = grouped_attention.Rules(
        grouped_attention.dot_products,
        grouped_attention.keep_all if seed is None else _dropping(seed, heads.rate),
        heads.causal,
        heads.window or None,
        offsets,
        visible,
        None if bias is None else grouped_attention.bias_of(bias, splits),
    )
    return *grouped_attention.sides(tensors, splits, heads.heads, heads.key_heads, heads.scale), rules


def _dropping(seed: tf.Tensor, rate: float) -> grouped_attention.Drop:
    def drop(weights: tf.Tensor, rows: tf.Tensor, first: tf.Tensor | None) -> tf.Tensor:
        # Each group of rows, and each block of its queries, needs draws of its own.
        with host.scope():
            part = tf.reduce_sum(rows[:1]) + (0 if first is None else tf.cast(first, tf.int64) * 2**32)
            folded = tf.random.experimental.stateless_fold_in(seed, part)
        share = tf.cast(rate, weights.dtype)
        kept = tf.random.stateless_uniform(tf.shape(weights), folded, dtype=weights.dtype) >= share
        return weights * (
            tf.cast(kept, weights.dtype) * tf.math.divide_no_nan(tf.ones_like(share), 1 - share)
        )

    return drop


def _side_by_side(contexts: tf.Tensor) -> tf.Tensor:
    return tf.reshape(contexts, [-1, contexts.shape[1] * contexts.shape[2]])
