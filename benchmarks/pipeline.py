"""The data pipeline alone."""

import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

import varseq_tf as vs
from benchmarks import contenders, corpora, memory
from benchmarks.results import Row, Table, Target, column
from benchmarks.scale import Scale
from benchmarks.workloads import BILSTM, EMBED


def _real_share(dataset: tf.data.Dataset) -> float:
    lengths = [batch.row_lengths().numpy() for batch in dataset]
    return 100 * sum(map(np.sum, lengths)) / sum(len(own) * own.max() for own in lengths)


def padding(scale: Scale) -> Iterator[Table]:
    rows: list[Row] = []
    for name, lengths in {
        "log-normal": BILSTM.but(rows=scale.choose(20_000, 50)).lengths,
        "EWT sentences": None if scale.quick else corpora.sentence_lengths(),
    }.items():
        if lengths is not None:
            x = vs.ragged([np.zeros(n) for n in lengths])
            stream = vs.data.bucket_by_sequence_length(tf.data.Dataset.from_tensor_slices(x), max_tokens=2048)
            batches = vs.data.batches(x, max_tokens=2048, shuffle=True, seed=0)
            rows.append(
                {
                    "lengths": name,
                    "batches": _real_share(batches),
                    "bucket_by_sequence_length": _real_share(stream),
                }
            )
    worst = min(column(rows, "batches") + column(rows, "bucket_by_sequence_length"))
    target = Target("real steps with `max_tokens`, worst", worst, 90, unit="%")
    yield Table(
        "Padding",
        "How full the batches would be if they were padded: their real steps as a percentage of rows x "
        "longest row, with `max_tokens=2048`.",
        rows,
        [target],
    )


def conversion(scale: Scale) -> Iterator[Table]:
    rows: list[Row] = []
    for count, features in scale.choose([(2_000, 100), (20_000, 10), (200_000, 1)], [(20, 10)]):
        items = EMBED.but(rows=count, features=features).data()
        times = scale.race(
            {"vs.ragged": lambda x=items: vs.ragged(x), "np.concatenate": lambda x=items: np.concatenate(x)}
        )
        rows.append(
            {
                "items": f"{count:,} of {features} features",
                **times,
                "cost": times["vs.ragged"] / times["np.concatenate"],
            }
        )
    target = Target("`vs.ragged` against `np.concatenate`, worst", max(column(rows, "cost")), 3, at_most=True)
    yield Table(
        "Conversion",
        "From a list of arrays to one tensor of 10 million float32 values. The cost is our time over "
        "NumPy's.",
        rows,
        [target],
    )


def reading(scale: Scale) -> Iterator[Table]:
    workload = scale.workload(EMBED)
    items = workload.but(rows=workload.rows * scale.choose(200, 2)).data()
    dataset = vs.data.batches(items, batch_size=workload.rows, shuffle=True)
    drain = tf.function(
        lambda: dataset.reduce(0, lambda steps, x: steps + tf.shape(x.values)[0]), autograph=False
    )
    times = scale.race(
        {
            "in a graph": drain,
            "in a Python loop": lambda: sum(1 for _ in dataset),
            "step": contenders.ours(workload),
        }
    )
    step = times.pop("step")
    rows: list[Row] = [
        {
            "read": name,
            "ms for a batch": total / len(dataset),
            "ms for a training step": step,
            "ratio": step * len(dataset) / total,
        }
        for name, total in times.items()
    ]
    target = Target("reading a batch against training on it, worst", min(column(rows, "ratio")), 5)
    yield Table(
        "Reading batches",
        "A shuffled epoch of `vs.data.batches` in the shape of `embed`. The ratio is the time to train on "
        "a batch over the time to read it.",
        rows,
        [target],
    )


def _set_up(count: int) -> list[float]:
    items = EMBED.but(rows=count, features=4).data()
    next(iter(vs.data.batches(items[:100], shuffle=True)))
    before, start = memory.reset_peak(), time.perf_counter()
    next(iter(vs.data.batches(items, shuffle=True)))
    return [1e6 * (time.perf_counter() - start) / count, (memory.resident("VmHWM") - before) / count]


def set_up(scale: Scale) -> Iterator[Table]:
    counts = scale.choose((100_000, 1_000_000), (100, 200))
    rows: list[Row] = []
    for count in counts:
        microseconds, size = memory.in_new_process(scale, _set_up, count)
        rows.append({"sequences": f"{count:,}", "microseconds": microseconds, "peak bytes": size})
    # A tiny run may take no new memory at all.
    growth = max(
        float(rows[1][name]) / (float(rows[0][name]) or 1) for name in ("microseconds", "peak bytes")
    )
    yield Table(
        "Set-up",
        "From a list of arrays (1-100 steps, 4 features) to the first shuffled batch. Time and memory are "
        "divided by the number of sequences.",
        rows,
        [Target("set-up: growth of time or memory for each sequence", growth, 1.5, at_most=True)],
    )
