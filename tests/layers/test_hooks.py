"""An overridden hook of a Keras layer runs as it does in Keras on each row alone, or is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, batch, close, draw, randomize, scatter, slow
from keras import layers as K
from keras import ops
from one_by_one import gradients_of

import varseq_tf as vs

L = vs.layers
ROWS, MEMORY = draw([4, 0, 2, 4], 3), draw([3, 2, 5, 3], 3, seed=1)


class Rotating:
    def _compute_attention(self, query, *args, **kwargs):
        times = ops.arange(ops.shape(query)[1], dtype=query.dtype)[:, None, None]
        return super()._compute_attention(query * ops.cos(times), *args, **kwargs)


class Biased:
    def _masked_softmax(self, scores, attention_mask=None):
        distances = ops.arange(ops.shape(scores)[-1], dtype=scores.dtype)
        return super()._masked_softmax(scores - distances, attention_mask)


class Sharp:
    def _calculate_scores(self, query, key):
        return 5 * super()._calculate_scores(query, key)


class Standardized:
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - ops.mean(kernel, (0, 1)))


class Warm:
    def get_initial_state(self, batch_size):
        return [own + 0.5 for own in super().get_initial_state(batch_size)]


def pair(mixin, name, *args, **options):
    return [type(name, (mixin, getattr(own, name)), {})(*args, **options) for own in (L, K)]


def on_memory(**options):
    return lambda layer, x, memory: layer(x, memory, **options)


CASES = {
    "rotating": (lambda: pair(Rotating, "MultiHeadAttention", 2, 3), on_memory(use_causal_mask=True)),
    "biased": (lambda: pair(Biased, "MultiHeadAttention", 2, 3), on_memory(return_attention_scores=True)),
    "sharp": (lambda: pair(Sharp, "AdditiveAttention"), lambda layer, x, memory: layer([x, memory])),
    "standardized": (lambda: pair(Standardized, "Conv1D", 2, 3), lambda layer, x, memory: layer(x)),
    "warm": (lambda: pair(Warm, "LSTM", 2, return_sequences=True), lambda layer, x, memory: layer(x)),
}


@pytest.mark.parametrize(
    ("name", "traced"), [*((name, False) for name in CASES), slow("biased", True), slow("standardized", True)]
)
def test_hooks_run_as_in_keras(name, traced):
    make, call = CASES[name]
    (ours, theirs), x, memory = make(), batch(ROWS, 3), batch(MEMORY, 3)
    call(theirs, ROWS[0][None], MEMORY[0][None]) if name != "sharp" else theirs.build([(1, 4, 3)] * 2)
    nothing = keras.tree.flatten(call(ours, x[:0], memory[:0]))[0]
    assert nothing.nrows() == 0
    ours.set_weights(randomize(theirs).get_weights())

    def with_gradients(layer, function):
        with tf.GradientTape() as tape:
            outputs = function()
            total = tf.reduce_sum(tf.sin(outputs[0]))
        return outputs, gradients_of(tape, total, [own.value for own in layer.trainable_weights])

    def together():
        return [tf.reshape(own.flat_values, [-1]) for own in keras.tree.flatten(call(ours, x, memory))]

    def alone():
        shortest = 3 if name == "standardized" else 1
        rows = [(tf.constant(a[None]), tf.constant(b[None])) for a, b in zip(ROWS, MEMORY, strict=True)]
        each = [keras.tree.flatten(call(theirs, a, b)) for a, b in rows if a.shape[1] >= shortest]
        return [tf.concat([tf.reshape(own, [-1]) for own in part], 0) for part in zip(*each, strict=True)]

    got = (tf.function(with_gradients, autograph=False) if traced else with_gradients)(ours, together)
    all_close(got, with_gradients(theirs, alone))


def test_a_hook_on_padded_input_with_an_attention_mask_and_a_row_of_no_keys():
    hooked, plain = pair(type("Same", (), {}), "MultiHeadAttention", 2, 3)[0], L.MultiHeadAttention(2, 3)
    seen = []
    hooked._masked_softmax = lambda *args: (
        seen.append(1) or K.MultiHeadAttention._masked_softmax(hooked, *args)
    )
    (x, x_mask), (memory, memory_mask) = (scatter(own, 3, "holes") for own in (MEMORY, ROWS))
    allowed = np.random.default_rng(0).random((4, 7, 6)) < 0.9
    options = {"query_mask": x_mask, "value_mask": memory_mask, "attention_mask": allowed}
    for layer in (hooked, plain):
        layer.build(x.shape, memory.shape)
        randomize(layer)
    all_close(*(own(x, memory, return_attention_scores=True, **options) for own in (hooked, plain)))
    assert seen


def test_a_keras_layer_with_a_replaced_part_gets_no_twin():
    inputs, layer = keras.Input((None, 3), ragged=True), K.AdditiveAttention()
    layer._calculate_scores = lambda query, key: 0 * query @ ops.swapaxes(key, 1, 2)
    got = vs.Model(inputs, layer([inputs, inputs]))(batch(MEMORY, 3))
    close(got, batch([np.broadcast_to(row.mean(0), row.shape) for row in MEMORY], 3))


def test_a_hooked_layer_does_not_stream():
    layer, _ = pair(Standardized, "Conv1D", 2, 3, padding="causal")
    with pytest.raises(ValueError, match=layer.name):
        vs.step(vs.Sequential([keras.Input((None, 3), ragged=True), layer]), batch(ROWS, 3))


def test_a_noise_shape_is_used():
    whole = type("Whole", (), {"_get_noise_shape": lambda self, x: (None, 1, 1)})
    dropped = pair(whole, "SpatialDropout1D", 0.5)[0](vs.ragged([np.ones((2, 9))] * 40), training=True)
    assert {float(np.mean(row)) for row in dropped.numpy()} == {0, 2}


def test_a_loop_of_ones_own_is_refused():
    layer, _ = pair(type("Looping", (), {"inner_loop": lambda *_, **__: None}), "GRU", 2)
    for own in (layer, L.Bidirectional(layer)):
        with pytest.raises(ValueError, match="overrides Keras's `inner_loop`"):
            own(batch(ROWS, 3))
