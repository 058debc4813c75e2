"""How the time and memory of a CTC beam search over many classes grow with the scores."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

import varseq_tf as vs
from benchmarks.memory import in_new_process, reset_peak, resident
from benchmarks.results import Row, Table, Target
from benchmarks.scale import Scale

_ROWS, _WIDTH = 2, 10
# TensorFlow's search keeps a node for each step, prefix and class of a row.
_MOST_NODES = 2 * 10**7


def _scores(steps: int, classes: int) -> np.ndarray:
    """As from a trained model: one clear class at each step, most often the blank."""
    random = np.random.default_rng(0)
    scores = random.standard_normal((_ROWS, steps, classes), "float32")
    for row in scores:
        row[np.arange(steps), random.integers(1, classes, steps) * (random.random(steps) < 0.3)] += 15
    return scores


def _ours(scores: np.ndarray) -> Callable[[], object]:
    rows = vs.ragged(list(scores))
    return lambda: vs.ctc_decode(rows, beam_width=_WIDTH)


def _tensorflows(scores: np.ndarray) -> Callable[[], object]:
    """It takes the steps first and the blank last."""
    padded = tf.constant(np.roll(scores, -1, 2).transpose(1, 0, 2))
    return lambda: tf.nn.ctc_beam_search_decoder(padded, [scores.shape[1]] * _ROWS, _WIDTH)


def _cost(
    prepare: Callable[[np.ndarray], Callable[[], object]], steps: int, classes: int
) -> tuple[float, float]:
    """The least milliseconds of three searches, and the first one's extra memory over the scores' size."""
    prepare(_scores(2, classes))()
    search, times, peaks = prepare(scores := _scores(steps, classes)), [], []
    for _ in range(3):
        before, start = reset_peak(), time.perf_counter()
        search()
        times.append(1000 * (time.perf_counter() - start))
        peaks.append(resident("VmHWM") - before)
    return min(times), peaks[0] / scores.nbytes


def decoding_growth(scale: Scale) -> Iterator[Table]:
    usual, classes = scale.choose((200, 5000), (2, 5))
    rows: list[Row] = []
    costs = [in_new_process(scale, _cost, _ours, steps, classes) for steps in (usual, 10 * usual)]
    for steps, (milliseconds, memory) in zip((usual, 10 * usual), costs, strict=True):
        fits = steps * _WIDTH * classes <= _MOST_NODES
        theirs = in_new_process(scale, _cost, _tensorflows, steps, classes) if fits else ("not run",) * 2
        rows.append(
            {
                "steps": f"{steps:,}",
                "MB of scores": 4 * _ROWS * steps * classes / 1e6,
                "ms": milliseconds,
                "extra memory / scores": memory,
                "TensorFlow, ms": theirs[0],
                "TensorFlow, extra memory / scores": theirs[1],
            }
        )
    yield Table(
        "A CTC beam over many classes",
        f"`vs.ctc_decode` with a beam of {_WIDTH}, on {_ROWS} rows of scores for 5,000 classes. Memory is "
        "the peak of extra resident memory, divided by the size of the scores. TensorFlow's is "
        "`tf.nn.ctc_beam_search_decoder`. It is not run on the long rows, where it would need many GB.",
        rows,
        [
            Target("time of a CTC beam at ten times the steps", costs[1][0] / costs[0][0], 12, True),
            Target("its extra memory over its scores", costs[1][1], 1, True),
        ],
    )
