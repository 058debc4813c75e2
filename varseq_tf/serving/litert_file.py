"""Writes a LiteRT file for one row at a time, and checks it in LiteRT's interpreter."""

import re
from pathlib import Path

import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf.batching import tracing
from varseq_tf.serving import atomic, one_row, quantizing, trials, verification
from varseq_tf.serving.refusals import Refusals, needed
from varseq_tf.serving.saved_model.writing import holder
from varseq_tf.serving.signatures import Signatures

_TARGET = targets.Target(exporting=True, keeps_state=False, one_row=True, primitives=one_row.PRIMITIVES)


def _written(path: Path) -> set[Path]:
    """The exports of every release are known by the names in their signature."""
    interpreters = needed("ai_edge_litert.interpreter", "litert")
    found = tracing.attempt(
        lambda: interpreters.Interpreter(model_content=path.read_bytes()).get_signature_list()
    )
    if isinstance(found, Exception) or list(found) != ["serving_default"]:
        return set()
    names = [name for side in found["serving_default"].values() for name in side]
    is_ours = all(re.fullmatch(r"(\w+_)?(sequences|inputs|outputs)|state_\d+", name) for name in names)
    return {path} if is_ours else set()


KIND = atomic.Kind("a LiteRT model", False, _written)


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

    rows = trials.single_rows(signatures)
    with refusals.during("in LiteRT"):
        runner = interpreters.Interpreter(model_content=draft.read_bytes()).get_signature_runner()
        verification.check(signatures, [(signature, run)], rows)
        if not int8:
            return
        size, converter = draft.stat().st_size, tf.lite.TFLiteConverter.from_saved_model(between)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        draft.write_bytes(converter.convert())
        runner = interpreters.Interpreter(model_content=draft.read_bytes()).get_signature_runner()
    quantizing.judge(signatures, (signature, run), rows, (size, draft.stat().st_size))
