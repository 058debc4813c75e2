"""Checks that raise at once where they can, and otherwise when the graph runs."""

import numbers
from typing import TypeVar

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import host
from varseq_tf.flat.aliases import Batch

_Guarded = TypeVar("_Guarded")  # a tensor, or a structure of them


def positive_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"Expected `{name}` to be a whole number of 1 or more, got {value!r}.")
    return int(value)


@targets.primitive
def require(guarded: _Guarded, condition: tf.Tensor, message: str, *details: tf.Tensor | int) -> _Guarded:
    """Returns `guarded` if the condition holds, or fails with `message`, its `{}` filled from `details`.

    The failure is a ValueError when run eagerly. In a graph it is a `tf.errors.InvalidArgumentError`,
    and comes before any op that uses the returned tensors.
    """
    if tf.executing_eagerly():
        if not condition:
            raise ValueError(message.format(*(tf.convert_to_tensor(d).numpy() for d in details)))
        return guarded
    with host.scope():
        text = tf.strings.format(message, list(details), summarize=8)
        # The raw op: tf.debugging.Assert wraps itself in a conditional, which costs more than the check.
        check = tf.raw_ops.Assert(condition=condition, data=[text])
    with tf.control_dependencies([check]):
        return tf.nest.map_structure(host.identity, guarded, expand_composites=True)


def require_equal(guarded: _Guarded, expected: tf.Tensor, got: tf.Tensor, message: str) -> _Guarded:
    """As `require`, for two sizes or two shapes of one rank, which are also the details."""
    with host.scope():
        same = tf.reduce_all(expected == got)
    return require(guarded, same, message, expected, got)


@targets.primitive
def require_state(state: tf.Tensor, like: tf.Tensor, message: str) -> tf.Tensor:
    """That it has the shape of `like`. A loop that only hands on the model's own states leaves this out."""
    return require_equal(state, tf.shape(like), tf.shape(state), message)


def require_rows(guarded: _Guarded, good: tf.Tensor, message: str, *columns: tf.Tensor) -> _Guarded:
    """As `require`, for all rows. The details are the first bad row and its entry in each column."""
    with host.scope():
        condition = tf.reduce_all(good)
        if tf.executing_eagerly() and condition:
            return guarded
        # The extra entry keeps the indices valid when there is no bad row.
        row = tf.argmax(tf.pad(tf.cast(~good, tf.int32), [[0, 1]]))
        details = [tf.gather(tf.pad(column, [[0, 1]]), row) for column in columns]
    return require(guarded, condition, message, row, *details)


def same_rows(tensor: tf.Tensor, rows: tf.Tensor, name: str) -> tf.Tensor:
    message = f"Expected the same number of rows in all the inputs of '{name}', got {{}} and {{}}."
    return require_equal(tensor, rows, tf.shape(tensor)[0], message)


@host.pinned
def exact_cast(tensor: Batch, dtype: tf.DType, name: str, remedy: str) -> Batch:
    """`tf.cast` of a dense or ragged tensor, which fails if it would change a value."""
    if tensor.dtype == dtype:
        return tensor
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.with_flat_values(exact_cast(tensor.flat_values, dtype, name, remedy))
    cast = tf.cast(tensor, dtype)
    same = tf.cast(cast, tensor.dtype) == tensor
    if tensor.dtype.is_unsigned != dtype.is_unsigned and tf.bool not in (tensor.dtype, dtype):
        same &= (cast < 0) == (tensor < 0)
    changed = tf.gather_nd(tensor, tf.where(~same)[:1])
    message = f"Casting {name} to {dtype.name} would change the value {{}}. {remedy}"
    return require(cast, tf.size(changed) == 0, message, changed)
