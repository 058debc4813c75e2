"""Attention on ragged rows as one native op, whose memory is linear in the steps in both passes."""

from typing import NamedTuple

import tensorflow as tf

from varseq_tf.engines import grouped_attention
from varseq_tf.engines.native import calling, library, step_ops
from varseq_tf.flat import host

_ATTRIBUTES = ("heads", "key_heads", "causal", "window", "scale", "rate", *calling.MACHINE)
_WIDEST = 2**60  # the op's limit on a window


class Heads(NamedTuple):
    """The op's attributes."""

    heads: int
    key_heads: int
    scale: float  # of the scores
    causal: bool = False
    window: int = 0  # A key must be fewer steps than this from its query; 0 for no limit.
    rate: float = 0.0  # of dropout, which needs a seed


def attend(
    tensors: list[tf.Tensor],
    splits: list[tf.Tensor],
    heads: Heads,
    offsets: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
) -> tf.Tensor:
    """The contexts, from the queries, keys and values. Each is `[steps, heads x features]`.

    `splits` are those of the queries and of the keys. `offsets` are as in `grouped_attention.Rules`.
    """
    contexts, statistics = library.load().ops.varseq_attention(
        *tensors,
        *splits,
        *([] if own is None else [own] for own in (offsets, seed)),
        **heads._replace(window=min(heads.window, _WIDEST))._asdict(),
        **calling.machine(),
    )
    contexts.set_shape([tensors[0].shape[0], tensors[2].shape[1] // heads.key_heads * heads.heads])
    statistics.set_shape([None, heads.heads, 2])
    return contexts


def _inputs(op: tf.Operation) -> tuple[list[tf.Tensor], list[tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
    """The queries, keys and values; the splits; the offsets, if any; and the seed, if any."""
    inputs, offsets = list(op.inputs), op.get_attr("given_offsets")
    return inputs[:3], inputs[3:5], inputs[5 : 5 + offsets], inputs[5 + offsets :][: op.get_attr("seeds")]


@tf.RegisterGradient("VarseqAttention")
@host.pinned
def _gradient(op: tf.Operation, gradient: tf.Tensor, _: tf.Tensor | None) -> list[tf.Tensor | None]:
    tensors, splits, offsets, seed = _inputs(op)
    gradients = library.load().ops.varseq_attention_grad(
        *tensors, *splits, offsets, seed, *op.outputs, gradient, **calling.attributes_of(op, _ATTRIBUTES)
    )
    return [*calling.shaped(gradients, tensors), *[None] * (len(op.inputs) - 3)]


@tf.RegisterGradient("VarseqAttentionGrad")
def _second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    tensors, splits, offsets, seed = _inputs(op)
    heads = Heads(**calling.attributes_of(op, Heads._fields))

    def drop(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        if not seed:
            return weights
        queries = tf.gather(splits[0], rows)[:, None, None] + tf.range(tf.shape(weights, tf.int64)[2])
        lines = queries * heads.heads + tf.range(heads.heads, dtype=tf.int64)[:, None]
        return step_ops.drop(weights, seed[0], heads.rate, lines)

    def contexts(copies: list[tf.Tensor]) -> list[tf.Tensor]:
        rules = grouped_attention.Rules(
            grouped_attention.dot_products, drop, heads.causal, heads.window, None, next(iter(offsets), None)
        )
        sides = grouped_attention.sides(copies, splits, heads.heads, heads.key_heads, heads.scale)
        result, _ = grouped_attention.attend(*sides, rules, with_weights=False)
        return [tf.reshape(result, [-1, heads.heads * result.shape[2]])]

    *second, last = calling.second_gradients(contexts, tensors, [op.inputs[-1]], upstream)
    return [*second, *[None] * (len(op.inputs) - 4), last]
