"""Proves that a step which has no program keeps its rows apart. One that may not is run row by row.

The step is traced for any number of rows. A copy for a fixed number shows where each tensor has them.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.engines.programs import equations, formulas, replay
from varseq_tf.engines.programs.step_graph import DRAWS, SOME_ROWS, Level, StepGraph

# From tensors with the rows on their first axis, to others.
Function = Callable[[list[tf.Tensor]], list[tf.Tensor]]

# If one of these works across the rows, its result lacks their axis, has it twice or has another size there.
_SHOWN_BY_SHAPE = """
    Acos Acosh All Angle Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh BatchMatMulV2 BatchMatMulV3 BiasAdd
    Bitcast BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Bucketize CheckNumerics ClipByValue Complex ComplexAbs
    ConcatV2 Conj Cosh Digamma EnsureShape Erfinv EuclideanNorm ExpandDims FakeQuantWithMinMaxArgs Identity
    Imag Invert LeftShift Lgamma LookupTableFindV2 MatMul Max Mean Min MirrorPad Mod MulNoNan OneHot Pack
    Pad PadV2 Prod Real Reshape ResourceGather RightShift Sinh Slice Split SplitV Squeeze Sum Tan Tile
    Transpose TruncateDiv TruncateMod Unpack Xdivy Xlog1py Xlogy
"""
_ON_IMAGES = """
    AvgPool AvgPool3D BatchToSpaceND Conv Conv2D Conv3D DepthToSpace DepthwiseConv2dNative ExtractImagePatches
    MaxPool MaxPool3D ResizeBilinear ResizeNearestNeighbor SpaceToBatchND SpaceToDepth
"""
_ON_VECTORS = "Cross FFT IFFT IRFFT LogSoftmax MatrixDiagV3 RFFT Softmax TopKV2"
_ON_MATRICES = """
    Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse MatrixSolve MatrixTriangularSolve Qr RFFT2D SelfAdjointEigV2 Svd
"""
# How many of their inputs' last axes these work on.
_LAST_AXES = dict.fromkeys([*_SHOWN_BY_SHAPE.split(), *formulas.FORMULAS], 0)
_LAST_AXES |= dict.fromkeys(_ON_VECTORS.split(), 1) | dict.fromkeys(_ON_MATRICES.split(), 2)
# Which input has the images, names the axes to work along, or only gives a shape.
_IMAGES = dict.fromkeys(_ON_IMAGES.split(), 0) | {"Conv2DBackpropInput": 2, "Conv3DBackpropInputV2": 2}
_AXES = {"Cumsum": 1, "Cumprod": 1, "CumulativeLogsumexp": 1, "ReverseV2": 1, "Roll": 2}
_SHAPES = {"Reshape": 1, "BroadcastTo": 1, "Tile": 1, "Slice": 2, "StridedSlice": 2}
_SHAPES |= dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2", *DRAWS), 0)


class _Place(NamedTuple):
    """Where a tensor has the rows. A reshape may have merged them with their neighbours."""

    axis: int
    inner: int  # how many neighbouring entries there belong to one row


class _MayMix(Exception):
    pass


class _SharesVariable(Exception):
    pass


def is_proved(function: Function, like: Sequence[tf.Tensor], subject: str) -> bool:
    """Whether the function may get several rows of such tensors at once. If not, a warning says why."""
    # While Keras only works out shapes, mixing does no harm.
    problem = None if keras_names.is_inferring_shapes() else tracing.attempt(_prove, function, like)
    if isinstance(problem, _SharesVariable):
        raise ValueError(
            f"{subject} assigns to a variable from its input, as BatchNormalization does, so each row would "
            "depend on the others. Keep such a value in a state, or use LayerNormalization."
        )
    if problem is not None:
        reason = str(problem)
        if not isinstance(problem, _MayMix):
            reason = f"it cannot be traced for any number of rows ({tracing.summary(problem)})"
        warnings.warn(
            f"{subject} runs on one row at a time, which is slow, since {reason}. Write it for a batch, with "
            "the rows on the first axis: give each sum and mean its `axis`.",
            stacklevel=2,
        )
    return problem is None


def row_by_row(
    function: Function, given: list[tf.Tensor], results: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """`results` describes those of one row, without its axis."""
    if given[0].shape[0] == 0:  # An eager `map_fn` needs a row.
        return function(given)

    def on_row(row: list[tf.Tensor]) -> list[tf.Tensor]:
        return [result[0] for result in function([tensor[None] for tensor in row])]

    return list(tf.map_fn(on_row, given, fn_output_signature=list(results), parallel_iterations=1))


def _prove(function: Function, like: Sequence[tf.Tensor]) -> None:
    graph = StepGraph()
    given = [graph.placeholder(tensor.shape[1:], tensor.dtype) for tensor in like]
    with (
        tracing.Effects() as effects,
        graph.graph.as_default(),
        keras_names.own_call_context(),
        keras_names.inferring_shapes(),
    ):
        results = list(map(tf.convert_to_tensor, function(given)))
    graph.complete_shapes()
    ops = graph.sources(results)
    assigned = [(variable.handle, value) for variable, value in effects.updates]
    assigned += [
        (graph.outside.get(op.inputs[0].name), op.inputs[1])
        for op in graph.graph.get_operations()
        if op.type in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
    ]
    learnt = {id(handle) for handle, value in assigned if graph.level(value) > Level.WEIGHTS}
    if any(id(graph.outside.get(op.outputs[0].name)) in learnt for op in ops):
        raise _SharesVariable
    try:
        _follow(graph, results, _custom_gradients(graph, ops))
    except _MayMix:
        if learnt:  # Row by row, the variable would get other values.
            raise _SharesVariable from None
        raise


def _custom_gradients(graph: StepGraph, ops: list[tf.Operation]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Each input of an operation that has its own gradient function, with what that function gives it."""
    found = []
    for op in ops:
        if replay.OWN_GRADIENT in op.node_def.attr:
            outputs, inputs = (
                [t for t in side if t.dtype.is_floating and graph.level(t) is Level.ROWS]
                for side in (op.outputs, op.inputs)
            )
            with graph.graph.as_default():
                gradients = tf.gradients(outputs, inputs, outputs, stop_gradients=inputs) if inputs else []
                found += [
                    (tensor, tf.convert_to_tensor(gradient))
                    for tensor, gradient in zip(inputs, gradients, strict=True)
                    if gradient is not None
                ]
    return found


