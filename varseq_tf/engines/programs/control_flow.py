"""Makes a loop or a branch of a traced step again, such as those of `tf.linalg.expm` on a weight.

TensorFlow adds variant tensors to them, which hold values for the gradient. Those are left out.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines.programs import replay

TYPES = ("StatelessWhile", "StatelessIf")


def can_make_again(op: tf.Operation) -> bool:
    return not any(t.consumers() for t in op.outputs if t.dtype == tf.variant) and _has_plain_bodies(op)


def made_again(recording: replay.Recording, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    first, second = tensorflow_names.bodies(op)
    if op.type == "StatelessIf":
        given = _plain(inputs[1:], op.inputs[1:])
        results = tf.cond(
            inputs[0], *(functools.partial(_call, recording, g, given) for g in (first, second))
        )
    else:
        results = tf.while_loop(
            lambda *carried: _call(recording, first, carried)[0],
            lambda *carried: _call(recording, second, carried),
            _plain(inputs, op.inputs),
            [tensor.shape for tensor in _plain(second.inputs)],
        )
    remaining = iter(tf.nest.flatten(results))
    return [None if tensor.dtype == tf.variant else next(remaining) for tensor in op.outputs]


def _plain(tensors: Sequence[tf.Tensor], like: Sequence[tf.Tensor] | None = None) -> list[tf.Tensor]:
    return [t for t, other in zip(tensors, like or tensors, strict=True) if other.dtype != tf.variant]


def _needed(body: tf.Graph) -> list[tf.Operation]:
    """For its plain outputs, in the order of the trace."""
    needed = {tensor.op for tensor in _plain(body.outputs)}
    for op in reversed(body.get_operations()):
        if op in needed:
            needed |= {tensor.op for tensor in (_plain(op.inputs) if op.type in TYPES else op.inputs)}
    return [op for op in body.get_operations() if op in needed and op.type != "Placeholder"]


def _has_plain_bodies(op: tf.Operation) -> bool:
    def is_plain(inner: tf.Operation) -> bool:
        if inner.type in TYPES:
            return _has_plain_bodies(inner)
        has_variants = any(tensor.dtype == tf.variant for tensor in inner.inputs)
        return replay.can_make_again(inner) and "Random" not in inner.type and not has_variants

    bodies = tensorflow_names.bodies(op)
    return bool(bodies) and all(is_plain(inner) for body in bodies for inner in _needed(body))


def _call(recording: replay.Recording, body: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    made = {old.name: new for old, new in zip(_plain(body.inputs), inputs, strict=True)}
    for op in _needed(body):
        outputs = recording.made_again(op, [made.get(tensor.name) for tensor in op.inputs])
        made |= zip((tensor.name for tensor in op.outputs), outputs, strict=True)
    return [made[tensor.name] for tensor in _plain(body.outputs)]
