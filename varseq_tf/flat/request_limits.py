"""What an export refuses before it starts, since a small request could otherwise fill a server's memory."""

import tensorflow as tf

from varseq_tf.flat import checks, sequences
from varseq_tf.flat.aliases import Nested

_MOST_PADDING = 2**28  # numbers, in one tensor
_MOST_SCORES_HELD = 2**28
_MOST_SCORES = 2**32  # Blocks bound the memory, and this the time.


def padding(guarded: Nested, steps: tf.Tensor, like: tf.Tensor | int) -> Nested:
    """As `checks.require`, before padding adds `steps`. `like` is the size of one, or the real steps."""
    size = like if isinstance(like, int) else like.shape[1:].num_elements()
    if size is None:
        size = tf.reduce_prod(tf.cast(tf.shape(like)[1:], tf.float32))
    message = (
        f"Padding this request would add {{}} numbers to a tensor, and the limit is {_MOST_PADDING:,}. "
        "Send long and short rows apart, padded no wider than the longest."
    )
    steps = tf.cast(steps, tf.float32)
    most = _MOST_PADDING / (size if tf.is_tensor(size) else max(size, 1))
    return checks.require(guarded, steps <= most, message, steps * size)


def to_tensor(
    ragged: tf.RaggedTensor, width: tf.Tensor | int | None = None, value: tf.Tensor | float | None = None
) -> tf.Tensor:
    """`sequences.to_tensor`, within the limit."""
    rows, longest, *inner = tf.unstack(tf.cast(ragged.bounding_shape()[: ragged.ragged_rank + 1], tf.float64))
    steps = tf.reduce_prod([rows, longest if width is None else tf.cast(width, tf.float64), *inner])
    real = tf.cast(tf.shape(ragged.flat_values, tf.int64)[0], tf.float64)
    ragged = padding(ragged, steps - real, ragged.flat_values)
    return sequences.to_tensor.__wrapped__(ragged, width, value)  # type: ignore[attr-defined]


def attention(guarded: Nested, scores: tf.Tensor, *, in_blocks: bool) -> Nested:
    """As `checks.require`, before one layer works out so many scores."""
    most = _MOST_SCORES if in_blocks else _MOST_SCORES_HELD
    message = (
        f"Attention would work out {{}} scores (heads x queries x keys) for this request, and the limit "
        f"is {most:,}. Send fewer rows or shorter ones."
    )
    return checks.require(guarded, scores <= most, message, scores)
