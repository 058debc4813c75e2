"""Blocks of TensorFlow's own operations, and of code that needs a mask or ragged input."""

import warnings

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
import user_code as U
from helpers import all_close, close, draw, randomize, slow
from keras import layers as K
from keras import ops
from one_by_one import FORMS, check, make_model, slow_calls, together

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore:.*(exact but slow|mask attached)")
LENGTHS = [3, 2, 3, 3]
ROWS = draw(LENGTHS, 4)
X = vs.ragged(ROWS)


@pytest.mark.parametrize("kind", [U.OTHERS[0], *map(slow, U.OTHERS[1:])])
def test_blocks_of_tensorflows_operations(kind):
    assert not slow_calls(check(kind(), LENGTHS, FORMS)[0]["ragged"])


@tf.custom_gradient
def centred_gradient(x):
    return tf.identity(x), lambda gradient: gradient - tf.reduce_mean(gradient, [0, 1])


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda gradient: -gradient


FUNCTIONS = [
    lambda x: tf.nn.l2_normalize(x, -1),
    lambda x: tf.einsum("btf,fg->btg", x, np.ones((4, 2), "float32")),
    reversed_gradient,
    lambda x: tf.cumsum(x) / tf.cast(tf.shape(x)[0], x.dtype),
    lambda x: x / tf.cast(tf.shape(x)[1], x.dtype),
    lambda x: tf.matmul(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)), x),
    lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 4])), [tf.shape(x)[0], -1, 2]),
    lambda x: x + tf.range(tf.cast(tf.shape(x)[1], x.dtype))[:, None],
    lambda x: tf.maximum(x, tf.reduce_max(x) - 80),  # It mixes rows only if their numbers are far apart.
    lambda x: tf.cumsum(x, 1) / tf.cast(tf.shape(x)[0], x.dtype),
    lambda x: tf.cumsum(tf.cumsum(x, 1)),
    lambda x: tf.reverse(x, [0, 1]),
    lambda x: tf.subtract(x, x[:1, :1]),
    lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [-1, 4])), tf.shape(x)),
    lambda x: tf.reshape(tf.transpose(x, [2, 0, 1]), tf.shape(x)),
    lambda x: tf.einsum("atf,bsf->atf", x, x),
    lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
    centred_gradient,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_operations_that_would_mix_the_rows_of_a_batch(function):
    class Layer(keras.Layer):
        def call(self, x):
            return function(x)

    check(Layer(), LENGTHS, ["ragged"])


def by_exp(x, mask):
    weights = tf.exp(tf.tanh(tf.tensordot(x, np.ones(4, "float32"), 1)))
    weights *= 1 if mask is None else tf.cast(mask, x.dtype)
    return tf.reduce_sum(x * tf.expand_dims(weights / tf.reduce_sum(weights, 1, True), -1), 1)


def by_softmax(x, mask):
    scores = x[..., :1] + (0 if mask is None else (1 - tf.cast(mask, x.dtype)[..., None]) * -1e9)
    return tf.reduce_sum(x * tf.nn.softmax(scores, axis=1), 1)


def by_where(x, mask):
    scores = x[..., 0] if mask is None else tf.where(mask, x[..., 0], -np.inf)
    return tf.einsum("bt,btf->bf", tf.nn.softmax(scores), x)


@pytest.mark.parametrize(
    "function",
    [
        *(by_exp, by_softmax, by_where),
        lambda x, mask: by_exp(x, mask) + tf.reduce_max(tf.nn.relu(x + 0.01), 1),
        lambda x, mask: x - tf.reduce_mean(x, [1, 2], True) * tf.reduce_min(x, 1)[:, None],
        lambda x, mask: tf.matmul(tf.nn.log_softmax(x[..., :2], 1), x, transpose_a=True),
        lambda x, mask: by_exp(x, mask) / tf.cast(tf.shape(x)[1], x.dtype),
        lambda x, mask: by_exp(x, mask) + tf.reduce_sum(tf.ones_like(x), 1),
        lambda x, mask: by_exp(x[:, 1:], None),
    ],
)
def test_pooling_with_tensorflows_operations_needs_no_mask(function):
    class Layer(keras.Layer):
        def call(self, x, mask=None):
            return function(x, mask)

    models, rows, expected = check(Layer(name="it"), LENGTHS, ["ragged", "Masking"])
    assert not slow_calls(models["ragged"])
    output, (gradient,) = together(models["ragged"], [rows[0][:0], rows[1]], "ragged", "left", [])
    assert not np.any(output[0]) and np.isfinite(gradient).all()
    close(output[1], expected[1])


