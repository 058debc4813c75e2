"""Tells a model's probabilities from its logits, by the operations that made them."""

import tensorflow as tf

# Operations that only move numbers, each with the input that it moves.
_MOVES = dict.fromkeys(("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape", "GatherV2"), 0)
_MOVES |= {"StridedSlice": 0, "StopGradient": 0, "ScatterNd": 1, "RaggedTensorToTensor": 1}
# Of probabilities and constants, these make probabilities, up to a factor: they mask, clip, pad or mix them.
_KEEPERS = {"Select", "SelectV2", "Maximum", "Minimum", "ClipByValue", "Add", "AddV2", "AddN", "Pack"}
_KEEPERS |= {"ConcatV2", "Pad", "PadV2", "Sum", "Mean", "Pow"}
_CONSTANTS = {"Const", "Fill", "ZerosLike"}
_PRODUCTS = ("BiasAdd", "MatMul", "Varseq")
_LOGITS = (*_PRODUCTS, "ResourceGather", "ReadVariableOp", "Log")


def as_logits(scores: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """`scores` is `[rows, tokens]`, and was taken from `output`, a tensor in a graph."""
    scores = tf.cast(scores, tf.float64 if scores.dtype == tf.float64 else tf.float32)
    source = _source(output)
    if source.op.type == "Sigmoid" or _is_probability(source):
        return tf.math.log(tf.maximum(scores, 0))
    if source.op.type.startswith(_LOGITS):
        return scores
    # The graph does not tell, so each row's numbers must. Logits add up to 1 only by a rare chance.
    tolerance = 1e-5 if min(source.dtype.size, output.dtype.size) > 2 else 1e-2
    adds_up = tf.abs(tf.reduce_sum(scores, 1, keepdims=True) - 1) <= tolerance
    return tf.where(adds_up & (tf.reduce_min(scores, 1, keepdims=True) >= 0), tf.math.log(scores), scores)


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _MOVES:
        tensor = tensor.op.inputs[_MOVES[tensor.op.type]]
    return tensor


def _is_probability(tensor: tf.Tensor) -> bool:
    """Whether it comes from a softmax or the like, which may since have been masked, scaled or mixed."""
    tensor = _source(tensor)
    kind, inputs = tensor.op.type, [own for own in tensor.op.inputs if own.dtype.is_floating]
    makers = [_source(own).op.type for own in inputs]
    if kind == "Exp":
        return makers == ["LogSoftmax"]
    if kind in ("RealDiv", "DivNoNan"):
        return _is_probability(inputs[0])
    if kind == "Mul":
        # A softmax may also be a gate on logits: one number for all the tokens, or one beside a product.
        wide = [own for own in inputs if own.shape[-1:] == tensor.shape[-1:]]
        is_gate = any(_source(own).op.type.startswith(_PRODUCTS) for own in wide)
        return not is_gate and any(map(_is_probability, wide))
    if kind in _KEEPERS:
        varying = [own for own, maker in zip(inputs, makers, strict=True) if maker not in _CONSTANTS]
        return bool(varying) and all(map(_is_probability, varying))
    return bool(kind == "Softmax")
