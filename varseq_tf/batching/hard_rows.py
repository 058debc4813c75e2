"""Made-up rows that are hard to get right, and the one rule for when two results are equal.

A run on such rows can show that something is wrong. It never shows that something is safe.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.flat.aliases import Batch, Nested

_Result = TypeVar("_Result")
# The greatest floats and whole numbers at each level. The last are past what float16 and float32 can hold.
_SIZES = ((1, 1), (10, 30), (1e3, 1e3), (1e6, 1e8))


def draw(
    spec: Any,
    lengths: Sequence[int],
    level: int = 0,
    signed: bool = False,
    *,
    ids: int = 2,
    takes_ids: bool = False,
    zeros: bool = True,
    number: int = 0,
) -> Batch:
    """A batch for a spec, with a row for each length. Level 0 is tame: small numbers above 0.

    Args:
        ids: The size of the smallest table of ids. An input that `takes_ids` stays inside it at every level.
        zeros: Whether later levels may hold zeros, which a model may take for padding.
        number: Which input it is. Equal inputs would hide a swap, and what their difference does.
    """
    random, dtype = np.random.default_rng([level + len(_SIZES) * number, *lengths]), tf.as_dtype(spec.dtype)
    nested, count = [], len(lengths)
    for depth in range(getattr(spec, "ragged_rank", 0)):
        nested.append(np.array(lengths, "int64") if depth == 0 else np.arange(1, count + 1) % 4 + 1)
        count = int(nested[-1].sum())
    shape = [count, *(max(lengths) if size is None else size for size in spec.shape[len(nested) + 1 :])]
    is_whole = takes_ids or not dtype.is_floating
    values: np.ndarray
    if takes_ids or (is_whole and not level):
        values = random.integers(min(1, ids - 1), ids, shape)
        values.flat[-1:] = ids - 1
    else:
        size = min(_SIZES[level][is_whole], dtype.max if dtype.is_integer else np.inf)
        values = size * 10 ** random.uniform(-2, 0, shape)
        values *= random.choice([-1, 1], shape) if signed and not dtype.is_unsigned else 1
        values = (values > 1 if dtype.is_bool else np.round(values)) if is_whole else values
    if signed and zeros:
        values = values * (random.random(shape) > 0.1)
    flat = tf.fill(shape, "a") if dtype == tf.string else tf.cast(values, dtype)
    return tf.RaggedTensor.from_nested_row_lengths(flat, nested, validate=False)


def fewest_ids(layers: Sequence[keras.Layer]) -> int:
    """The size of the smallest table among the layers, or 0."""
    return min((own.input_dim for own in layers if isinstance(own, keras.layers.Embedding)), default=0)


def harder(run: Callable[[int, bool], _Result], tame: _Result) -> Iterator[_Result]:
    """`run(level, signed)` at each level that the model can take, given its result at level 0.

    A result holds the tensors of all the model's calls. They must be finite, or runtimes may rightly differ.
    """

    def tensors(result: _Result) -> list[tf.Tensor]:
        return [own for own in tf.nest.flatten(result, expand_composites=True) if isinstance(own, tf.Tensor)]

    def is_usable(result: _Result | Exception) -> bool:
        return not isinstance(result, Exception) and all(
            tf.reduce_all(tf.math.is_finite(t)) for t in tensors(result) if t.dtype.is_floating
        )

    yield tame
    for level in range(1, len(_SIZES)):
        results = (tracing.attempt(run, level, signed) for signed in (True, False))
        if (result := next(filter(is_usable, results), None)) is None:
            return
        yield cast(_Result, result)
        # Where the values set the sizes, as durations do, larger ones could fill the memory.
        if sum(map(np.size, tensors(cast(_Result, result)))) > 2 * sum(map(np.size, tensors(tame))):
            return


@contextlib.contextmanager
def no_effects(values: Sequence[tuple[keras.Variable, tf.Tensor]] = ()) -> Iterator[None]:
    """Runs layers eagerly with these values as weights. Their states and seeds stay, and they do not warn."""
    with (
        tf.init_scope(),
        warnings.catch_warnings(action="ignore"),
        keras.StatelessScope(values),
        keras_names.own_call_context(),
        targets.using(targets.Target(keeps_state=False)),
    ):
        yield


def reruns(model: keras.Layer, run: Callable[[Nested], _Result], inputs: Nested) -> list[_Result]:
    """The results again, with the floats of the inputs and weights off by a hundred roundings.

    They show how far a right answer may stray. If the model is random, there are none.
    """
    random, share = np.random.default_rng(0), tolerance(model) / 100

    def nudged(tensor: tf.Tensor) -> tf.Tensor:
        if not tensor.dtype.is_floating:
            return tensor
        change = tensor * tf.cast(random.normal(0, share, tensor.shape), tensor.dtype)
        return tf.where(tensor == tf.round(tensor), tensor, tensor + change)  # It may be an id.

    with no_effects():
        first, *others = (tf.nest.flatten(run(inputs), expand_composites=True) for _ in range(4))
    if any(difference(a, b, 0) for own in others for a, b in zip(own, first, strict=True) if tf.is_tensor(a)):
        return []
    results = []
    for _ in range(4):
        with no_effects([(own, nudged(own.value)) for own in model.weights]):
            results.append(run(tf.nest.map_structure(nudged, inputs, expand_composites=True)))
    return results


def tolerance(model: keras.Layer) -> float:
    is_half = any(own.compute_dtype in ("float16", "bfloat16") for own in keras_names.all_layers(model))
    # By default a GPU multiplies float32 with no more digits than float16 has.
    is_rounded = tf.config.experimental.tensor_float_32_execution_enabled()
    return 5e-2 if is_half or (is_rounded and tf.config.get_visible_devices("GPU")) else 1e-3


def scale(values: Any) -> float:
    """The largest finite size among numbers."""
    if (array := np.asarray(values)).dtype.kind in "OSU":
        return 0.0
    sizes = np.abs(array.astype(float))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def difference(
    got: Any, expected: Any, share: float, floor: float = 0, others: Callable[[], Sequence[Any]] | None = None
) -> str | None:
    """What is wrong with `got`, or None. Floats may be off by `share` of the expected scale, plus `floor`.

    If that is not met, `others()` gives the `reruns` of `expected`, and twice their spread is allowed too.
    """
    a, b = np.asarray(got), np.asarray(expected)
    if a.shape != b.shape:
        problem: str | None = f"has shape {a.shape}, not {b.shape}"
    elif b.dtype.kind in "biuOSU":
        problem = None if np.array_equal(a, b) else "has other values"
    else:
        a, b = a.astype(float), b.astype(float)
        is_close = np.allclose(a, b, 0, share * scale(b) + floor, equal_nan=True)
        problem = None if is_close else f"differs by {np.abs(a - b).max():.3g}"
    if problem is None or others is None:
        return problem
    found = list(map(np.asarray, others()))
    if any(own.shape != b.shape for own in found) or (not found and a.shape == b.shape):
        return None
    if a.shape != b.shape or b.dtype.kind in "OSU":
        return problem
    spread = max(scale(own.astype(float) - b) for own in found)
    is_explained = spread and not difference(a.astype(float), b.astype(float), share, floor + 2 * spread)
    return None if is_explained else problem
