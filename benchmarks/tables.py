"""Tables, Arrow columns, Parquet files and forecasting windows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import varseq_tf as vs
from benchmarks import memory
from benchmarks.results import Row, Table, Target, column
from benchmarks.scale import Scale
from benchmarks.timing import Run
from benchmarks.workloads import EMBED


def _table(count: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    ids = random.integers(count // 50, size=count)
    numbers = {name: random.normal(size=count) for name in "abcd"}
    numbers["a"][random.random(count) < 0.2] = np.nan
    times = pd.to_datetime(1_700_000_000 + random.permutation(count), unit="s")
    wards = pd.Categorical.from_codes(random.integers(3, size=count), ["x", "y", "z"])
    return pd.DataFrame({"id": ids, "time": times, **numbers, "ward": wards, "age": ids % 90})


def _table_jobs(frame: pd.DataFrame) -> dict[str, Run]:
    def read() -> vs.data.frames.FrameData:
        columns = {
            "feature_columns": list("abcd"),
            "categorical_columns": ["ward"],
            "static_columns": ["age"],
        }
        return vs.data.from_frame(
            frame, id_column="id", time_column="time", **columns, time_gap=True, missing="carry"
        )

    data = read()
    predictions = data.x["features"][:, :, :1]
    return {
        "from_frame": read,
        "align": lambda: data.align(predictions),
        "pandas sort_values": lambda: frame.sort_values(["id", "time"]),
    }


def tables(scale: Scale) -> Iterator[Table]:
    counts = scale.choose((1_000_000, 10_000_000), (100, 200))
    jobs = {count: _table_jobs(_table(count)) for count in counts}
    times = scale.race({f"{name} {count}": run for count in counts for name, run in jobs[count].items()})
    rows: list[Row] = []
    for name in jobs[counts[0]]:
        each = {f"{count:,} rows": 1e6 * times[f"{name} {count}"] / count for count in counts}
        small, large = each.values()
        rows.append({"job": name, **each, "growth": large / small})
    growth = max(column(rows[:2], "growth"))
    yield Table(
        "Tables",
        "Nanoseconds for each row of a shuffled table with 50 rows for each id. It has datetimes, four "
        "features, missing values, a category and a static column. A growth of 1 is linear. Sorting the same "
        "table in pandas shows what a table that outgrows the cache costs on this machine.",
        rows,
        [Target("`from_frame` and `align`: growth of the time for each row", growth, 1.5, at_most=True)],
    )


def _as_arrow(items: list[np.ndarray], chunks: int = 1) -> pa.ChunkedArray:
    values = np.concatenate(items)
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    whole = pa.ListArray.from_arrays(np.cumsum([0, *map(len, items)]), vectors)
    size = -(-len(items) // chunks)
    return pa.chunked_array([whole[start : start + size] for start in range(0, len(items), size)])


def arrow(scale: Scale) -> Iterator[Table]:
    rows: list[Row] = []
    for count, features in scale.choose([(2_000, 100), (20_000, 10), (200_000, 1)], [(20, 10)]):
        items = EMBED.but(rows=count, features=features).data()
        fixed = _as_arrow(items, chunks=10)
        plain = fixed.cast(pa.large_list(pa.list_(pa.float32())))
        times = scale.race(
            {
                "fixed-size vectors": lambda x=fixed: vs.ragged(x),
                "plain lists": lambda x=plain: vs.ragged(x),
                "np.concatenate": lambda x=items: np.concatenate(x),
            }
        )
        cost = max(times["fixed-size vectors"], times["plain lists"]) / times["np.concatenate"]
        rows.append({"items": f"{count:,} of {features} features", **times, "cost": cost})
    yield Table(
        "Arrow columns",
        "`vs.ragged` on a column of 10 million float32 values in ten chunks. Each step is a fixed-size list "
        "or a plain one. The cost is our slower time over NumPy's, which joins the same rows as arrays.",
        rows,
        [Target("an Arrow column against `np.concatenate`, worst", max(column(rows, "cost")), 3, True)],
    )


def _read_parquet(path: Path) -> float:
    def pieces() -> Iterator[tf.RaggedTensor]:
        file = pq.ParquetFile(path)
        for index in range(file.num_row_groups):
            yield vs.ragged(file.read_row_group(index)["signal"])

    spec = tf.RaggedTensorSpec([None, None, EMBED.features], ragged_rank=1)
    stream = tf.data.Dataset.from_generator(pieces, output_signature=spec).unbatch().shuffle(1000)
    before = memory.reset_peak()
    for _ in vs.data.bucket_by_sequence_length(stream, batch_size=32):
        pass
    return (memory.resident("VmHWM") - before) / 2**20


def _read_windows(count: int, steps: int) -> float:
    series = list(np.random.default_rng(0).standard_normal((count, 2 * 1000, 8), np.float32))
    list(vs.data.windows(series[:1], steps=1000, stride=1000, shuffle=True))
    before = memory.reset_peak()
    for _ in vs.data.windows(series, steps=steps, min_steps=1, shuffle=True).take(count):
        pass
    return (memory.resident("VmHWM") - before) / 2**20


def bounded(scale: Scale) -> Iterator[Table]:
    rows: list[Row] = []
    group = pa.table({"signal": _as_arrow(EMBED.but(rows=scale.choose(500, 5)).data())})
    with tempfile.TemporaryDirectory() as folder:
        for count in scale.choose((20, 200), (1,)):
            with pq.ParquetWriter(path := Path(folder, "file"), group.schema, use_dictionary=False) as file:
                for _ in range(count):
                    file.write_table(group)
            peak = memory.in_new_process(scale, _read_parquet, path)
            rows.append({"job": "a Parquet file", "data": count * group.nbytes / 2**20, "peak": peak})
    count = scale.choose(1000, 2)
    for steps in scale.choose((10, 1000), (10,)):
        peak = memory.in_new_process(scale, _read_windows, count, steps)
        rows.append({"job": f"windows of {steps} steps", "data": count * 2000 * 8 * 4 / 2**20, "peak": peak})
    yield Table(
        "Memory for files and windows",
        "The size of the data and the peak of extra resident memory, in MiB. The Parquet file has row groups "
        "of 500 sequences, and is read once through a shuffle of 1,000 and `bucket_by_sequence_length`. The "
        "windows are the first 1,000 shuffled batches over 1,000 series, and their peak includes one copy of "
        "the series.",
        rows,
    )
