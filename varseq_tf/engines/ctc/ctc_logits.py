"""CTC works on logits, but a model may end in a softmax. Its probabilities are turned back into logits here.

Keras's mark on such an output is lost in a cast, under a mask and in `predict`. So the numbers decide.
"""

import tensorflow as tf

from varseq_tf._compat import keras_logits, keras_names
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch

# Probabilities in half precision add up to 1 this nearly, also once they are cast to float32. Logits do not
# come so near by chance, unless a row has very few.
_ROUGHLY, _FEW = 0.02, 24


def of(scores: tf.RaggedTensor, given: Batch) -> tf.RaggedTensor:
    """`scores` are the real steps of `given`. Rows that are not probabilities stay as they are."""
    values, splits = scores.values, scores.row_splits
    lengths, before = scores.row_lengths(), _before_activation(given)

    def in_every_step(flags: tf.Tensor) -> tf.Tensor:
        return segments.sum_rows(tf.cast(~flags, tf.float32), splits) < 1

    is_rough = (lengths * values.shape[1] >= _FEW) | (given.dtype.size == 2)
    allowed = tf.gather(tf.where(is_rough, _ROUGHLY, 1e-5), segments.row_ids(splits))
    is_whole = tf.cast(tf.abs(tf.reduce_sum(values, 1) - 1), tf.float32) < allowed
    are_chances = in_every_step(is_whole & (tf.reduce_min(values, 1) >= 0)) & (lengths > 0)

    def logarithms() -> tf.Tensor:
        chosen, found = are_chances, before
        if found is None:
            is_possible = values > 0
            # A row of nothing but 0 and 1 is logits that were written by hand.
            chosen &= ~in_every_step(tf.reduce_sum(tf.cast(is_possible, tf.float32), 1) < 2)
            # The inner `where` keeps the gradient of a probability of 0 finite.
            found = tf.where(is_possible, tf.math.log(tf.where(is_possible, values, 1)), float("-inf"))
        at_steps = tf.gather(tf.cast(chosen, tf.int32), segments.row_ids(splits)) > 0
        return segments.where_rows(at_steps, tf.cast(found, values.dtype), values)

    return scores.with_values(tf.cond(tf.reduce_any(are_chances), logarithms, lambda: values))


def _before_activation(given: Batch) -> tf.Tensor | None:
    """The logits that Keras kept. Unlike the probabilities, they are not rounded to 0."""
    flat = getattr(given, "flat_values", given)
    if not keras_names.has_logits(flat) or comes_from_sigmoid(given):
        return None
    logits = keras_logits.behind(flat)
    logits = given.with_flat_values(logits) if isinstance(given, tf.RaggedTensor) else logits
    return sequences.from_input(logits, keras_names.get_mask(given)).values


def comes_from_sigmoid(given: Batch) -> bool:
    """Keras marks the output of a sigmoid just as that of a softmax."""
    tensor = getattr(given, "flat_values", given)
    if not keras_names.has_logits(tensor):
        return False
    if not tf.is_symbolic_tensor(tensor):
        with tf.init_scope():
            is_equal = tf.abs(tf.sigmoid(keras_logits.behind(tensor)) - tensor) < _ROUGHLY
            return bool(
                tf.reduce_all(is_equal) & tf.reduce_any(tf.abs(tf.reduce_sum(tensor, -1) - 1) > _ROUGHLY)
            )
    while tensor.op.inputs and tensor.op.type not in ("Sigmoid", "Softmax"):
        tensor = tensor.op.inputs[0]
    return bool(tensor.op.type == "Sigmoid")
