"""The primitives of LiteRT, which takes one dense row, and of other exports that may be converted to it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import request_limits, scan, segments, sequences
from varseq_tf.flat.aliases import Shape
from varseq_tf.layers import local_pooling
from varseq_tf.serving import converting, grid_loops, requests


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
    scan.scan: grid_loops.scan_in_turn,
    requests.sendable: _sendable,
}

# Another exporter does not say what its file is for.
targets.OTHER_EXPORTER.primitives.update(
    {own: _on_one_row(own, new) for own, new in converting.ON_GRID.items()} | _OPERATORS
)
