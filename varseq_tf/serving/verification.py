"""Runs a finished export on a few made-up rows, and compares its replies with those of the model."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph import samples
from varseq_tf.ops import targets
from varseq_tf.ops.sequences import Batch
from varseq_tf.serving.requests import Request
from varseq_tf.serving.signatures import Signature, Signatures

Runtime = Callable[
    ..., Mapping[str, tf.Tensor | np.ndarray]
]  # from the named tensors of a request to those of its reply

# Tried in turn, since a model may need short rows for its positions, or long ones for its pooling.
_LENGTHS = ((24, 0, 3, 11), (5, 0, 2), (2, 1), (32, 24), (512, 384))


class Failure(ValueError):
    """The export does not do what the model does."""


def batches(signatures: Signatures) -> list[list[Batch]]:
    """The inputs for one batch of uneven rows, or none if the model takes nothing that we make up."""
    found = next(_usable(signatures, _LENGTHS), None)
    return [] if found is None else [found]


def single_rows(signatures: Signatures) -> list[list[Batch]]:
    return list(_usable(signatures, [(3,), (24,)])) or list(_usable(signatures, [(1,), (512,)]))


def _usable(signatures: Signatures, candidates: Sequence[Sequence[int]]) -> Iterator[list[Batch]]:
    for lengths in candidates:
        inputs = samples.draw(signatures.model, [port.spec for port in signatures.ports], lengths)
        try:
            with _in_this_process():
                outputs = keras.tree.flatten(signatures.run(inputs)[0])
        except Exception:  # Layers refuse input with errors of every type.
            continue
        if all(tf.size(own) for own in outputs):  # An empty reply would prove nothing.
            yield inputs


@contextlib.contextmanager
def _in_this_process() -> Iterator[None]:
    """Runs the model without changing its states or its random seeds."""
    with (
        warnings.catch_warnings(action="ignore"),
        keras.StatelessScope(),
        targets.using(targets.Target(keeps_state=False)),
    ):
        yield


def check(model: keras.Model, signature: Signature, trials: list[list[Batch]], runtime: Runtime) -> None:
    if not trials:
        warnings.warn(
            f"Model '{model.name}' fails on every made-up input, so its export was loaded but not run. "
            "Compare the two on real rows before you serve it.",
            stacklevel=4,
        )
    for request in map(signature.ask, trials):
        # A stream gets a second chunk, whose states are not zeros.
        for _ in range(2 if signature.states else 1):
            with _in_this_process():
                expected = signature.answer(request)
            try:
                got = runtime(**request)
            except Exception as error:  # Each runtime has errors of its own.
                raise Failure(f"The export fails on rows that the model takes: {error}") from error
            for name, tensor in expected.items():
                if problem := _difference(got[name], tensor, _tolerance(model)):
                    if np.shape(got[name]) == tensor.shape and _is_random(signature, request, name):
                        continue
                    raise Failure(
                        f"The export does not give the model's numbers: its `{name}` {problem}. Run "
                        "vs.testing.check_invariance, and look for a layer that acts differently when traced."
                    )
            request = request | {name: expected[name] for name in signature.states}


def _tolerance(model: keras.Model) -> float:
    is_half = any(own.compute_dtype in ("float16", "bfloat16") for own in keras_names.all_layers(model))
    # By default a GPU multiplies float32 with no more digits than float16 has.
    is_rounded = tf.config.experimental.tensor_float_32_execution_enabled() and tf.config.get_visible_devices(
        "GPU"
    )
    return 5e-2 if is_half or is_rounded else 1e-3


def _is_random(signature: Signature, request: Request, name: str) -> bool:
    """Whether two runs of the model differ, as with dropout that stays on."""
    with _in_this_process():
        first, *others = (signature.answer(request)[name] for _ in range(4))
    return any(_difference(own, first, 0) for own in others)


def _difference(got: tf.Tensor | np.ndarray, expected: tf.Tensor, tolerance: float) -> str | None:
    a, b = np.asarray(got), expected.numpy()
    if a.shape != b.shape:
        return f"has shape {a.shape}, not {b.shape}"
    if not expected.dtype.is_floating:
        return None if np.array_equal(a, b) else "has other values"
    scale = max(1, np.abs(b[np.isfinite(b)]).max(initial=0))
    is_close = np.allclose(a, b, 0, scale * tolerance, equal_nan=True)
    return None if is_close else f"is off by {np.abs(a - b).max():.2g}"
