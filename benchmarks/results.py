"""What a section of the benchmark hands to the report."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple


class Target(NamedTuple):
    what: str
    value: float
    bound: float
    at_most: bool = False
    unit: str = "x"

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


class Table(NamedTuple):
    title: str
    method: str
    rows: list[dict[str, str | float]]
    targets: list[Target]


def column(rows: Iterable[dict[str, str | float]], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def geometric_mean(rows: Iterable[dict[str, str | float]], name: str) -> float:
    return statistics.geometric_mean(column(rows, name))
