"""The cuDNN engine, as far as it can be seen without a GPU. The `engine` fixture covers its numbers."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, draw, randomize

import varseq_tf as vs
from varseq_tf._compat import tensorflow_names
from varseq_tf.engines import cudnn

ROWS = draw([4, 2, 3], 3)


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(tensorflow_names, "requested_device", lambda: "/device:GPU:0")


@pytest.mark.filterwarnings("ignore:Layer")
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_op_gets_the_arguments_that_stock_keras_gives_it(stand_in, monkeypatch, kind, go_backwards):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["a GPU"])
    padded, mask = vs.ragged(ROWS).to_tensor(), tf.sequence_mask([4, 2, 3])
    states = list(map(tf.constant, draw([3] * (2 if kind == "LSTM" else 1), 5)))
    seen = []
    for module in (keras.layers, vs.layers):
        layer = getattr(module, kind)(5, use_cudnn=True, go_backwards=go_backwards)
        layer.build(padded.shape)
        with tf.GradientTape():
            randomize(layer)(padded, mask=mask, initial_state=states)
        seen.append(stand_in.calls[-1])
    assert seen[0] is not seen[1]
    for name, theirs in seen[0].items():
        np.testing.assert_array_equal(seen[1][name], theirs, name)


@pytest.mark.parametrize("dtype", ["float32", "float64", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("kind", [vs.layers.LSTM, vs.layers.GRU])
def test_the_real_op_traces_forward_and_backward(monkeypatch, kind, dtype):
    monkeypatch.setattr(cudnn, "is_nvidia_gpu", lambda _: True)
    monkeypatch.setattr(cudnn, "self_check", lambda _: None)
    layer = kind(5, engine="cudnn", return_sequences=True, dtype=dtype)
    layer.build((None, None, 3))

    def step(x):
        with tf.GradientTape() as tape:
            output = layer(x).values
        return output, tape.gradient(output, layer.trainable_weights)

    function = tf.function(step).get_concrete_function(tf.RaggedTensorSpec([None, None, 3], ragged_rank=1))
    output, gradients = function.structured_outputs
    assert output.shape.as_list() == [None, 5] and output.dtype == layer.compute_dtype
    assert [(g.shape, g.dtype) for g in gradients] == [
        (w.shape, w.value.dtype) for w in layer.trainable_weights
    ]
    types = {
        op.type: op.get_attr("T") for op in function.graph.get_operations() if op.type.startswith("Cudnn")
    }
    working = tf.float64 if dtype == "float64" else tf.float32
    assert types == {"CudnnRNNV3": working, "CudnnRNNBackpropV3": working}


def test_no_reserve_space_without_a_gradient(stand_in):
    layer = vs.layers.LSTM(5, engine="cudnn")
    layer(vs.ragged(ROWS))
    assert stand_in.calls[-1]["is_training"] is False
    with tf.GradientTape():
        layer(vs.ragged(ROWS), training=False)
    assert stand_in.calls[-1]["is_training"] is True


def test_one_long_row_does_not_pad_the_batch(stand_in):
    vs.layers.GRU(2, engine="cudnn")(vs.ragged(draw([5] * 20 + [400, 0], 3)))
    assert [call["input"].shape for call in stand_in.calls[-2:]] == [(20, 5, 3), (1, 400, 3)]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            {"dropout": 0.5, "weight_dropout": 0.5, "use_bias": False},
            "cudnn engine, because the layer is on a GPU",
        ),
        (
            {"recurrent_dropout": 0.5},
            "portable engine, because the cudnn engine cannot serve: it has no recurrent",
        ),
        ({"activation": "relu"}, "only tanh"),
        ({"reset_after": False}, "reset_after=True"),
        ({"use_cudnn": False}, "use_cudnn=False"),
    ],
)
def test_auto_on_a_gpu(stand_in, on_gpu, options, text):
    assert text in vs.explain(vs.layers.GRU(5, **options))


def test_a_model_on_the_cpu_of_a_gpu_host_runs_native(stand_in):
    layer = vs.layers.LSTM(5)
    with tf.device("CPU"):
        graph = tf.function(layer).get_concrete_function(vs.ragged(ROWS)).graph
    assert "VarseqRnn" in {op.type for op in graph.get_operations()} and not stand_in.calls


def test_a_failed_self_check_warns_and_falls_back_or_raises(stand_in, on_gpu):
    stand_in.error = 0.5
    layer = vs.layers.LSTM(5)
    with pytest.warns(RuntimeWarning, match="self-check is off"):
        output = tf.function(layer)(vs.ragged(ROWS))
    with warnings.catch_warnings(action="error"):
        layer(vs.ragged(ROWS))
    layer.engine = "portable"
    close(output, layer(vs.ragged(ROWS)))
    with pytest.raises(ValueError, match="self-check is off"):
        vs.layers.LSTM(5, use_cudnn=True)(vs.ragged(ROWS))


def test_a_named_cudnn_engine_raises_on_a_cpu():
    with tf.device("CPU"), pytest.raises(ValueError, match="not placed on an NVIDIA GPU"):
        vs.layers.LSTM(5, engine="cudnn")(vs.ragged(ROWS))


@pytest.mark.gpu
def test_a_default_compile_trains_on_a_gpu():
    model = keras.Sequential([keras.Input((None, 3), ragged=True), vs.layers.LSTM(5)])
    model.compile("sgd", "mse")
    losses = model.fit(vs.data.batches(ROWS, np.ones((3, 5))), epochs=3, verbose=0).history["loss"]
    assert "cudnn engine" in vs.explain(model) and losses[-1] < losses[0]
