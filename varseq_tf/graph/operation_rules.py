"""For each TensorFlow operation: when it leaves the entries along one axis apart. `proofs` applies these."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines.programs import replay


class Unproved(Exception):
    pass


class Axis(NamedTuple):
    """Where the axis lies in a tensor. A reshape may have merged it with its neighbours."""

    position: int
    inner: int  # how many neighbouring entries there belong to one of its own


# Gets the operation, and the axis of each input that has it, by the input's index.
_Rule = Callable[[tf.Operation, dict[int, Axis]], bool]

# The inputs that only give a shape, and so may depend on the size of the axis.
SHAPE_INPUTS = {"Reshape": (1,), "BroadcastTo": (1,), "Tile": (1,), "Fill": (0,), "StridedSlice": (1, 2)}
SHAPE_INPUTS |= {"Slice": (2,), "Conv2DBackpropInput": (0,), "Conv3DBackpropInputV2": (0,)}
# These may pick another size out of a shape.
SELECTIONS = ("StridedSlice", "Slice", "Unpack", "GatherV2", "Split", "SplitV")
# These may make the axis, by repeating something.
REPEATS = ("Fill", "BroadcastTo", "Tile")

# If one of these works along the axis, its output lacks the axis, has it twice or has too much of it.
_SHOWN_BY_SHAPE = """
    Abs Acos Acosh Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BesselI0 BiasAdd Bitcast
    BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj
    Cos Cosh Digamma Div DivNoNan Elu EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag Invert IsFinite IsInf IsNan LeakyRelu
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr LookupTableFindV2 Maximum
    Minimum Mod Mul MulNoNan Neg NextAfter NotEqual OnesLike Pow Real RealDiv Reciprocal Relu Relu6
    RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square
    SquaredDifference StopGradient StringToHashBucketFast StringToHashBucketStrong Sub Tan Tanh TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike
    Igamma
    Sum Mean Max Min Prod Any All ArgMax ArgMin EuclideanNorm MatMul BatchMatMulV2 BatchMatMulV3 ExpandDims
    Squeeze Pack Unpack ConcatV2 Split SplitV Transpose OneHot Tile BroadcastTo Pad PadV2 MirrorPad Reshape
"""
_ON_MATRICES = """
    Cholesky Eig FFT2D IFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse MatrixSolve MatrixTriangularSolve Qr SelfAdjointEigV2 Svd
"""
_ON_CLASSES = "InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"
_ON_IMAGES = """
    Conv Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D SpaceToBatchND BatchToSpaceND
    ResizeBilinear ResizeNearestNeighbor ExtractImagePatches
"""


def _along(axes: Callable[[tf.Operation], np.ndarray | None]) -> _Rule:
    """For an operation that works along some axes of its first input."""

    def rule(op: tf.Operation, given: dict[int, Axis]) -> bool:
        used = axes(op)
        return (
            given.keys() == {0}
            and used is not None
            and given[0].position not in np.ravel(used) % op.inputs[0].shape.rank
        )

    return rule


def _on_last(count: int) -> _Rule:
    return lambda op, given: all(own.position < op.inputs[i].shape.rank - count for i, own in given.items())


def _named_by(index: int) -> _Rule:
    return _along(lambda op: tensorflow_names.constant_value(op.inputs[index]))


def _on_batch_of(index: int) -> _Rule:
    return lambda _, given: given.keys() == {index} and given[index].position == 0


def _gather(op: tf.Operation, given: dict[int, Axis]) -> bool:
    if given.keys() != {0, 1}:
        return 2 not in given
    return bool(
        given[0] == given[1] and given[0].position < op.get_attr("batch_dims") % op.inputs[1].shape.rank
    )


def _einsum(op: tf.Operation, given: dict[int, Axis]) -> bool:
    """The axis must have the same letter in each input."""
    terms = op.get_attr("equation").decode().partition("->")[0].split(",")

    def label(index: int) -> str | int:
        before, _, after = terms[index].partition("...")
        hidden = op.inputs[index].shape.rank - len(before) - len(after)
        labels: list[str | int] = [*before, *range(-hidden, 0), *after]
        return labels[given[index].position]

    return len(set(map(label, given))) == 1


def _slices(op: tf.Operation) -> list[slice | None]:
    """What is taken of each axis of the input, or None where that is all of it."""
    bounds = list(map(tensorflow_names.constant_value, op.inputs[1:]))
    if any(own is None for own in bounds):
        raise Unproved("it takes a slice whose bounds are not known beforehand")
    return [
        None if not part.start and part.stop in (None, size) and part.step == 1 else part
        for part, size in zip(
            replay.slices(op, *(own.tolist() for own in bounds)), op.inputs[0].shape, strict=True
        )
    ]


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_SHOWN_BY_SHAPE.split(), lambda *_: True),
    **dict.fromkeys(_ON_IMAGES.split(), _on_batch_of(0)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _on_batch_of(2)),
    **dict.fromkeys(
        ("Softmax", "LogSoftmax", "TopKV2", "FFT", "IFFT", "RFFT", "IRFFT", "Cross"), _on_last(1)
    ),
    **dict.fromkeys(("Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2"), _named_by(1)),
    **dict.fromkeys(("StridedSlice", "Slice"), lambda op, given: _slices(op)[given[0].position] is None),
    **dict.fromkeys(_ON_MATRICES.split(), _on_last(2)),
    **dict.fromkeys(_ON_CLASSES.split(), lambda _, given: all(own.position == 0 for own in given.values())),
    **dict.fromkeys(("LowerBound", "UpperBound"), lambda _, given: 0 not in given),
    "MatrixDiagV3": _on_last(1),
    "Roll": _named_by(2),
    "GatherV2": _gather,
    "ResourceGather": lambda op, _: not op.get_attr("batch_dims"),
    "Einsum": _einsum,
}


def follow(
    outputs: tuple[tf.Tensor, tf.Tensor],
    given: dict[int, Axis],
    place: Callable[[Callable[[int], float]], Axis],
) -> Axis:
    """The axis of an output, from that output in both traces. `place` finds it, given its `inner`."""
    op, other = (own.op for own in outputs)
    if op.type not in _RULES:
        raise Unproved(f"it uses TensorFlow's {op.type}, which is not known to keep rows apart")
    first, *more = given.values()
    is_same_slice = op.type not in ("StridedSlice", "Slice") or _slices(op) == _slices(other)
    if not (is_same_slice and _RULES[op.type](op, given)) or any(own.inner != first.inner for own in more):
        raise Unproved(f"its {op.type} works across the rows")
    if op.type != "Reshape":
        return place(lambda _: first.inner)
    # A reshape keeps the order of the entries, and so how many lie between one row and the next.
    stride = first.inner * math.prod(op.inputs[0].shape[first.position + 1 :])
    return place(lambda position: stride / max(1, math.prod(outputs[0].shape[position + 1 :])))
