"""Writes an ONNX file, and checks it in ONNX Runtime."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from varseq_tf.ops import grid, onnx_nodes, targets
from varseq_tf.serving import atomic, converting, onnx_graph, quantizing, requests, verification
from varseq_tf.serving.refusals import Refusals, needed
from varseq_tf.serving.signatures import Signatures

_FEATURES_WORTH_A_GATHER = 16


def _look_up(table: tf.Tensor, index: tf.Tensor, message: str) -> tf.Tensor:
    spec, text = tf.TensorSpec([], tf.int32), message.replace("{}", "<n>")
    return onnx_nodes.node("Gather", [table, index], [spec], message=text)[0]


def _offer_request(rows: tf.RaggedTensor, padded: tf.Tensor) -> None:
    """ONNX Runtime runs a gather on several threads, unlike a transpose, but with a cost for each step."""
    if rows.ragged_rank > 1 or padded.shape.rank != 3:
        return
    features, lengths = padded.shape[2], rows.row_lengths()

    def time_first() -> tf.Tensor:
        if features < _FEATURES_WORTH_A_GATHER:
            return tf.transpose(padded, [1, 0, 2])
        starts = tf.range(tf.size(lengths, tf.int64)) * tf.shape(padded, tf.int64)[1]
        times = tf.expand_dims(tf.range(grid.width(rows.row_splits)), 1)
        return tf.gather(
            tf.reshape(padded, [-1, features]), (starts + times) * tf.cast(times < lengths, tf.int64)
        )

    def filler() -> tf.Tensor:
        return tf.zeros([1, tf.maximum(tf.size(lengths), 1), features], padded.dtype)

    onnx_nodes.offer_grid(
        rows.values, rows.row_splits, tf.cond(tf.size(padded, tf.int64) > 0, time_first, filler)
    )


_PRIMITIVES = converting.primitives(_look_up) | {requests.offer_padded: _offer_request}
_TARGET = targets.Target(
    exporting=True, keeps_state=False, has_lengths_route=False, engines=("onnx",), primitives=_PRIMITIVES
)


def _is_onnx(path: Path) -> bool:
    try:
        return bool(needed("onnx", "onnx").ModelProto.FromString(path.read_bytes()).HasField("graph"))
    except needed("google.protobuf.message", "onnx").DecodeError:
        return False


KIND = atomic.Kind("an ONNX model", False, _is_onnx)


def write(signatures: Signatures, draft: Path, *, stream: bool, int8: bool) -> None:
    _, onnx, runtime = (needed(name, "onnx") for name in ("tf2onnx", "onnx", "onnxruntime"))
    refusals = Refusals(signatures.model, "ONNX")
    refusals.require_dtypes("float16", "float32", "float64")
    signature = signatures.padded(stream=stream)
    with refusals.during("in tf2onnx"):
        # A name can stand for only one tensor in a graph, so the new states get others.
        model = onnx_graph.convert(signatures.function(signature, _TARGET, refusals.visit, "_out"))
    for node in onnx_graph.nodes(model.graph):
        if not onnx.defs.has(node.op_type, node.domain):
            raise refusals.lacks(node.name, node.op_type)
    onnx.save(model, draft, format="protobuf")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised, and need not be printed too.

    def run(**request: tf.Tensor) -> dict[str, np.ndarray]:
        replies = session.run(None, {name: tensor.numpy() for name, tensor in request.items()})
        return {
            output.name.removesuffix("_out"): own
            for output, own in zip(session.get_outputs(), replies, strict=True)
        }

    with refusals.during("in ONNX Runtime"):
        session = runtime.InferenceSession(str(draft), options, ["CPUExecutionProvider"])
        verification.check(signatures, [(signature, run)], trials := verification.batches(signatures))
        if not int8:
            return
        size = draft.stat().st_size
        quantizing.round_weights(model)
        onnx.save(model, draft, format="protobuf")
        session = runtime.InferenceSession(str(draft), options, ["CPUExecutionProvider"])
    quantizing.judge(signatures, (signature, run), trials, (size, draft.stat().st_size))
