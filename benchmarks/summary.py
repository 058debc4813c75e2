"""The two tables that open the page, worked out from the times further down."""

import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.results import Row, Table


class Job(NamedTuple):
    """Some times of ours, to be set against those of the other libraries in the same rows."""

    name: str
    table: str  # its title
    ours: str = "varseq_tf"  # the column with our times
    cases: tuple[str, ...] = ()  # all the rows, if none is named
    headline: bool = True  # The other jobs are listed only where we are slower.


DATA_SETS = ("JapaneseVowels", "PLAID", "names", "EWT tagger")
JOBS = [
    Job("An epoch of `fit` on real data", "An epoch of `fit`", cases=DATA_SETS),
    Job("`predict` on a batch", "`predict` on a batch"),
    Job("`predict` on one row", "`predict` on one row"),
    Job("An eager training step", "An eager training step"),
    Job("An LSTM training step, uneven rows", "LSTM training, ragged"),
    Job("An LSTM training step, equal rows", "LSTM training, equal lengths"),
    Job("An LSTM training step, other shapes", "LSTM training, other shapes", headline=False),
    Job("A GRU training step, uneven rows", "GRU training, ragged"),
    Job("An LSTM in a `tf.function`, a batch", "LSTM inference, ragged", headline=False),
    Job("An LSTM in a `tf.function`, one row", "LSTM inference, one row", headline=False),
    Job("A training step with attention or CTC", "Attention and speech"),
    Job("An LSTM training step in bfloat16", "LSTM training in bfloat16"),
    Job("An epoch of a Transformer or of convolutions", "An epoch with attention or convolution"),
    Job("`predict` with a Transformer or convolutions", "`predict` with attention or convolution"),
    Job("A training step of a public model", "Public models"),
    Job("Generating tokens", "Generating"),
    Job("A Mamba training step", "Mamba"),
    Job("A native SavedModel, a batch", "Exports", "native"),
    Job("A portable SavedModel, a batch", "Exports", "portable"),
    Job("An ONNX export, a batch", "Exports", "ONNX"),
    Job("A native SavedModel, one row", "Exports, one row", "native"),
    Job("A portable SavedModel, one row", "Exports, one row", "portable"),
    Job("An ONNX export, one row", "Exports, one row", "ONNX"),
]


def speed_ups(tables: list[Table]) -> list[Row]:
    rows: list[Row] = []
    for job, table in _jobs(tables):
        gains = {library: _gains(job, table, library).values() for library in ("PyTorch", "Keras")}
        if job.headline and any(gains.values()):
            means = {
                f"against {library}": _figure(statistics.geometric_mean(own)) if own else "not run"
                for library, own in gains.items()
            }
            rows.append({"job": _link(job), **means})
    return rows


def slower_cases(tables: list[Table]) -> list[Row]:
    rows: list[Row] = []
    for job, table in _jobs(tables):
        for library in ("PyTorch", "Keras", "ONNX Runtime"):
            if cases := [f"`{case}`" for case, gain in _gains(job, table, library).items() if gain < 1]:
                rows.append({"job": _link(job), "slower than": library, "in the cases": ", ".join(cases)})
    return rows


def _jobs(tables: list[Table]) -> Iterator[tuple[Job, Table]]:
    return ((job, table) for job in JOBS for table in tables if table.title == job.table)


def _gains(job: Job, table: Table, library: str) -> dict[str, float]:
    """For each case in which the library ran: its best time over ours."""
    gains = {}
    for row in table.rows:
        case = str(next(iter(row.values())))
        times = [time for name, time in row.items() if name.startswith(library) and not isinstance(time, str)]
        if times and (not job.cases or case in job.cases):
            gains[case] = min(times) / float(row[job.ours])
    return gains


def _figure(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.1 else 1 if ratio < 10 else 0}f}"


def _link(job: Job) -> str:
    anchor = re.sub(r"[^\w -]", "", job.table).lower().replace(" ", "-")
    return f"[{job.name}](#{anchor})"
