"""The measure of what `quantize="int8"` costs, in any format."""

import collections
import difflib
import sys
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from varseq_tf.serving import verification
from varseq_tf.serving.signatures import Signature, Signatures
from varseq_tf.serving.trials import Trial

_BROKEN = 0.3  # Rounding to 8 bits usually gives a thirtieth of this.


def judge(
    signatures: Signatures,
    served: tuple[Signature, verification.Runtime],
    trials: Sequence[Trial],
    sizes: tuple[int, int],
) -> None:
    """Reports the error on the first trial with outputs, and raises if too great. `sizes` are in bytes."""
    pairs = collections.defaultdict(list)
    trial = next((trial for trial in trials if all(map(tf.size, tf.nest.flatten(trial.outputs)))), trials[0])
    for reply, expect in verification.replies(signatures, *served, trial):
        for name, expected in expect(trial.outputs).items():
            if name.endswith("outputs"):
                pairs[name].append((np.ravel(reply[name]), np.ravel(expected)))
    errors = {name: _error(*map(np.concatenate, zip(*own, strict=True))) for name, own in pairs.items()}
    measured = ", ".join(f"`{name}` is off by {error:.2%}" for name, error in errors.items())
    rows = "made-up rows" if signatures.example is None else "the rows that were tried"
    if not all(own <= _BROKEN for own in errors.values()):
        raise verification.Failure(
            f"With weights in 8 bits the model is broken: on {rows} {measured}. A few weights may be "
            "far larger than the others. Leave `quantize` out."
        )
    sys.stdout.write(
        f"With weights in 8 bits the file has {sizes[1] / sizes[0]:.0%} of its size. The error on "
        f"{rows}: {measured}. Check its accuracy on your own data.\n"
    )


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    """For labels, the share that differ. For other numbers, the error's root mean square over theirs."""
    if np.array_equal(expected, np.round(expected.astype(float))) and np.array_equal(
        got, np.round(got.astype(float))
    ):
        if got.shape == expected.shape:
            return float(np.sum(got != expected) / max(np.count_nonzero(got) + np.count_nonzero(expected), 1))
        return 1 - difflib.SequenceMatcher(None, got.tolist(), expected.tolist(), autojunk=False).ratio()
    if got.shape != expected.shape:
        return 1.0
    return float(np.linalg.norm(got - expected.astype(float)) / max(float(np.linalg.norm(expected)), 1e-30))
