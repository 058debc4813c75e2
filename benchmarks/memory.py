"""Resident memory of a training step, each case in a fresh process. Reads Linux's /proc."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

import varseq_tf as vs
from benchmarks.results import Table, Target
from benchmarks.scale import Scale

T = TypeVar("T")


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def in_new_process(scale: Scale, function: Callable[..., T], *arguments: object) -> T:
    """So that memory which was freed earlier cannot hide what the function takes."""
    if scale.quick:  # Each process would have to import TensorFlow again.
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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


def _peak(case: str, lengths: list[int]) -> float:
    step, x = _step(**_CASES[case]), _batch(lengths)
    before = reset_peak()
    step(x)
    return (resident("VmHWM") - before) / 4 / sum(lengths)


def _growth(counts: tuple[int, int]) -> float:
    step, random, sizes = _step(), np.random.default_rng(0), []
    for count in counts:
        for _ in range(count):
            step(_batch(random.integers(0, 60, random.integers(1, 48))))
        sizes.append(resident())
    return (sizes[1] - sizes[0]) / 2**20


def memory(scale: Scale) -> Iterator[Table]:
    lengths = scale.choose([490] * 2000 + [20_000], [5, 20])
    x, steps = _batch(lengths), {case: _step(**options) for case, options in _CASES.items()}
    times = scale.race({case: lambda step=step: step(x) for case, step in steps.items()})
    floats = {case: in_new_process(scale, _peak, case, lengths) for case in _CASES}
    growth = in_new_process(scale, _growth, scale.choose((1000, 10_000), (1, 2)))
    yield Table(
        "Memory",
        "One training step of LSTM(30) on 2,000 rows of 490 steps and one of 20,000, with 100 features. The "
        "table gives the peak of extra resident memory, counted in float32 numbers and divided by the steps "
        "in the batch. Over 10,000 batches of changing shapes, after 1,000 to warm up, resident memory "
        f"changed by {growth:+.1f} MiB.",
        [{"case": case, "numbers kept for each step": floats[case], "ms": times[case]} for case in _CASES],
        [
            Target("numbers kept for each step", floats["default"], 360, True, ""),
            Target("the same with `recompute`", max(list(floats.values())[1:]), 45, True, ""),
            Target("time with `recompute`", times["recompute"] / times["default"], 1.6, True),
        ],
    )
