"""Operations that work on the features alone, and treat all other axes as a batch."""

import tensorflow as tf

from varseq_tf.batching import aligning, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import diagonals, layout
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.values import Value
from varseq_tf.flat import segments

_ON_VECTORS = "TopKV2 FFT IFFT RFFT IRFFT MatrixDiagV3 NthElement"
_ON_MATRICES = """
    Cholesky Eig FFT2D IFFT2D RFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
    MatrixDiagPartV3 MatrixInverse Qr SelfAdjointEigV2 Svd
"""
# For each type: how many of its first inputs are batches, and how many last axes of these it works on.
_ON_LAST = dict.fromkeys(_ON_VECTORS.split(), (1, 1)) | dict.fromkeys(_ON_MATRICES.split(), (1, 2))
_ON_LAST |= {"MatrixSolve": (2, 2), "MatrixTriangularSolve": (2, 2), "Bitcast": (1, 0), "Cross": (2, 1)}
# The first axis of their first input is a batch.
_ON_IMAGES = """
    ResizeBilinear ResizeBicubic ResizeNearestNeighbor ScaleAndTranslate ExtractImagePatches DepthToSpace
    SpaceToDepth LRN RGBToHSV HSVToRGB
"""


@rule("OneHot", sizes=[1])
def one_hot(call: Call, node: Node, x: Value, depth: Value, on: Value, off: Value) -> Value:
    need(on.shared and off.shared and None not in x.dims)
    if isinstance(size := sizes.dim_of(sizes.read(depth)[0]), Length):
        places, ids = layout.positions(size), layout.expanded(x, len(x.dims))
        hot = aligning.apply(lambda at, ids: at == tf.cast(ids, tf.int64), places, ids)
        found = hot.like(tf.where(hot.data, on.data, off.data))
    else:
        data = node.again([x.data, depth.data, on.data, off.data], axis=-1)[0]
        found = x.like(data, [*x.dims, 1 if size is values.ROW else size])
    return values.moved_axis(found, len(x.dims), node.attribute("axis") % (len(x.dims) + 1))


@rule(" ".join([*_ON_LAST, *diagonals.ON_STEPS]))
def on_last_axes(call: Call, node: Node, *inputs: Value) -> list[Value]:
    if node.type in diagonals.ON_STEPS and isinstance(inputs[0].dims[-1], Length):
        return [diagonals.ON_STEPS[node.type](*inputs)]
    need(node.type in _ON_LAST)
    count, axes = _ON_LAST[node.type]
    need(all(value.shared for value in inputs[count:]))
    rank = max(len(value.dims) for value in inputs[:count])
    given = [aligning.with_rank(value, rank) for value in inputs[:count]]
    need(all(isinstance(dim, int) for value in given for dim in value.dims[rank - axes :]))
    given = aligning.joined(given, [[axis] * count for axis in range(rank - axes)])
    outer = [aligning.merged([value.dims[axis] for value in given]) for axis in range(rank - axes)]
    given = [values.for_each_row(aligning.broadcast(x, [*outer, *x.dims[rank - axes :]])) for x in given]
    results = node.again([value.data for value in (*given, *inputs[count:])])
    found, lead = [], [None, *values.fixed(outer)]
    for data, output in zip(results, node.outputs, strict=True):
        if not data.shape.rank or output.shape.rank is None or output.shape.rank < len(outer):
            found.append(values.shared(call.run.rows, data))  # It was not asked for.
            continue
        inner = data.shape[len(lead) :].merge_with(output.shape[len(outer) :])
        need(inner.is_fully_defined())
        found.append(given[0].like(segments.with_shape(data, [*lead, *inner]), [*outer, *inner]))
    return found


@rule(_ON_IMAGES)
def on_images(call: Call, node: Node, *inputs: Value, place: int = 0) -> Value:
    x = inputs[place]
    need(all(value.shared for value in inputs if value is not x) and not x.shared)
    need(all(isinstance(dim, int) for dim in x.dims[1:]) and node.outputs[0].shape[1:].is_fully_defined())
    flat, inner = tf.reshape(x.data, [-1, *x.dims[1:]]), node.outputs[0].shape[1:].as_list()
    tensors = [flat if value is x else value.data for value in inputs]
    if place:  # The first input of a transposed convolution is the shape of its output.
        tensors[0] = tf.concat([tf.shape(flat)[:1], inner], 0)
    dims = [x.dims[0], *inner]
    return x.like(tf.reshape(node.again(tensors)[0], [-1, *values.fixed(dims)]), dims)


@rule("InTopKV2")
def in_top(call: Call, node: Node, scores: Value, labels: Value, count: Value) -> Value:
    scores, labels = aligning.joined([scores, labels], [[0, 0]])
    need(scores.dims[0] is labels.dims[0] and list(map(values.is_fixed, scores.dims)) == [False, True])
    return labels.like(node.again([scores.data, labels.data, count.data])[0])


@rule("LowerBound UpperBound")
def search(call: Call, node: Node, table: Value, x: Value) -> Value:
    need(table.shared and table.dims[0] == 1)
    found = node.again([table.data, tf.reshape(x.data, [1, -1])])[0]
    return x.like(tf.reshape(found, [-1, *x.fixed]))
