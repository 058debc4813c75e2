"""NaN in the data stops `fit` before it reaches the weights, and the error names the row."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, all_close, draw, python, randomize, slow

import varseq_tf as vs

LENGTHS = [3, 0, 2, 5, 4, 1, 2, 6]
Y = np.arange(8.0)[:, None] / 8


def rows(value=np.nan):
    x = draw(LENGTHS, 2)
    x[6][1, 0] = value
    return x


class OwnStep(vs.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def build(kind=vs.Sequential, optimizer=None, **options):
    layers = [keras.Input((None, 2), ragged=True), keras.layers.BatchNormalization(), vs.layers.GRU(1)]
    model = randomize(kind(layers))
    model.compile(optimizer or keras.optimizers.AdamW(0.1, weight_decay=0.5), "mse", **options)
    return model


def state(model):
    return [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]


@pytest.mark.parametrize(
    "make",
    [
        build,
        slow(lambda: build(run_eagerly=True)),
        slow(lambda: build(steps_per_execution=2)),
        slow(lambda: build(OwnStep)),
        slow(lambda: build(OwnStep, steps_per_execution=2)),
        slow(lambda: build(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2))),
        slow(lambda: build(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))),
    ],
)
def test_the_model_is_left_as_the_batches_before_made_it(make):
    stopped, expected = make(), make()
    with pytest.raises(ValueError, match=r"x has NaN or infinity in row 6\."):
        stopped.fit(rows(), Y, batch_size=2, shuffle=False, verbose=0)
    expected.fit(rows()[:6], Y[:6], batch_size=2, shuffle=False, verbose=0)
    all_close(state(stopped), state(expected))


def test_the_row_has_the_users_number_from_any_source():
    model, x, y = build(), rows(), Y.copy()
    y[3] = np.nan
    plain = tf.data.Dataset.from_tensor_slices((vs.ragged(x), Y.astype("float32")))
    stream = ((x[start : start + 3], Y[start : start + 3]) for start in (0, 3, 6))
    for arguments, message in [
        ((x, Y, 3), "x has NaN or infinity in row 6"),
        ((rows(np.inf), Y, 3), "x has NaN or infinity in row 6"),
        ((rows(0), y, 3), "y has NaN or infinity in row 3"),
        ((vs.data.batches(x, Y, batch_size=3, shuffle=True).map(lambda *batch: batch),), "in row 6"),
        ((plain.shuffle(8).batch(3),), "x has NaN or infinity in row 6"),
        ((stream,), "in row 6 of this epoch"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments, verbose=0)
    assert all(np.isfinite(values).all() for values in state(model))


@pytest.mark.slow
def test_windows_weights_chunks_and_single_batches():
    model, x = build(), rows()
    weights = np.where(np.arange(8) == 4, np.nan, 1)
    series = [x[3], x[7], np.concatenate([x[6], x[7]])]
    for run, message in [
        (lambda: model.fit(vs.data.windows(series, [row[:, 0] for row in series], steps=2)), "in row 2"),
        (lambda: model.fit(rows(0), Y, sample_weight=weights), "sample_weight has NaN or infinity in row 4"),
        (lambda: model.train_on_batch(x, Y), "in row 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            run()
    assert all(np.isfinite(values).all() for values in state(model))
    model = vs.Sequential([keras.Input((None, 2), ragged=True), vs.layers.GRU(2, return_sequences=True)])
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="x has NaN or infinity in row 6"):
        model.fit(x, rows(0), chunk_steps=1, verbose=0)
    with pytest.raises(ValueError, match="y has NaN or infinity in row 6"):  # Half of a label is there.
        model.fit(rows(0), x, verbose=0)
    assert all(np.isfinite(values).all() for values in state(model))


class Fill(keras.Layer):
    def build(self, shape):
        self.least = self.add_weight((), keras.initializers.Constant(-np.inf), trainable=False)

    def call(self, x):
        return keras.ops.maximum(keras.ops.where(keras.ops.isnan(x), 0.0, x), self.least)


def test_a_model_that_fills_nan_itself_is_not_stopped():
    def trained(x):
        fill = Fill()
        model = randomize(vs.Sequential([keras.Input((None, 2), ragged=True), fill, vs.layers.GRU(1)]))
        model.compile("sgd", "mse")
        model.fit(x, Y, shuffle=False, verbose=0)
        return [weight.numpy() for weight in model.trainable_weights]

    all_close(trained(rows()), trained(rows(0)))


ON_REPLICAS = """
import conftest, keras, pytest, tensorflow as tf, varseq_tf as vs
from test_nan_guard import Y, all_close, rows

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = vs.Sequential([keras.Input((None, 2), ragged=True), vs.layers.GRU(1)])
    model.compile("adam", "mse")
before = model.get_weights()
with pytest.raises(ValueError, match="x has NaN or infinity in row 6"):
    model.fit(rows(), Y, verbose=0)
all_close(model.get_weights(), before, 0)
print("stopped")
"""


@pytest.mark.slow
def test_replicas_stop_together():
    """In its own process, since a failed step may abort the collective ops of later tests."""
    helpers = os.pathsep.join(["support", "models"])
    assert "stopped" in python("-c", ON_REPLICAS, cwd=ROOT / "tests", PYTHONPATH=helpers).stdout


@pytest.mark.slow
def test_xla_gets_no_nan():
    model = vs.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    x = np.ones((8, 2))
    model.fit(x, Y, verbose=0)
    x[5, 1] = np.nan
    with pytest.raises(ValueError, match=r"row 5.*jit_compile=False"):
        model.fit(x, Y, shuffle=False, verbose=0)
    assert np.isfinite(model.get_weights()[0]).all()
