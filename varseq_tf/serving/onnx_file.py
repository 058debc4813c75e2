"""Writes an ONNX file, and checks it in ONNX Runtime."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from varseq_tf.ops import targets
from varseq_tf.serving import atomic, onnx_graph, verification
from varseq_tf.serving.refusals import Refusals, needed
from varseq_tf.serving.signatures import Signature, Signatures

_TARGET = targets.Target(exporting=True, keeps_state=False, format="onnx")


def _is_onnx(path: Path) -> bool:
    try:
        return bool(needed("onnx", "onnx").ModelProto.FromString(path.read_bytes()).HasField("graph"))
    except needed("google.protobuf.message", "onnx").DecodeError:
        return False


KIND = atomic.Kind("an ONNX model", False, _is_onnx)


def write(signatures: Signatures, draft: Path, *, stream: bool) -> None:
    _, onnx, runtime = (needed(name, "onnx") for name in ("tf2onnx", "onnx", "onnxruntime"))
    refusals = Refusals(signatures.model, "ONNX")
    refusals.require_dtypes("float16", "float32", "float64")
    signature = signatures.watched_by(refusals.visit).padded(stream=stream)
    # A name can stand for only one tensor in a graph.
    renamed = {name: f"{name}_out" for name in signature.states}
    with refusals.during("in tf2onnx"):
        model = onnx_graph.convert(_with_names(signature, renamed).function(_TARGET))
    for node in onnx_graph.nodes(model.graph):
        if not onnx.defs.has(node.op_type, node.domain):
            raise refusals.lacks(node.name, node.op_type)
    onnx.save(model, draft, format="protobuf")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised, and need not be printed too.

    def run(**request: tf.Tensor) -> dict[str, np.ndarray]:
        replies = session.run(None, {name: tensor.numpy() for name, tensor in request.items()})
        reply = {output.name: own for output, own in zip(session.get_outputs(), replies, strict=True)}
        return reply | {name: reply[new] for name, new in renamed.items()}

    with refusals.during("in ONNX Runtime"):
        session = runtime.InferenceSession(str(draft), options, ["CPUExecutionProvider"])
        verification.check(
            signatures.model, signatures.padded(stream=stream), verification.batches(signatures), run
        )


def _with_names(signature: Signature, renamed: dict[str, str]) -> Signature:
    return signature._replace(
        answer=lambda request: {renamed.get(n, n): own for n, own in signature.answer(request).items()}
    )
