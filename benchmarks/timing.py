"""Times contenders in turns, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable

Run = Callable[[], object]


def race(
    contenders: dict[str, Run], seconds: float = 0.1, rounds: int = 10, least_rounds: int = 3
) -> dict[str, float]:
    """The median milliseconds of each. Tracing and compiling happen before the clock starts.

    In each round a contender is called until `seconds` have passed, and at least once.
    """
    for run in contenders.values():
        run()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, run in contenders.items():
            if turn >= least_rounds and sum(samples[name]) > 3 * seconds * rounds:
                continue  # Its calls are long enough to outlast a slow spell.
            time.sleep(seconds / 2)  # The last contender's threads may still be spinning.
            samples[name] += _times(run, seconds)
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def _times(run: Run, seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return times
