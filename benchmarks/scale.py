"""How much work a run does: the real benchmark, or the least that goes through its code."""

import dataclasses
from typing import TypeVar

from benchmarks import timing
from benchmarks.timing import Run
from benchmarks.workloads import STANDARD, Workload, uniform

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Scale:
    quick: bool

    def choose(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def workload(self, full: Workload) -> Workload:
        tiny = full.but(
            rows=3, features=4, units=4, layers=1, bidirectional=False, draw_lengths=uniform(2, 5)
        )
        return self.choose(full, tiny)

    def workloads(self, full: list[Workload] = STANDARD) -> list[Workload]:
        return self.choose(full, [self.workload(full[0])])

    def race(self, contenders: dict[str, Run], rounds: int = 10, least_rounds: int = 3) -> dict[str, float]:
        """The median milliseconds of each."""
        if self.quick:
            return timing.race(contenders, seconds=0, rounds=1)
        return timing.race(contenders, rounds=rounds, least_rounds=least_rounds)

    def best(self, contenders: dict[str, Run], count: int) -> dict[str, Run]:
        """The quickest few of one library's settings, so that the race wastes no time on the others."""
        times = self.race(contenders, rounds=1)
        return {name: contenders[name] for name in sorted(times, key=times.__getitem__)[:count]}
