"""The data pipeline alone."""

import json
import sys
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

import varseq_tf as vs
from benchmarks import contenders, corpora, memory, timing
from benchmarks.results import Table, Target, column
from benchmarks.workloads import BILSTM, EMBED


def _real_share(dataset: tf.data.Dataset) -> float:
    lengths = [batch.row_lengths().numpy() for batch in dataset]
    return 100 * sum(map(np.sum, lengths)) / sum(len(own) * own.max() for own in lengths)


def padding() -> Iterator[Table]:
    rows: list[dict[str, str | float]] = []
    for name, lengths in {
        "log-normal": BILSTM.but(rows=20_000).lengths,
        "EWT sentences": corpora.sentence_lengths(),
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
        "Padding", "Real steps as a percentage of rows x longest row, with `max_tokens=2048`.", rows, [target]
    )


def conversion() -> Iterator[Table]:
    rows: list[dict[str, str | float]] = []
    for count, features in [(2_000, 100), (20_000, 10), (200_000, 1)]:
        items = EMBED.but(rows=count, features=features).data()
        times = timing.race(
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
    yield Table("Conversion", "10 million float32 values.", rows, [target])


def delivery() -> Iterator[Table]:
    dataset = vs.data.batches(EMBED.but(rows=EMBED.rows * 200).data(), batch_size=EMBED.rows, shuffle=True)
    drain = tf.function(
        lambda: dataset.reduce(0, lambda steps, x: steps + tf.shape(x.values)[0]), autograph=False
    )
    times = timing.race(
        {
            "in a graph": drain,
            "in a Python loop": lambda: sum(1 for _ in dataset),
            "step": contenders.ours(EMBED),
        }
    )
    step = times.pop("step")
    rows: list[dict[str, str | float]] = [
        {
            "read": name,
            "ms a batch": total / len(dataset),
            "ms a training step": step,
            "ratio": step * len(dataset) / total,
        }
        for name, total in times.items()
    ]
    target = Target("batches delivered against batches consumed, worst", min(column(rows, "ratio")), 5)
    yield Table("Delivery", "A shuffled epoch of `vs.data.batches` in the shape of `embed`.", rows, [target])


def _set_up(count: int) -> list[float]:
    items = EMBED.but(rows=count, features=4).data()
    next(iter(vs.data.batches(items[:100], shuffle=True)))
    before, start = memory.reset_peak(), time.perf_counter()
    next(iter(vs.data.batches(items, shuffle=True)))
    return [1e6 * (time.perf_counter() - start) / count, (memory.resident("VmHWM") - before) / count]


def set_up() -> Iterator[Table]:
    small, large = (memory.in_new_process(__name__, count) for count in (100_000, 1_000_000))
    yield Table(
        "Set-up",
        "From a list of arrays (1-100 steps, 4 features) to the first shuffled batch, for each sequence.",
        [
            {"sequences": name, "microseconds": a, "peak bytes": b}
            for name, (a, b) in [("100,000", small), ("1,000,000", large)]
        ],
        [
            Target(
                "set-up: growth of time or memory for each sequence",
                max(np.divide(large, small)),
                1.5,
                at_most=True,
            )
        ],
    )


if __name__ == "__main__":
    print(json.dumps(_set_up(int(sys.argv[1]))))
