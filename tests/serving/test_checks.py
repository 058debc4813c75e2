"""The checks of an export and of a conversion can fail, and do not fail for nothing."""

import os

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import close, draw, randomize

import varseq_tf as vs
from varseq_tf import targets
from varseq_tf.batching import hard_rows

K, L = keras.layers, vs.layers


def spoilt(right, wrong, shape):
    """A layer that goes wrong only in an export, as if the converter had mistranslated it."""
    return K.Lambda(lambda x: (wrong if targets.current().exporting else right)(x), output_shape=shape)


def model_of(*layers, shape=(None, 3), dtype="float32"):
    return vs.Sequential([keras.Input(shape, dtype=dtype, ragged=True), *layers])


class Forgetful(L.GRU):
    streams = True

    def _stream(self, inputs, before):
        return super()._stream(
            inputs, before._replace(states=before.states and [0 * own for own in before.states])
        )


def whole(function):
    return lambda x: tf.cast(function(x), tf.float32)


SPOILT = {
    "zeros for a wide softmax": lambda: model_of(
        L.GlobalPooling1D("mean"), K.Dense(30_000), spoilt(tf.nn.softmax, lambda x: x * 0, (30_000,))
    ),
    "zeros for tiny numbers": lambda: model_of(
        spoilt(lambda x: tf.sin(x) * 1e-9, lambda x: x * 1e-30, (None, 3))
    ),
    "the sign of negative integers": lambda: model_of(
        spoilt(whole(tf.identity), whole(tf.abs), (None,)), shape=(None,), dtype="int32"
    ),
    "an overflow": lambda: model_of(spoilt(tf.nn.softplus, lambda x: tf.math.log(1 + tf.exp(x)), (None, 3))),
    "the last id": lambda: model_of(
        K.Embedding(5000, 1, lambda shape, dtype: tf.range(5000.0)[:, None] // 4999),
        spoilt(lambda x: tf.add(x, 1), lambda x: tf.add(x * 1e-30, 1), (None, 1)),
        shape=(None,),
        dtype="int32",
    ),
    "a dropped state": lambda: randomize(model_of(Forgetful(2, return_sequences=True))),
    "a dropped state in a final output": lambda: randomize(model_of(K.Dense(3), Forgetful(2))),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "onnx", "litert"])
@pytest.mark.parametrize("name", SPOILT)
def test_a_spoilt_export_is_not_kept(name, target, tmp_path):
    with pytest.raises(ValueError, match="does not give the model's numbers"):
        runtimes.export(SPOILT[name](), tmp_path / "model", target, stream="state" in name)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Model")
@pytest.mark.parametrize("target", ["onnx", "litert"])
def test_what_rounding_explains_is_let_through(target, tmp_path):
    x = keras.Input((None, 3), ragged=True)
    rare = keras.initializers.Constant(-30)
    outputs = {
        "cancels": K.Lambda(lambda x: tf.reduce_mean(x, 2, keepdims=True))(K.LayerNormalization()(x)),
        "rare": K.Dense(1, "sigmoid", bias_initializer=rare)(K.Activation("tanh")(x)),
        "swings": keras.ops.sin(K.Dense(2)(x)),
        "positive": L.GlobalPooling1D("max")(keras.ops.log(x)),
    }
    model, rows = vs.Model(x, outputs), vs.ragged([np.abs(row) for row in draw([4], 3)])
    close(runtimes.export(model, tmp_path / "model", target)(rows)["swings"][0], model(rows)["swings"][0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Model")
def test_a_model_that_reads_noise_as_nothing_is_still_checked(tmp_path):
    class Loud(L.SequenceLayer):
        def call_flat(self, values, row_splits):
            rows = tf.RaggedTensor.from_row_splits(values, row_splits)
            return tf.ragged.boolean_mask(rows if tf.executing_eagerly() else -rows, rows[:, :, 0] > 50)

    with pytest.raises(ValueError, match="does not give the model's numbers"):
        vs.export(model_of(Loud()), tmp_path / "1")


class Clipped(K.Dense):
    """Its config forgets `most`, so a copy differs from it on large numbers, or on negative ones."""

    def __init__(self, units, least=-np.inf, most=np.inf, size=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.least, self.most, self.size = least, most, size

    def call(self, x):
        return super().call(keras.ops.clip(x, self.least, self.most)) * self.size

    def get_config(self):
        return super().get_config() | {"size": self.size}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"least": 0}, {"most": 100}, {"most": 0.5, "size": 1e-9}])
def test_a_spoilt_conversion_is_refused(options):
    model = keras.Sequential([keras.Input((None, 3)), Clipped(2, name="odd", **options), K.GRU(2)])
    with pytest.raises(ValueError, match=r"'odd'.*other numbers"):
        vs.from_keras(model)


def test_hard_rows_hold_what_they_promise():
    lengths = [24, 0, 3, 3]
    floats, whole = (tf.RaggedTensorSpec([None, None, 2], dtype, 1) for dtype in (tf.float32, tf.int32))
    tame, signed, large = (hard_rows.draw(floats, lengths, *level) for level in ([], [1, True], [3, True]))
    assert (
        tame.row_lengths().numpy().tolist() == lengths and 0 < np.min(tame.values) < np.max(tame.values) < 1
    )
    assert set(np.sign(signed.values).flat) == {-1, 0, 1} and np.max(large.values) > tf.float16.max
    assert np.min(hard_rows.draw(whole, lengths, 3, True).values) < -(2**24)
    ids = hard_rows.draw(whole, lengths, 3, True, ids=900, takes_ids=True).values
    assert (np.min(ids), np.max(ids)) == (0, 899)
