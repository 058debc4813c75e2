"""Our export against a stock masked Keras export."""

import tempfile
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

import varseq_tf as vs
from benchmarks import contenders, timing
from benchmarks.results import Table, Target, column, geometric_mean
from benchmarks.workloads import STANDARD, Workload


def _times(ours: Any, stock: Any, workload: Workload) -> dict[str, str | float]:
    padded, lengths = vs.ragged(workload.data()).to_tensor(), tf.constant(workload.lengths, tf.int64)
    times = timing.race(
        {
            "varseq_tf": lambda: ours.signatures["serving_default"](sequences=padded, lengths=lengths),
            "Keras": lambda: stock.signatures["serving_default"](sequences=padded),
        }
    )
    return {"workload": workload.name, **times, "ratio": times["Keras"] / times["varseq_tf"]}


def serving() -> Iterator[Table]:
    batches, singles = [], []
    for workload in STANDARD:
        inputs = keras.Input((None, workload.features), name="sequences")
        layers = map(contenders.repair_masking, contenders.stack(keras.layers, workload, use_cudnn=False))
        with tempfile.TemporaryDirectory() as folder:
            keras.Sequential([inputs, keras.layers.Masking(), *layers]).export(
                f"{folder}/stock", verbose=False
            )
            vs.export(contenders.our_model(workload), f"{folder}/ours")
            loaded = [tf.saved_model.load(f"{folder}/{name}") for name in ("ours", "stock")]
        batches.append(_times(*loaded, workload))
        singles.append(_times(*loaded, workload.equal().but(rows=1)))
    method = "`serving_default` of each SavedModel, loaded and called in Python."
    yield Table(
        "Exports", method, batches, [Target("export, geometric mean", geometric_mean(batches, "ratio"), 2)]
    )
    yield Table(
        "Exports, one row", "", singles, [Target("export, one row, worst", min(column(singles, "ratio")), 1)]
    )
