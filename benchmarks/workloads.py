"""The shapes that are measured."""

import dataclasses
from collections.abc import Callable

import numpy as np

Lengths = Callable[[np.random.Generator, int], np.ndarray]


def uniform(low: int, high: int) -> Lengths:
    return lambda random, rows: random.integers(low, high + 1, rows)


def lognormal(mean: float, sigma: float, high: int) -> Lengths:
    return lambda random, rows: np.clip(random.lognormal(mean, sigma, rows), 1, high).astype(int)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    features: int
    units: int
    layers: int
    bidirectional: bool
    draw_lengths: Lengths
    cell: str = "LSTM"
    training: bool = True

    @property
    def lengths(self) -> np.ndarray:
        return self.draw_lengths(np.random.default_rng(0), self.rows)

    def data(self) -> list[np.ndarray]:
        random = np.random.default_rng(1)
        return [random.standard_normal((n, self.features), np.float32) for n in self.lengths]

    def but(self, **changes: object) -> "Workload":
        return dataclasses.replace(self, **changes)

    def equal(self) -> "Workload":
        mean = round(self.lengths.mean())
        return self.but(draw_lengths=uniform(mean, mean))

    def flop(self) -> float:
        """Of an LSTM's training step, which needs no input gradient for its first layer."""
        directions = 1 + self.bidirectional
        inputs = [self.features] + [directions * self.units] * (self.layers - 1)
        per_step = (
            sum(24 * self.units * (size + self.units) for size in inputs) - 8 * self.units * self.features
        )
        return float(per_step * directions * self.lengths.sum())


EMBED = Workload("embed", 64, 100, 30, 1, False, uniform(1, 100))
SIGNAL = Workload("signal", 8, 2, 32, 2, False, uniform(400, 2499))
BILSTM = Workload("bilstm", 32, 64, 128, 2, True, lognormal(3.6, 0.8, 400))
TAGGER = Workload("tagger", 64, 100, 100, 1, True, lognormal(2.3, 0.8, 80))
STANDARD = [EMBED, SIGNAL, BILSTM, TAGGER]
WIDE = Workload("24 x 200 -> 384", 24, 200, 384, 1, False, uniform(40, 40))

OTHERS = [
    Workload(f"{rows} x {features} -> {units}", rows, features, units, 1, False, uniform(low, high))
    for rows, features, units, low, high in [
        (1, 8, 7, 50, 50),
        (1, 32, 64, 200, 200),
        (1, 128, 512, 100, 100),
        (4, 64, 256, 20, 120),
        (16, 5, 13, 5, 60),
        (32, 256, 512, 10, 80),
        (100, 33, 77, 1, 50),
        (400, 16, 19, 1, 40),
        (256, 128, 256, 5, 40),
    ]
]
