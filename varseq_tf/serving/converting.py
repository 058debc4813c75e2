"""The primitives that ONNX and LiteRT share."""

from collections.abc import Callable

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.engines import grouped_attention
from varseq_tf.engines.ctc import ctc_beams
from varseq_tf.flat import by_length, checks, grid, scan, segments
from varseq_tf.flat.aliases import Nested
from varseq_tf.serving import grid_loops, requests

ON_GRID: targets.Primitives = grid.PRIMITIVES | {
    scan.scan: grid_loops.scan,
    grouped_attention.attend: grid_loops.attend,
}


def primitives(look_up: Callable[[tf.Tensor, tf.Tensor, str], tf.Tensor]) -> targets.Primitives:
    """Neither has assertions, but in both `look_up(table, index, message)` refuses an index out of range."""

    def require(guarded: Nested, condition: tf.Tensor, message: str, *_: object) -> Nested:
        zero = look_up(tf.zeros([1], tf.int32), tf.cast(~tf.convert_to_tensor(condition), tf.int32), message)

        def after_the_check(tensor: tf.Tensor) -> tf.Tensor:
            if tensor.dtype in (tf.int32, tf.int64):
                return tensor + tf.cast(zero, tensor.dtype)
            return segments.with_shape(tf.reshape(tensor, tf.shape(tensor) + zero), tensor.shape)

        return tf.nest.map_structure(after_the_check, guarded, expand_composites=True)

    return ON_GRID | {
        checks.require: require,
        segments.take: tf.gather,
        by_length.run: _refuse_loop,
        ctc_beams.search: _refuse_beams,
        requests.shaped: lambda tensor, _: tensor,  # Both runtimes check a request's shapes themselves.
    }


def _refuse_beams(*_: object) -> None:
    raise targets.Unconvertible("is a beam search. Export the scores, or decode with beam_width=1")


def _refuse_loop(*_: object) -> None:
    raise targets.Unconvertible(
        "runs once for each length in the batch, or for each row. vs.explain(model) says why"
    )