def _follow(graph: StepGraph, results: list[tf.Tensor], gradients: list[tuple[tf.Tensor, tf.Tensor]]) -> None:
    needed = set(graph.sources([*results, *(gradient for _, gradient in gradients)]))
    tensors = [
        tensor
        for op in graph.graph.get_operations()
        for tensor in (op.outputs if op in needed else ())
        if graph.level(tensor) is Level.ROWS
    ]
    shapes = dict(zip((tensor.name for tensor in tensors), graph.fixed_shapes(tensors), strict=True))
    places: dict[str, _Place] = {}
    for tensor in tensors:
        op = tensor.op
        if op.type != "IdentityN":
            places[tensor.name] = _place(graph, tensor, places, shapes)
        elif (source := op.inputs[tensor.value_index].name) in places:
            places[tensor.name] = places[source]
    if any(places.get(t.name) != _Place(0, 1) or shapes[t.name][0] != SOME_ROWS for t in results):
        raise _MayMix("a result of it does not have the rows on its first axis")
    if any(places.get(tensor.name) != places.get(gradient.name) for tensor, gradient in gradients):
        raise _MayMix("its custom gradient may mix the rows")


def _place(
    graph: StepGraph, tensor: tf.Tensor, places: dict[str, _Place], shapes: dict[str, tf.TensorShape]
) -> _Place:
    op, shape = tensor.op, shapes[tensor.name]
    if op.type == "Placeholder":
        return _Place(0, 1)
    for index, source in enumerate(op.inputs):
        if graph.level(source) is Level.ROW_COUNT and _SHAPES.get(op.type) != index:
            raise _MayMix(f"its {op.type} depends on the number of rows")
    given = {index: places[source.name] for index, source in enumerate(op.inputs) if source.name in places}
    if given and not _leaves_apart(graph, op, given):
        raise _MayMix(f"its {op.type} is not known to keep the rows apart")
    if op.type.startswith("Stateless") and max(map(graph.level, op.inputs[1:])) is Level.CONSTANT:
        raise _MayMix("its fixed seed would give each row other numbers")
    if not shape.is_fully_defined():
        raise _MayMix(f"the shape of its {op.type} is not known beforehand")
    axes = [axis for axis, size in enumerate(shape) if size and size % SOME_ROWS == 0]
    if len(axes) == 1 and (share := shape[axes[0]] // SOME_ROWS) % SOME_ROWS:
        inners = {float(place.inner) for place in given.values()} or {share}
        if op.type == "Reshape" and 0 in given:  # It keeps how many entries lie between two rows.
            stride = given[0].inner * math.prod(shapes[op.inputs[0].name][given[0].axis + 1 :])
            inners = {stride / max(1, math.prod(shape[axes[0] + 1 :]))}
        if op.type in ("Slice", "StridedSlice") and 0 in given:
            inners = inners if shapes[op.inputs[0].name][given[0].axis] == shape[axes[0]] else set()
        if len(inners) == 1 and (inner := inners.pop()) >= 1 and inner % 1 == share % inner == 0:
            return _Place(axes[0], int(inner))
    raise _MayMix(f"its {op.type} works across the rows")


def _leaves_apart(graph: StepGraph, op: tf.Operation, given: dict[int, _Place]) -> bool:
    """As far as the shape of its result cannot show. `given` has the inputs with rows, by their index."""
    ranks = [source.shape.rank for source in op.inputs]
    if _SHAPES.get(op.type) in given or any(ranks[index] is None for index in given):
        return False
    if op.type in _LAST_AXES:
        return all(place.axis < ranks[index] - _LAST_AXES[op.type] for index, place in given.items())
    if op.type in _IMAGES:
        return given.keys() == {_IMAGES[op.type]} and given[_IMAGES[op.type]].axis == 0
    if op.type in _AXES:
        return (
            given.keys() == {0}
            and given[0].axis not in np.ravel(graph.numbers(op.inputs[_AXES[op.type]])) % ranks[0]
        )
    if op.type == "StridedSlice":
        strides = graph.numbers(op.inputs[3]).tolist()
        return given.keys() == {0} and replay.slices(op, strides, strides, strides)[given[0].axis].step == 1
    if op.type == "GatherV2":
        shared = len(range(ranks[1])[: op.get_attr("batch_dims")])
        return len(given) == 1 or (given[0] == given.get(1) and given[0].axis < shared)
    if op.type == "Einsum":
        terms = equations.spelled_out(op.get_attr("equation").decode(), [t.shape for t in op.inputs])
        return len({terms[index][place.axis] for index, place in given.items()}) == 1
    return False
