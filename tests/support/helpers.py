import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import varseq_tf as vs

ROOT = Path(__file__).parents[2]
FAILURES = (ValueError, tf.errors.InvalidArgumentError)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def draw(lengths, *features, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((n, *features)).astype("float32") for n in lengths]


def draw_ids(lengths, classes, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(classes, size=n) for n in lengths]


def batch(rows, features):
    """As vs.ragged, but it knows the features of a batch of no rows."""
    values = np.concatenate([np.zeros((0, features), "float32"), *rows])
    return tf.RaggedTensor.from_row_lengths(values, np.array([len(row) for row in rows], "int64"))


def scatter(rows, features, form, seed=0):
    """Padded with NaN on the right, on the left or all through, and the mask."""
    random = np.random.default_rng(seed)
    width = max(map(len, rows), default=0) + 2
    padded, mask = (
        np.full((len(rows), width, features), np.nan, "float32"),
        np.zeros((len(rows), width), bool),
    )
    for index, row in enumerate(rows):
        places = {
            "right": np.arange(width),
            "left": np.arange(width)[::-1],
            "holes": random.permutation(width),
        }
        mask[index, places[form][: len(row)]] = True
        padded[index, mask[index]] = row
    return tf.constant(padded), tf.constant(mask)


def randomize(layer, seed=0, scale=0.5):
    random = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        weight.assign(random.uniform(-scale, scale, weight.shape))
    return layer


def close(got, expected, tolerance=1e-5):
    if isinstance(expected, tf.RaggedTensor):
        assert isinstance(got, tf.RaggedTensor)
        for a, b in zip(got.nested_row_splits, expected.nested_row_splits, strict=True):
            np.testing.assert_array_equal(a, b)
        got, expected = got.flat_values, expected.flat_values
    if isinstance(got, tf.IndexedSlices):
        got = tf.convert_to_tensor(got)
    got, expected = np.asarray(got, float), np.asarray(expected, float)
    assert got.shape == expected.shape
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def all_close(got, expected, tolerance=1e-5):
    for a, b in zip(keras.tree.flatten(got), keras.tree.flatten(expected), strict=True):
        close(a, b, tolerance)


def streamed(served, x, steps=2):
    """The result of an export's `stream`, chunk by chunk: all the steps, or the last reply."""
    stream, pieces = served.signatures["stream"], []
    specs = stream.structured_input_signature[1]
    states = {
        k: tf.zeros([x.shape[0], *(size or 0 for size in s.shape[1:])], s.dtype)
        for k, s in specs.items()
        if k.startswith("state_")
    }
    for chunk in vs.data.chunks(x, steps=steps):
        reply = stream(sequences=chunk.to_tensor(np.nan), lengths=chunk.row_lengths(), **states)
        states = {key: reply[key] for key in states}
        if "output_lengths" in reply:
            pieces.append(vs.ragged(reply["outputs"], lengths=reply["output_lengths"]))
    return tf.concat(pieces, 1) if pieces else reply["outputs"]


def tagger(kind=vs.Sequential, **options):
    return randomize(
        kind(
            [
                keras.Input((None, 3), ragged=True),
                vs.layers.LSTM(5, return_sequences=True, **options),
                vs.layers.TimeDistributed(keras.layers.Dense(4, "softmax")),
            ]
        )
    )


def classifier(kind=vs.Sequential):
    return randomize(
        kind(
            [
                keras.Input((None, 3), ragged=True),
                vs.layers.Bidirectional(vs.layers.LSTM(5, return_sequences=True)),
                vs.layers.FinalState(bidirectional=True),
                keras.layers.Dense(4, "softmax"),
            ]
        )
    )


def python(*arguments, cwd=None, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
