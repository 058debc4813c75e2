"""Resident memory of a training step, each case in a fresh process. Reads Linux's /proc."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import varseq_tf as vs
from benchmarks import timing
from benchmarks.results import Table, Target


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def in_new_process(module: str, *arguments: object) -> Any:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def _batch(lengths: Any) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_row_lengths(tf.random.normal([int(np.sum(lengths)), 100]), lengths)


def _step(**options: Any) -> Any:
    layer = vs.layers.LSTM(30, engine="native", **options)
    layer.build((None, None, 100))

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None, 100], ragged_rank=1)], autograph=False)
    def step(x: tf.RaggedTensor) -> Any:
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(layer(x, training=True))
        return tape.gradient(total, layer.trainable_weights)

    step(_batch([2, 3]))
    return step


_CASES = {
    "default": {},
    "recompute": {"recompute": True},
    "recompute with dropout": {"recompute": True, "dropout": 0.2, "recurrent_dropout": 0.2},
}
_LENGTHS = [490] * 2000 + [20_000]


def _peak(case: str) -> float:
    step, x = _step(**_CASES[case]), _batch(_LENGTHS)
    before = reset_peak()
    step(x)
    return (resident("VmHWM") - before) / 4 / sum(_LENGTHS)


def _growth() -> float:
    step, random, sizes = _step(), np.random.default_rng(0), []
    for count in (1000, 10_000):
        for _ in range(count):
            step(_batch(random.integers(0, 60, random.integers(1, 48))))
        sizes.append(resident())
    return (sizes[1] - sizes[0]) / 2**20


def memory() -> Iterator[Table]:
    x, steps = _batch(_LENGTHS), {case: _step(**options) for case, options in _CASES.items()}
    times = timing.race({case: lambda step=step: step(x) for case, step in steps.items()})
    floats = {case: in_new_process(__name__, case) for case in _CASES}
    growth = in_new_process(__name__, "growth")
    yield Table(
        "Memory",
        "Peak extra resident memory of one training step of LSTM(30) on 2,000 rows of 490 steps and one of "
        "20,000, with 100 features. Over 10,000 steps of changing shapes, after 1,000 to warm up, resident "
        f"memory changed by {growth:+.1f} MiB.",
        [{"case": case, "floats a step": floats[case], "ms": times[case]} for case in _CASES],
        [
            Target("floats a step", floats["default"], 360, True, ""),
            Target("floats a step with `recompute`", max(list(floats.values())[1:]), 45, True, ""),
            Target("time with `recompute`", times["recompute"] / times["default"], 1.6, True),
        ],
    )


if __name__ == "__main__":
    print(_growth() if sys.argv[1] == "growth" else _peak(sys.argv[1]))
