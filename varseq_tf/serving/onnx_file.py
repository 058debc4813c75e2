"""Writes an ONNX file, and checks it in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import grid, request_limits
from varseq_tf.serving import (
    atomic,
    converting,
    onnx_graph,
    onnx_weights,
    quantizing,
    requests,
    trials,
    verification,
)
from varseq_tf.serving.refusals import Refusals, needed
from varseq_tf.serving.signatures import Signatures
from varseq_tf.targets import onnx_nodes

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


def _node(kind: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.TensorSpec], **attributes: Any) -> Any:
    """ONNX's recurrent operators make a padded output, from their inputs X, W, R, B and the lengths."""
    if kind in ("LSTM", "GRU", "RNN"):
        x, weights, recurrent_weights, biases, lengths, *states = inputs
        steps = tf.cast(tf.size(x, tf.int64), tf.float32) / weights.shape[2]  # quicker than slicing its shape
        added = steps - tf.reduce_sum(tf.cast(lengths, tf.float32))
        lengths = request_limits.padding(lengths, added, weights.shape[0] * attributes["hidden_size"])
        inputs = [x, weights, recurrent_weights, biases, lengths, *states]
    return onnx_nodes.node.__wrapped__(kind, inputs, outputs, **attributes)  # type: ignore[attr-defined]


_PRIMITIVES = converting.primitives(_look_up) | {
    requests.offer_padded: _offer_request,
    onnx_nodes.node: _node,
}
_TARGET = targets.Target(exporting=True, keeps_state=False, engines=("onnx",), primitives=_PRIMITIVES)


def _written(path: Path) -> set[Path]:
    try:
        graph = needed("onnx", "onnx").ModelProto.FromString(path.read_bytes()).graph
    except needed("google.protobuf.message", "onnx").DecodeError:
        return set()
    return {path} if graph.doc_string == onnx_graph.MARK else set()


KIND = atomic.Kind("an ONNX model", False, _written)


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

    batches = trials.batches(signatures)
    with refusals.during("in ONNX Runtime"):
        session = runtime.InferenceSession(str(draft), options, ["CPUExecutionProvider"])
        verification.check(signatures, [(signature, run)], batches)
        if not int8:
            return
        size = draft.stat().st_size
        onnx_weights.round_to_int8(model)
        onnx.save(model, draft, format="protobuf")
        session = runtime.InferenceSession(str(draft), options, ["CPUExecutionProvider"])
    quantizing.judge(signatures, (signature, run), batches, (size, draft.stat().st_size))