@pytest.mark.parametrize("make", [K.LSTM, vs.layers.GRU])
@pytest.mark.parametrize("axes", [[1], [0, 1]])
def test_a_recurrent_layer_after_such_operations(make, axes):
    class Layer(keras.Layer):
        def __init__(self):
            super().__init__(name="it")
            self.rnn = make(2)

        def call(self, x):
            return tf.nn.relu(self.rnn(x - tf.reduce_mean(x, axes, True) / 2))

    assert not slow_calls(check(Layer(), LENGTHS, ["ragged"])[0]["ragged"])


def test_one_warning_names_the_layer_the_reason_and_the_remedy():
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = make_model(K.Lambda(lambda x: tf.sort(x, 1), (None, 4), name="it"), "ragged")
        model(X), model(X, training=True), model.predict(ROWS, verbose=0)
    (message,) = (str(own.message) for own in caught)
    assert all(part in message for part in ("'it'", "each row alone", "TopKV2", "SequenceLayer"))


class Doubling(keras.Layer):
    takes_ragged = True

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x.with_flat_values(x.flat_values * 2)


@pytest.mark.parametrize("form", FORMS)
def test_takes_ragged(form):
    model = make_model(Doubling(), form)
    assert not slow_calls(model)
    close(model.predict(ROWS, verbose=0), X * 2)
    close(vs.ragged(model(ROWS[0][None])), X[:1] * 2)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (lambda x: tf.reduce_sum(x**2), np.sum(X.values**2)),
        (lambda x: tf.reduce_mean(x**2), np.mean(X.values**2)),
        (lambda x: keras.losses.MeanSquaredError()(x, 0 * x), np.mean(X.values**2)),
        (lambda x: tf.reduce_mean(tf.reduce_max(x, 1)), np.mean([row.max(0) for row in ROWS])),
        (lambda x: tf.reduce_sum(x[:, 0] @ tf.transpose(x[:, 0])), np.sum(sum(row[0] for row in ROWS) ** 2)),
        (lambda x: tf.cast(tf.shape(x)[1], x.dtype), np.mean(LENGTHS)),
    ],
)
def test_a_loss_is_over_the_real_steps_of_the_batch(penalty, expected):
    class Penalised(keras.Layer):
        def call(self, x):
            self.add_loss(penalty(x))
            return x / tf.reduce_max(x**2)

    model = make_model(Penalised(), "ragged")
    all_close(list(model(X)), [row / np.max(row**2) for row in ROWS])
    close(model.losses, [expected])


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_that_needs_its_mask_gets_it(form):
    class MaskedMean(keras.Layer):
        def call(self, x, mask=None):
            real = ops.cast(mask, x.dtype)[..., None]
            return ops.sum(x * real, 1) / ops.sum(real, 1)

        def compute_output_shape(self, shape):
            return shape[::2]

    close(make_model(MaskedMean(), form).predict(ROWS, verbose=0), [row.mean(0) for row in ROWS])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["portable", "onnx", "litert"])
def test_layers_of_tensorflows_operations_export(target, tmp_path):
    layers = [U.TfGate(), K.Dense(4), U.TfPooling()]
    model = randomize(vs.Sequential([keras.Input((None, 4), ragged=True), *layers]))
    served = runtimes.export(model, tmp_path / "model", target)
    all_close(list(served(X)), [keras.Sequential(layers)(row[None])[0] for row in ROWS], 1e-4)
