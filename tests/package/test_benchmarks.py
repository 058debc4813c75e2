"""The benchmark's arithmetic and its page. `make bench-quick` runs the measurements themselves."""

import importlib
import os

import pytest
from helpers import ROOT


@pytest.fixture
def load(monkeypatch):
    """The benchmark is not installed with the package."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_the_page_is_that_of_the_saved_figures(load):
    """`python -m benchmarks --page` writes it."""
    assert (ROOT / "docs" / "performance.md").read_text("utf-8") == load("report").page(
        load("results").load()
    )


def test_each_job_of_the_summary_has_a_table(load):
    results = load("results")
    tables = {table.title: table for table in results.tables_of(results.load())}
    for job in load("summary").JOBS:
        assert set(job.cases) <= {next(iter(row.values())) for row in tables[job.table].rows}
        assert job.ours in tables[job.table].rows[0]


def test_the_summary_takes_each_library_at_its_best(load):
    rows = [
        {
            "workload": "a",
            "varseq_tf": 1.0,
            "PyTorch padded": 18.0,
            "PyTorch packed": 30.0,
            "Keras": "not run",
        },
        {"workload": "b", "varseq_tf": 4.0, "PyTorch padded": 9.0, "PyTorch packed": 2.0, "Keras": 20.0},
    ]
    summary, tables = load("summary"), [load("results").Table("GRU training, ragged", "", rows)]
    link = "[A GRU training step, uneven rows](#gru-training-ragged)"
    assert summary.speed_ups(tables) == [{"job": link, "against PyTorch": "3.0", "against Keras": "5.0"}]
    assert summary.slower_cases(tables) == [{"job": link, "slower than": "PyTorch", "in the cases": "`b`"}]


def test_one_part_is_rewritten_and_the_others_keep_their_figures(load, tmp_path):
    results = load("results")
    before = results.load()
    table = results.Table("Set-up", "Any *Markdown*.", targets=[results.Target("an aim", 1, 2)])
    fresh = {"set_up": results.Measured("The data pipeline", "another machine", [table])}
    load("report").write(fresh, list(before), tmp_path / "results.json", tmp_path)

    after, page = results.load(tmp_path / "results.json"), (tmp_path / "performance.md").read_text("utf-8")
    assert list(after) == list(before) and [name for name in before if after[name] != before[name]] == [
        "set_up"
    ]
    assert "Any *Markdown*.\n\nMeasured by `python -m benchmarks set_up`, on another machine." in page
    assert "an aim" not in page and not (tmp_path / "performance.png").exists()


def test_the_readme_quotes_the_summary(load):
    results = load("results")
    summary = load("summary").speed_ups(results.tables_of(results.load()))
    figures = {row["job"][1:].partition("]")[0]: row["against PyTorch"] for row in summary}
    section = (ROOT / "README.md").read_text("utf-8").partition("## Speed")[2].partition("\n## ")[0]
    quoted = dict(line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| "))
    del quoted["Job"]
    assert quoted and quoted.items() <= figures.items()


def test_a_race_gives_the_median_in_milliseconds_without_the_first_call(load, monkeypatch):
    timing, clock, durations = load("timing"), [0.0], iter([60.0, 0.002, 0.009, 0.003])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def run():
        clock[0] += next(durations)

    monkeypatch.setattr(timing.time, "sleep", lambda _: None)
    assert timing.race({"a": run}, seconds=0.001, rounds=3) == {"a": pytest.approx(3)}


def test_memory_is_measured_in_a_process_of_its_own(load):
    assert load("memory").in_new_process(load("scale").Scale(quick=False), os.getpid) != os.getpid()
