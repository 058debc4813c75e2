"""Keras's own layers run as ours, and its operations along the steps run on the flat values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, randomize, slow
from keras import layers as K
from keras import ops
from one_by_one import check, make_model, slow_calls

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached")
LENGTHS = [5, 3, 4, 5]


def attending(layer, **options):
    return lambda h: layer(h, h, **options)


OPTIONS = [
    lambda: K.LSTM(2, activation="relu", use_bias=False, go_backwards=True, unroll=False),
    slow(lambda: K.GRU(2, reset_after=False, return_sequences=True)),
    slow(lambda: K.Bidirectional(K.LSTM(2), "mul", backward_layer=K.GRU(2, go_backwards=True))),
    slow(lambda: K.Conv1D(4, 2, padding="same", groups=2)),
    slow(lambda: K.DepthwiseConv1D(2, 2, depth_multiplier=2)),
    slow(lambda: attending(K.MultiHeadAttention(2, 2, 3, output_shape=5), use_causal_mask=True)),
    slow(lambda: (lambda layer: lambda h: layer([h, h], use_causal_mask=True))(K.Attention(True))),
    lambda: K.Conv1D(2, 2, activation=lambda x: ops.softmax(x, axis=1)),
    slow(lambda: (lambda layer: lambda h: layer([h, h]))(K.Attention(score_mode="concat"))),
]


@pytest.mark.parametrize("make", OPTIONS)
def test_an_option_is_run_by_our_layer_or_else_by_the_rules(make):
    models, _, _ = check(make(), LENGTHS, ["ragged", "Masking"])
    assert not slow_calls(models["ragged"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: K.Conv1D(4, 2, padding="same", groups=2, activation=lambda x: x * ops.tanh(x)),
        slow(lambda: K.MaxPooling1D(2, data_format="channels_first")),
    ],
)
def test_an_option_that_has_neither_runs_on_each_row(make):
    with pytest.warns(UserWarning, match="on each row alone"):
        check(make(), LENGTHS, ["ragged"])


def test_a_subclass_of_a_stock_layer_is_not_taken_for_it():
    class Doubled(K.LSTM):
        def call(self, sequences, initial_state=None, mask=None, training=False):
            return 2 * super().call(sequences, initial_state, mask, training)

    assert not slow_calls(check(Doubled(2), LENGTHS, ["ragged"])[0]["ragged"])


def test_a_twin_keeps_the_state_and_the_losses_of_keras_s_layer():
    rnn, conv = K.GRU(2, stateful=True), K.Conv1D(2, 1, activity_regularizer="l1")
    model = randomize(vs.Sequential([keras.Input((None, 4), 4, ragged=True), conv, rnn]))
    x = vs.ragged(draw(LENGTHS, 4))
    whole = model(x)
    close(model.losses, [0.01 * np.abs(conv(x.values[None])).sum() / 4])
    close(rnn.states[0], whole)
    model.reset_state()
    model(x[:, :2])
    close(model(x[:, 2:]), whole)


def test_a_twin_drops_out_in_training_alone():
    model, x = make_model(K.LSTM(8, dropout=0.5), "ragged"), vs.ragged(draw(LENGTHS, 4))
    close(model(x), model(x))
    assert not np.allclose(model(x, training=True), model(x, training=True))


ALONG_THE_STEPS = [
    *(
        lambda h, reduce=reduce, axis=axis, keep=keep: reduce(h, axis=axis, keepdims=keep)
        for reduce in (ops.sum, ops.mean, ops.max, ops.min, ops.var, ops.std, ops.logsumexp)
        for axis, keep in ((1, True), (-2, False), ((1, 2), False))
    ),
    *(lambda h, function=function: function(h, axis=1) for function in (ops.softmax, ops.log_softmax)),
    *(lambda h, function=function: function(h, axis=1) for function in (ops.cumsum, ops.flip)),
    *(lambda h, key=key: h[:, key] for key in (0, -1, 2, -2)),
    *(lambda h, key=key: h[:, key] for key in np.s_[1:, :-1, :4, -4:, ::2, ::-1, 3:0:-2, -2::-1, 4:9]),
    lambda h: h[..., -1, :2],
    lambda h: ops.pad(h, ((0, 0), (2, 1), (0, 0)), constant_values=3),
]


@pytest.mark.parametrize("form", ["ragged", slow("Masking")])
def test_operations_along_the_steps(form):
    def function(h):
        """Each step is weighed by its place, so that their order counts."""
        outputs = [own(h) for own in ALONG_THE_STEPS]
        places = [ops.cumsum(own * 0 + 1, 1) if len(own.shape) == 3 else 1 for own in outputs]
        weighed = [ops.tanh(own * place) for own, place in zip(outputs, places, strict=True)]
        return ops.stack([ops.sum(own, list(range(1, len(own.shape))) or ()) for own in weighed], -1)

    models, _, _ = check(function, LENGTHS, [form])
    assert not slow_calls(models[form])


def test_operations_along_no_steps_give_zeros_or_no_steps():
    model = make_model(lambda h: [own(h) for own in ALONG_THE_STEPS[:-1]], "ragged")
    x = vs.ragged(draw([0, 4, 0], 4))
    for output, alone in zip(model(x), model(x[1:2]), strict=True):
        assert not np.any(output[0]) and not np.any(output[2])
        close(output[1], alone[0])
    assert {own.shape[0] for own in model(x[:0])} == {0}


def test_a_step_that_a_row_lacks_is_an_error():
    with pytest.raises(FAILURES, match="index 2, but row 1 has only 2 steps"):
        make_model(lambda h: h[:, 2], "ragged")(vs.ragged(draw([3, 2], 4)))


def test_a_huge_number_stays_in_its_row():
    model = make_model(lambda h: [ops.cumsum(h, 1), ops.softmax(h, 1), ops.var(h, 1)], "ragged")
    row = draw([3], 4)[0]
    x = vs.ragged([np.full((2, 4), 1e30), np.full((1, 4), np.nan), row])
    all_close([own[2] for own in model(x)], [row.cumsum(0), tf.nn.softmax(row, 0), row.var(0)])
