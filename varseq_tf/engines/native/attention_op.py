"""Attention on ragged rows as one native op, whose memory is linear in the steps in both passes."""

import itertools
from typing import NamedTuple

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines import grouped_attention
from varseq_tf.engines.native import invoking, library, step_ops
from varseq_tf.flat import host

_ATTRIBUTES = ("heads", "key_heads", "causal", "window", "scale", "rate", *invoking.MACHINE)
_OPTIONAL = ("given_offsets", "seeds", "given_visible", "biases")  # how many there are of each, 0 or 1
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
    visible: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
) -> tf.Tensor:
    """As `attending.attend`."""
    contexts, statistics = library.load().ops.varseq_attention(
        *tensors,
        *splits,
        *([] if given is None else [given] for given in (offsets, seed, visible, bias)),
        **heads._replace(window=min(heads.window, _WIDEST))._asdict(),
        **invoking.machine(),
    )
    contexts.set_shape([tensors[0].shape[0], tensors[2].shape[1] // heads.key_heads * heads.heads])
    statistics.set_shape([None, heads.heads, 2])
    return contexts


def _inputs(op: tf.Operation) -> list[list[tf.Tensor]]:
    """The queries, keys and values; the splits; and a list for each optional input."""
    inputs = iter(op.inputs)
    return [list(itertools.islice(inputs, count)) for count in (3, 2, *map(op.get_attr, _OPTIONAL))]


@tf.RegisterGradient("VarseqAttention")
@host.pinned
def _gradient(op: tf.Operation, gradient: tf.Tensor, _: tf.Tensor | None) -> list[tf.Tensor | None]:
    tensors, splits, *optional = _inputs(op)
    wanted = optional[-1] if tensorflow_names.wants_gradient(op, len(op.inputs) - 1) else []
    *gradients, of_bias = library.load().ops.varseq_attention_grad(
        *tensors,
        *splits,
        *optional,
        *op.outputs,
        gradient,
        bias_gradients=len(wanted),
        **invoking.attributes_of(op, _ATTRIBUTES),
    )
    others = [None] * (len(op.inputs) - 3 - len(wanted))
    return [*invoking.shaped(gradients, tensors), *others, *invoking.shaped(of_bias, wanted)]


@tf.RegisterGradient("VarseqAttentionGrad")
def _second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    tensors, splits, offsets, seed, visible, bias = _inputs(op)
    heads = Heads(**invoking.attributes_of(op, Heads._fields))

    def drop(weights: tf.Tensor, rows: tf.Tensor, _: tf.Tensor | None) -> tf.Tensor:
        if not seed:
            return weights
        queries = tf.gather(splits[0], rows)[:, None, None] + tf.range(tf.shape(weights, tf.int64)[2])
        lines = queries * heads.heads + tf.range(heads.heads, dtype=tf.int64)[:, None]
        return step_ops.drop(weights, seed[0], heads.rate, lines)

    def contexts(copies: list[tf.Tensor]) -> list[tf.Tensor]:
        rules = grouped_attention.Rules(
            grouped_attention.dot_products,
            drop,
            heads.causal,
            heads.window,
            next(iter(offsets), None),
            next(iter(visible), None),
            grouped_attention.bias_of(copies[3], splits) if bias else None,
        )
        sides = grouped_attention.sides(copies[:3], splits, heads.heads, heads.key_heads, heads.scale)
        result, _ = grouped_attention.attend(*sides, rules, with_weights=False)
        return [tf.reshape(result, [-1, heads.heads * result.shape[2]])]

    # The other gradients depend on the bias even where its own was left out.
    given = [*upstream, None][: 3 + len(bias)]
    *second, last = invoking.second_gradients(contexts, [*tensors, *bias], [op.inputs[-1]], given)
    return [*second[:3], *[None] * len([*splits, *offsets, *seed, *visible]), *second[3:], None, None, last]
