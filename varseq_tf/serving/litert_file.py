"""Writes a LiteRT file for one row at a time, and checks it in LiteRT's interpreter."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from varseq_tf.ops import targets
from varseq_tf.serving import atomic, one_row, quantizing, verification
from varseq_tf.serving.refusals import Refusals, needed
from varseq_tf.serving.saved_model.writing import holder
from varseq_tf.serving.signatures import Signatures

_TARGET = targets.Target(exporting=True, keeps_state=False, one_row=True, primitives=one_row.PRIMITIVES)


def _is_litert(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


KIND = atomic.Kind("a LiteRT model", False, _is_litert)


def write(signatures: Signatures, draft: Path, *, stream: bool, int8: bool) -> None:
    interpreters = needed("ai_edge_litert.interpreter", "litert")
    refusals, between = Refusals(signatures.model, "LiteRT"), str(draft.with_name("saved_model"))
    refusals.require_dtypes("float32")
    for port in signatures.ports:
        if port.depth > 1:
            title = f"The input `{port.prefix}sequences`"
            raise refusals.of(title, "holds sequences of sequences, and LiteRT takes one sequence at a time")
    signature = signatures.one_row(stream=stream)
    function = signatures.function(signature, _TARGET, refusals.visit)
    with refusals.during("in TensorFlow's converter"):
        tf.saved_model.save(holder(signatures.model), between, signatures={"serving_default": function})
        draft.write_bytes(tf.lite.TFLiteConverter.from_saved_model(between).convert())

    def run(**request: tf.Tensor) -> dict[str, np.ndarray]:
        return runner(**{name: tensor.numpy() for name, tensor in request.items()})

    with refusals.during("in LiteRT"):
        runner = interpreters.Interpreter(model_content=draft.read_bytes()).get_signature_runner()
        verification.check(signatures, [(signature, run)], trials := verification.single_rows(signatures))
        if not int8:
            return
        size, converter = draft.stat().st_size, tf.lite.TFLiteConverter.from_saved_model(between)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        draft.write_bytes(converter.convert())
        runner = interpreters.Interpreter(model_content=draft.read_bytes()).get_signature_runner()
    quantizing.judge(signatures, (signature, run), trials, (size, draft.stat().st_size))
