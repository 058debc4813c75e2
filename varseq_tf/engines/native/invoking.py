"""What the calls of the native ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import tensorflow_names
from varseq_tf.engines.native import library

NOTHING, CHECKPOINTS, EVERYTHING = range(3)  # as in the C++ enum Keep
MACHINE = ("instruction_set", "threads")


def machine() -> dict[str, int]:
    """In an export the op chooses for itself, on the machine that loads it. Saved files hold those values."""
    if targets.current().exporting:
        return {"instruction_set": -1, "threads": 0}
    chosen = library.INSTRUCTION_SETS.index(library.instruction_set())
    return {"instruction_set": chosen, "threads": library.threads()}


def attributes(inputs: list[tf.Tensor], *, reverse: bool, recompute: bool, training: bool) -> dict[str, Any]:
    """Of a recurrence. `keep` is a hint only: a graph cannot see a tape that will be opened around it."""
    in_graph = not tf.executing_eagerly()
    expects_gradient = not targets.current().exporting and (
        tensorflow_names.is_watched(inputs) or (in_graph and (training or recompute))
    )
    keep = (CHECKPOINTS if recompute else EVERYTHING) if expects_gradient else NOTHING
    return {"keep": keep, "reverse": bool(reverse), **machine()}


def recur(
    forward: Callable[[], Any],
    backward: Callable[..., Any],
    inputs: list[tf.Tensor],
    attributes: dict[str, Any],
) -> list[tf.Tensor]:
    """The sequences and then the states of `forward()`. `backward` gets its history, and their gradients."""

    def apply(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        sequences, states, history = forward()
        return [sequences, *states], lambda *upstream: backward(history, upstream)

    # This hides the history from an eager tape, which would fill a zero gradient of the same size.
    is_on_tape = tf.executing_eagerly() and attributes["keep"] != NOTHING
    return tf.custom_gradient(apply)(*inputs) if is_on_tape else apply()[0]


def upstream_of(op: tf.Operation, gradients: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
    """Those of a recurrence's sequences, or None, and then of its states, with zeros for an unused one."""
    states = zip(op.outputs[1:-1], gradients[1:], strict=False)
    return [gradients[0], *(tf.zeros_like(state) if own is None else own for state, own in states)]


@targets.primitive
def hoisted(make: Callable[[], tf.Tensor]) -> tf.Tensor | None:
    """None, unless a loop over fixed weights gives what `make` returned for this call before the loop."""
    return None


def attributes_of(op: tf.Operation, names: Sequence[str]) -> dict[str, Any]:
    return {name: op.get_attr(name) for name in names}


def shaped(results: Sequence[tf.Tensor], like: Sequence[tf.Tensor]) -> list[Any]:
    """The ops cannot tell TensorFlow the shapes of their results."""
    for result, own in zip(results, like, strict=True):
        result.set_shape(own.shape)
    return list(results)


def second_gradients(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    inputs: Sequence[tf.Tensor],
    output_gradients: Sequence[tf.Tensor],
    upstream: Sequence[tf.Tensor | None],
) -> list[tf.Tensor]:
    """Differentiates a gradient op by way of `function`, its forward pass in TensorFlow's own operations.

    Forward mode comes this way too. The result has the gradients of `inputs`, then of `output_gradients`.
    """
    # Copies, so that a tensor that is given twice gets the gradient of each place apart.
    inputs, output_gradients = ([tf.identity(own) for own in given] for given in (inputs, output_gradients))
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch([inputs, output_gradients])
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(inputs)
            outputs = function(inputs)
        terms = []
        for first, given in zip(
            inner.gradient(outputs, inputs, output_gradients, zero), upstream, strict=True
        ):
            if given is not None:  # For a gradient that the op left out, it has no entries.
                first, given = (tf.reshape(tf.convert_to_tensor(own), [-1]) for own in (first, given))
                terms.append(tf.reduce_sum(first[: tf.size(given)] * given))
        total = tf.add_n(terms)
    return list(outer.gradient(total, [*inputs, *output_gradients], None, zero))
