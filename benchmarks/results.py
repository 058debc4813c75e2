"""What a part of the benchmark hands to the report, and the file that keeps the latest figures."""

import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

STORE = Path(__file__).with_name("results.json")

Row = dict[str, str | float]  # The first entry names the row.


class Target(NamedTuple):
    """An aim of the project. It is printed, and is not part of the page."""

    what: str
    value: float
    bound: float
    at_most: bool = False
    unit: str = "x"

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


class Table(NamedTuple):
    """One section of the page. With no rows, `method` is the section's whole body, in Markdown."""

    title: str
    method: str
    rows: Sequence[Row] = ()
    targets: Sequence[Target] = ()


class Measured(NamedTuple):
    """One run of one part."""

    chapter: str
    machine: str
    tables: list[Table]


def column(rows: Iterable[Row], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def geometric_mean(rows: Iterable[Row], name: str) -> float:
    return statistics.geometric_mean(column(rows, name))


def tables_of(parts: dict[str, Measured]) -> list[Table]:
    return [table for part in parts.values() for table in part.tables]


def load(path: Path = STORE) -> dict[str, Measured]:
    return {
        name: Measured(part["chapter"], part["machine"], [Table(**table) for table in part["tables"]])
        for name, part in json.loads(path.read_text("utf-8")).items()
    }


def save(parts: dict[str, Measured], path: Path) -> None:
    def plain(table: Table) -> dict[str, object]:
        return {"title": table.title, "method": table.method, "rows": table.rows}

    content = {
        name: {**part._asdict(), "tables": list(map(plain, part.tables))} for name, part in parts.items()
    }
    path.write_text(json.dumps(content, indent=1) + "\n", "utf-8")
