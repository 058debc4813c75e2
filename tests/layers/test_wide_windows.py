"""Wide windows are exact and lean, and those past the limit are refused."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, batch, close, draw, python, randomize, slow
from keras import layers as K
from one_by_one import gradients_of

import varseq_tf as vs

L = vs.layers
LENGTHS = [300, 0, 3, 141, 90]
CASES = [
    ("MaxPooling1D", (77,), {"strides": 3, "padding": "same"}),
    ("MaxPooling1D", (128,), {"strides": 1}),
    # TensorFlow's own gradient is wrong, without oneDNN, for a window that overhangs both ends of a row.
    ("AveragePooling1D", (70,), {"strides": 7, "padding": "same"}),
    ("AveragePooling1D", (65,), {}),
    ("Conv1D", (4, 700), {"padding": "causal", "groups": 2}),
    ("DepthwiseConv1D", (70,), {"dilation_rate": 2, "depth_multiplier": 2}),
    ("SeparableConv1D", (3, 400), {"padding": "same", "strides": 3}),
]


@pytest.mark.parametrize(
    ("name", "args", "options", "traced"),
    [*((*case, False) for case in CASES), slow(*CASES[0], True), slow(*CASES[-1], True)],
)
def test_values_and_gradients_are_those_of_keras(name, args, options, traced):
    ours, theirs = (getattr(own, name)(*args, **options) for own in (L, K))
    x = batch(draw(LENGTHS, 2), 2)
    for layer in (ours, theirs):
        layer.build((None, None, 2))
        randomize(layer, scale=0.1)

    def with_gradients(layer, function):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            output = function()
            total = tf.reduce_sum(tf.sin(output))
        return output, gradients_of(tape, total, [x.values, *(own.value for own in layer.weights)])

    def alone():
        rows = zip(tf.split(x.values, LENGTHS), ours(x).row_lengths(), strict=True)
        return tf.concat([theirs(row[None])[0] for row, outputs in rows if outputs], 0)

    run = tf.function(with_gradients, autograph=False) if traced else with_gradients
    all_close(run(ours, lambda: ours(x).values), with_gradients(theirs, alone), 1e-4)
    assert [ours(own).values.shape[0] for own in (x[:0], x[1:2])] == [0, 0]


@pytest.mark.parametrize("layer", [L.AveragePooling1D(99, 1, "same"), L.DepthwiseConv1D(99, padding="same")])
def test_a_nan_stays_in_its_row(layer):
    row = draw([80], 2)[0]
    close(layer(vs.ragged([row * np.nan, row, row * np.inf]))[1], layer(vs.ragged([row]))[0])


def test_the_second_derivative_of_a_wide_convolution():
    x, layer, found = tf.constant(draw([90], 2)[0][None]), L.DepthwiseConv1D(70, use_bias=False), []
    layer.build(x.shape)
    kernel = randomize(layer).kernel
    # Not Keras's layer, which can hang on so wide a kernel in TensorFlow 2.16.
    for convolve in (layer, lambda x: tf.reduce_sum(tf.signal.frame(x, 70, 1, axis=1) * kernel[..., 0], 2)):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                output = tf.sin(convolve(x))
            penalty = tf.reduce_sum(inner.gradient(output, x) ** 2)
        found.append(outer.gradient(penalty, layer.trainable_weights))
    all_close(*found, 1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_a_sliding_window_on_tensorflows_ops_is_cut_into_bands(causal):
    layer = L.MultiHeadAttention(2, 2, sliding_window=40, dtype="float64")
    x, memory = batch(draw([300, 0, 129, 400], 3), 3), batch(draw([280, 4, 0, 30], 3, seed=1), 3)
    whole, _ = layer(x, memory, use_causal_mask=causal, return_attention_scores=True)
    close(layer(x, memory, use_causal_mask=causal), whole, 1e-10)
    assert layer(x[:0], memory[:0]).nrows() == 0


CAPPED = """
import resource, keras, numpy as np, pytest, tensorflow as tf, varseq_tf as vs
L, limit = vs.layers, 2**20
short, long = (vs.ragged([np.ones((n, 4)) for n in own]) for own in ([300, 0, 5], [30_000]))
L.DepthwiseConv1D(2)(long), L.Conv1D(64, 3)(long)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, used + 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (200, 200))
for make in [
    lambda: L.Conv1D(1, 10**12), lambda: L.Conv1D(1, 2, strides=limit + 1),
    lambda: L.DepthwiseConv1D(1025, dilation_rate=1024), lambda: L.SeparableConv1D(1, 1, dilation_rate=2**70),
    lambda: L.MaxPooling1D(limit + 1, 1), lambda: L.AveragePooling1D(2**70),
    lambda: L.Mamba(kernel_size=10**9), lambda: L.MultiHeadAttention(1, 1, sliding_window=2**40),
    lambda: vs.Sequential([keras.Input((None, 4), ragged=True), keras.layers.MaxPooling1D(10**9)])(short),
]:
    with pytest.raises(ValueError, match="at most"):
        make()
attention = L.MultiHeadAttention(1, 2, sliding_window=16, dtype="float64")
for layer, x in [
    (L.MaxPooling1D(limit, 1, "same"), long), (L.AveragePooling1D(limit, 1, "same"), long),
    (L.Conv1D(1, limit, padding="same"), short),
    (L.Conv1D(1, 2, padding="causal", dilation_rate=limit - 1), long),
    (L.DepthwiseConv1D(2000, padding="causal"), long), (lambda x: attention(x, x), long),
]:
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        output = layer(x).values
    gradient = tf.convert_to_tensor(tape.gradient(output, x.values))
    assert len(output) == len(x.values) and np.isfinite(gradient).all()
print("done")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_a_cap_on_memory_and_time():
    assert python("-c", CAPPED, MALLOC_ARENA_MAX="2", CUDA_VISIBLE_DEVICES="").stdout.strip() == "done"
