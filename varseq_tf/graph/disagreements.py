"""Runs a user's layer on made-up rows, to refuse a way of running it. Passing here proves nothing."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf.batching import tracing, trial_runs
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch
from varseq_tf.graph import calls, opening
from varseq_tf.graph.calls import Call, Forms

_SHAPES = ((1, 3), (2, 8), (1, 40), (1, 512))  # rows and steps; the first two that the layer takes are used
_LENGTHS = (8, 12, 4)
_MANY_STEPS = 4099


def of_opening(call: Call, forms: Forms, graph: opening.Graph, training: bool | None) -> str | None:
    """Why the opened graph is not what the layer computes, if that can be seen.

    A symbolic tensor has no number of steps and is no `tf.Tensor`, so the code may have gone another way.
    """
    layer, specs = call.operation, call.specs(forms)
    many = 7 if tracing.unrolls(layer) else _MANY_STEPS
    long = opening.look(call, [spec.sized(3, many) for spec in specs], training)
    if isinstance(long, opening.Graph) and long.fingerprint[:2] != graph.fingerprint[:2]:
        again = opening.look(call, specs, training)
        if isinstance(again, opening.Graph) and again.fingerprint != graph.fingerprint:
            return "it makes new layers, or other calls, each time that it runs"
        return "it reads the number of its rows or steps"

    def replayed(values: list[Batch]) -> list[Batch]:
        again = opening.for_real(call, specs, training)
        with opening.as_if_called(layer, training):
            return again.replay([calls.as_input(layer, value) for value in values])

    tried = 0
    for rows, steps in _SHAPES:
        values = trial_runs.draw(layer, [spec.sized(rows, steps) for spec in specs], [steps] * rows)
        if isinstance(expected := trial_runs.run(layer, lambda own: call(own, training), values), Exception):
            continue
        got = trial_runs.run(layer, replayed, values)
        if not trial_runs.agree(layer, got, expected):
            return "it reads the number of its steps, or otherwise tells symbolic tensors from real ones"
        if isinstance(call, calls.ModelCall) and rows == 1 and any(form and form.ragged for form in forms):
            ragged = [sequences.to_ragged(v) if form else v for v, form in zip(values, forms, strict=True)]
            got = trial_runs.run(layer, lambda own: call(own, training), ragged)
            if (
                not training
                and not isinstance(got, Exception)
                and not trial_runs.agree(layer, _row(got, 0), _row(expected, 0))
            ):
                return "it does other things with ragged input than with dense"
        if (tried := tried + 1) == 2:
            break
    return None


def of_batch(call: Call, forms: Forms, *, ragged: bool) -> str | None:
    """ "fails" or "differs", if the layer does so on ragged or masked rows, and yet runs each row alone.

    `x + embed(arange(shape(x)[1]))` traces on a RaggedTensor and then fails, and Keras's Reshape moves steps
    from one row into another.
    """
    layer, specs = call.operation, call.specs(forms, ragged=True)
    if any(None in spec.shape[2 if spec.ragged else 1 :] for spec in specs):
        return None
    batch = trial_runs.draw(layer, specs, _LENGTHS)

    def each(change: tracing.Function) -> list[Batch] | Exception:
        return trial_runs.run(layer, lambda own: call(change(own), False), batch)

    def alone(row: int) -> list[Batch] | Exception:
        return each(
            lambda own: [
                t[row][None] if s.shape[:1] == (None,) else t for t, s in zip(own, specs, strict=True)
            ]
        )

    together = each(
        lambda own: [sequences.pad(t) if f and not ragged else t for t, f in zip(own, forms, strict=True)]
    )
    for row in (0, 2):
        if isinstance(expected := alone(row), Exception):
            continue
        if isinstance(together, Exception):
            return "fails"
        if not _starts_with(layer, _row(together, row), _row(expected, 0)):
            return "differs"
    return None


def of_padding(call: Call, forms: Forms, fills: Sequence[float] | None = None) -> bool:
    """Whether padding on the right changes a result. It comes with a mask, or else holds the `fills`.

    Both runs have the same rows, so code that mixes rows on purpose passes.
    """
    layer, specs = call.operation, call.specs(forms)
    if any(None in own.shape[2 if form else 1 :] for own, form in zip(specs, forms, strict=True)):
        return False
    steps, width, _ = _LENGTHS
    batch = trial_runs.draw(layer, specs, [steps] * 2)

    def padded(index: int, value: tf.Tensor) -> tf.Tensor:
        if not forms[index]:
            return value
        fill = tf.constant(value.dtype.as_numpy_dtype(fills[index])) if fills else None
        result = sequences.pad(tf.RaggedTensor.from_tensor(value), width, fill)
        return sequences.without_mask(result) if fills else result

    expected = trial_runs.run(layer, lambda own: call(own, False), batch)
    got = trial_runs.run(layer, lambda own: call([padded(*pair) for pair in enumerate(own)], False), batch)
    if isinstance(expected, Exception) or isinstance(got, Exception):
        return False
    return not _starts_with(layer, _row(got, 0), _row(expected, 0))


def _starts_with(layer: keras.Layer, got: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    """A dense output may hold padding, after the real steps."""
    pairs = zip(got, expected, strict=False)
    cut = [a[tuple(map(slice, b.shape))] if a.ndim == b.ndim else a for a, b in pairs]
    return trial_runs.agree(layer, cut, expected)


def _row(outputs: list[Batch], row: int) -> list[np.ndarray]:
    def of(output: Batch) -> np.ndarray:
        output = sequences.real_steps(output)
        own = output[row] if output.shape.rank and output.shape[0] > row else output
        return np.asarray(own.to_tensor() if isinstance(own, tf.RaggedTensor) else own)

    with tf.init_scope():
        return list(map(of, outputs))
