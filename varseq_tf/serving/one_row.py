"""The primitives of LiteRT, which takes one dense row, and of other exports that may be converted to it."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.batching.tracing import Function
from varseq_tf.flat import by_length, request_limits, scan, segments, sequences
from varseq_tf.flat.aliases import Nested, Shape
from varseq_tf.flat.by_length import Output, Recipe
from varseq_tf.layers import local_pooling
from varseq_tf.serving import converting, grid_loops, requests


def _run_dense(
    function: Function, inputs: list[tf.Tensor], make_recipe: Callable[[], Recipe | None]
) -> Nested:
    """The lengths route with no loop. A row that is too short is lengthened, and gives zeros or no steps."""
    sizes = [tf.reduce_prod([tf.shape(x)[axis] for axis in axes]) for x in inputs if (axes := _varying(x))]
    if not sizes or not (recipe := make_recipe()) or not recipe.shortest:
        return function(inputs)
    runs = tf.reduce_max(sizes) >= recipe.shortest
    least = recipe.shortest * tf.cast(~runs, tf.int32)
    outputs = function([_lengthened(x, least) for x in inputs])
    pairs = zip(keras.tree.flatten(outputs), recipe.outputs, strict=True)
    return keras.tree.pack_sequence_as(outputs, [_kept_if(runs, *pair) for pair in pairs])


def _varying(tensor: tf.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(getattr(tensor, "shape", ())) if axis and size is None]


def _lengthened(tensor: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    for axis in _varying(tensor):
        shape = tf.unstack(tf.shape(tensor))
        shape[axis] = tf.maximum(least - shape[axis], 0)
        tensor = segments.with_shape(tf.concat([tensor, tf.zeros(shape, tensor.dtype)], axis), tensor.shape)
    return tensor


def _kept_if(runs: tf.Tensor, result: tf.Tensor, output: Output) -> tf.Tensor:
    if not output.varying:
        return tf.where(runs, result, tf.zeros_like(result))
    ends = [
        slice(None if size else tf.shape(result)[axis] * tf.cast(runs, tf.int32))
        for axis, size in enumerate([1, *output.shape])
    ]
    return result[tuple(ends)]


def _sendable(reply: requests.Request) -> requests.Request:
    """The interpreter cannot return an empty result of a reshape or a loop, but it can that of a sum."""

    def added_to(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape.is_fully_defined() or tensor.dtype not in (tf.float32, tf.int32, tf.int64):
            return tensor
        return tensor + tf.cast(tf.minimum(tf.reduce_min(tf.shape(tensor)), 0), tensor.dtype)

    return {name: added_to(tensor) for name, tensor in reply.items()}


def _with_shape(tensor: tf.Tensor, shape: Shape) -> tf.Tensor:
    tensor = tf.identity(tensor)
    tensor.set_shape(shape)
    return tensor


def _on_one_row(primitive: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """The replacement, if an argument has the lengths or the row splits of one row. It is right for any."""
    usual = request_limits.to_tensor if primitive is sequences.to_tensor else primitive.__wrapped__

    def call(*args: Any, **kwargs: Any) -> Any:
        indices = [
            own for arg in args if getattr(own := getattr(arg, "row_splits", arg), "dtype", None) is tf.int64
        ]
        is_one_row = any(own.shape.rank == 1 and own.shape[0] in (1, 2) for own in indices)
        return (replacement if is_one_row else usual)(*args, **kwargs)

    return call


# LiteRT has no EnsureShape and no `//` for int64, and cannot unstack a row that has no windows.
_OPERATORS: targets.Primitives = {
    segments.with_shape: _with_shape,
    segments.quotient: lambda count, divisor: tf.cast(tf.cast(count, tf.int32) // divisor, count.dtype),
    local_pooling.greatest: lambda windows: tf.reduce_max(windows, 1),
}
PRIMITIVES = converting.primitives(lambda table, index, _: tf.gather(table, index)) | _OPERATORS
PRIMITIVES |= {
    by_length.run_dense: _run_dense,
    scan.scan: grid_loops.scan_in_turn,
    requests.sendable: _sendable,
}

# Another exporter does not say what its file is for.
targets.OTHER_EXPORTER.primitives.update(
    {own: _on_one_row(own, new) for own, new in converting.ON_GRID.items()} | _OPERATORS
)
