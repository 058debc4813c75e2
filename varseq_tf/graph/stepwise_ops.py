"""Shows from its TensorFlow operations that a traced call treats each step by itself.

A tensor is "stepwise" if its leading axes are those of the inputs, and its entry at each step depends on
that step alone. An operation that is not listed here is taken not to be stepwise.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

_ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast
    Ceil ClipByValue Cos Cosh Div DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv
    FloorMod Greater GreaterEqual Identity IdentityN IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv
    Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square
    SquaredDifference StopGradient Sub Tan Tanh Xlogy ZerosLike
    """.split()  # noqa: SIM905
)
# Operations along an axis, and which of their inputs names it.
_AXIS_INPUT = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "ArgMax", "ArgMin"), 1),
    **{"Cumsum": 1, "Cumprod": 1, "ReverseV2": 1, "ExpandDims": 1, "ConcatV2": -1, "Split": 0, "SplitV": 2},
}


def keeps_steps_apart(
    graph: tf.Graph, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], leading: int
) -> bool:
    """`leading` is the number of axes of rows and steps: 2, or more for nested sequences."""
    stepwise = {tensor.name for tensor in inputs}
    # Tensors that depend on the inputs in any other way, or are random.
    unknown: set[str] = set()
    for op in graph.get_operations():
        flags = [tensor.name in stepwise for tensor in op.inputs]
        names = {tensor.name for tensor in op.outputs}
        if op.type == "Fill" and op.inputs[0].op.type == "Shape" and op.inputs[1].name not in unknown:
            # `zeros_like` and `ones_like`
            (stepwise if op.inputs[0].op.inputs[0].name in stepwise else unknown).update(names)
        elif "Random" in op.type or any(tensor.name in unknown for tensor in op.inputs):
            unknown |= names
        elif any(flags):
            (stepwise if _is_stepwise(op, flags, leading) else unknown).update(names)
    return all(t.name in stepwise and t.shape[:leading].as_list() == [None] * leading for t in outputs)


def _is_stepwise(op: tf.Operation, flags: list[bool], leading: int) -> bool:
    if any(tensor.shape.rank is None for tensor in [*op.inputs, *op.outputs]):
        return False
    rank = op.inputs[flags.index(True)].shape.rank

    def on_features(axes: object, rank: int = rank) -> bool:
        return axes is not None and bool(np.all(np.asarray(axes) % rank >= leading))

    if op.type in _ELEMENTWISE:
        rank = op.outputs[0].shape.rank
        return all(
            t.shape.rank == rank if flag else _is_the_same_at_all_steps(t, rank, leading)
            for t, flag in zip(op.inputs, flags, strict=True)
        )
    if op.type in _AXIS_INPUT:
        axes = tf.get_static_value(op.inputs[_AXIS_INPUT[op.type]])
        all_stepwise = op.type != "ConcatV2" or all(flags[:-1])
        return all_stepwise and on_features(axes, rank + 1 if op.type == "ExpandDims" else rank)
    if op.type in ("Softmax", "LogSoftmax"):
        return on_features(-1)
    if op.type == "Squeeze":
        return on_features(op.get_attr("squeeze_dims") or None)
    if op.type == "Unpack":
        return on_features(op.get_attr("axis"))
    if op.type == "Pack":
        return all(flags) and on_features(op.get_attr("axis"), rank + 1)
    if any(flags[1:]):
        return False
    if op.type == "OneHot":
        return on_features(op.get_attr("axis"), rank + 1)
    if op.type == "BatchMatMulV2":
        return on_features(-1) and op.inputs[1].shape.rank == 2 and not op.get_attr("adj_x")
    return op.type == "StridedSlice" and _slices_features(op, rank, leading)


def _is_the_same_at_all_steps(tensor: tf.Tensor, rank: int, leading: int) -> bool:
    shape = [1] * (rank - tensor.shape.rank) + tensor.shape.as_list()
    return shape[:leading] == [1] * leading


def _slices_features(op: tf.Operation, rank: int, leading: int) -> bool:
    """Whether the leading axes are taken whole, by `:` or by `...`."""
    strides = tf.get_static_value(op.inputs[3])
    if strides is None:
        return False
    begin, end, ellipsis, new, shrink = (
        [bool(op.get_attr(f"{name}_mask") >> index & 1) for index in range(len(strides))]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    axes = 0
    for index, stride in enumerate(strides):
        if axes >= leading:
            break
        if ellipsis[index]:
            axes += rank - (len(strides) - 1 - sum(new))
        elif begin[index] and end[index] and stride == 1 and not new[index] and not shrink[index]:
            axes += 1
        else:
            return False
    return True
