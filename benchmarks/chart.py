"""The picture at the top of the README and of docs/performance.md."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Row, Table

# The title of each table that is drawn, and its caption.
_CAPTIONS = {
    "An epoch of `fit`": "An epoch of fit",
    "`predict` on a batch": "predict on a batch (ratio against PyTorch)",
    "LSTM training, ragged": "A bare LSTM training step",
}


def shows(tables: list[Table]) -> bool:
    return any(table.title in _CAPTIONS for table in tables)


def draw(tables: list[Table], path: Path) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    drawn = [table for table in tables if table.title in _CAPTIONS]
    heights = [len(table.rows[0]) + 1 for table in drawn]
    for part, table in zip(figure.subfigures(len(drawn), height_ratios=heights), drawn, strict=True):
        part.suptitle(f"{_CAPTIONS[table.title]}: milliseconds, less is better", fontweight="bold")
        (panels,) = part.subplots(1, len(table.rows), sharey=True, squeeze=False)
        for axes, row in zip(panels, table.rows, strict=True):
            _bars(axes, row)
        part.axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def _bars(axes: Axes, row: Row) -> None:
    name, *cells = row.items()
    times = {own: time for own, time in cells if own != "ratio" and not isinstance(time, str)}
    colours = ["#d9480f" if own == "varseq_tf" else "#adb5bd" for own in times]
    bars = axes.barh(list(times), list(times.values()), color=colours)
    axes.bar_label(bars, [f"{time:.{1 if time < 100 else 0}f}" for time in times.values()], padding=3)
    axes.set(xlim=(0, 1.35 * max(times.values())), xticks=[])
    axes.set_title(f"{name[1]}: {row['ratio']:.1f}x", fontsize=10)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
