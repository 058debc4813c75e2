"""Streams through strides and pooling, and exports in 8 bits."""

import subprocess

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import ROOT, close, draw, draw_ids, randomize, slow

import varseq_tf as vs

L, K = vs.layers, keras.layers
ROWS = draw([23, 0, 2, 40], 3)
FRONT_ENDS = {
    "causal": lambda: [L.Conv1D(4, 3, 2, "causal"), L.DepthwiseConv1D(3, padding="causal", dilation_rate=2)],
    "valid": lambda: [K.SeparableConv1D(4, 3, 2), K.MaxPooling1D(2), K.Conv1D(3, 2, dilation_rate=2)],
    "wide strides": lambda: [L.SeparableConv1D(4, 2, 3, "causal"), K.AveragePooling1D(1, 2, "same")],
    "attention": lambda: [L.AveragePooling1D(2, 3), Windowed()],
}


class Windowed(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attend = K.MultiHeadAttention(2, 2, sliding_window=2)

    def call(self, x):
        return self.attend(x, x, use_causal_mask=True)


def model_of(*layers):
    return randomize(vs.Sequential([keras.Input((None, 3), ragged=True), *layers]))


@pytest.mark.parametrize("name", FRONT_ENDS)
@pytest.mark.slow
def test_rows_that_are_out_of_phase(name):
    model, random = model_of(*FRONT_ENDS[name](), L.GRU(2, return_sequences=True)), np.random.default_rng(0)
    ends = np.cumsum(random.integers(0, 4, (45, len(ROWS))), 0)
    pieces, states = [], None
    for starts, stops in zip([ends[0] * 0, *ends], ends, strict=False):
        chunk = vs.ragged([row[start:stop] for row, start, stop in zip(ROWS, starts, stops, strict=True)])
        outputs, states = vs.step(model, chunk, states)
        pieces.append(outputs)
    close(tf.concat(pieces, 1), model(vs.ragged(ROWS)))
    assert max(own.shape[1] for own in states) <= 4


@pytest.mark.slow
def test_dense_chunks_through_a_stride():
    model, x = model_of(*FRONT_ENDS["valid"](), L.GRU(2)), np.stack(draw([30, 30], 3))
    states = None
    for start in range(0, 30, 4):
        outputs, states = vs.step(model, x[:, start : start + 4], states)
    close(outputs, model(vs.ragged(list(x))))


@pytest.mark.parametrize(
    "make", [lambda **o: L.DepthwiseConv1D(3, **o), lambda **o: L.SeparableConv1D(2, 3, **o)]
)
def test_causal_padding_is_zeros_in_front(make):
    layer, x = make(padding="causal", strides=2), vs.ragged(ROWS)
    layer = type(layer).from_config(layer.get_config())
    stock = getattr(K, type(layer).__name__).from_config(layer.get_config() | {"padding": "valid"})
    layer(x), stock(ROWS[0][None])
    stock.set_weights(randomize(layer).get_weights())
    close(
        layer(x).values,
        np.concatenate([stock(np.pad(own, [[2, 0], [0, 0]])[None])[0] for own in ROWS if len(own)]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "litert"])
def test_a_front_end_streams_in_the_converted_formats(target, tmp_path):
    layers = [*FRONT_ENDS["causal"](), K.MaxPooling1D(2), Windowed(), L.LSTM(2, return_sequences=True)]
    model, x = model_of(*layers), vs.ragged([ROWS[0], ROWS[3]])
    served = runtimes.export(model, tmp_path / "model", target, stream=True)
    close(np.concatenate(list(served(x, chunk=1))), model(x).values)


def wide():
    tokens = keras.Input((None,), dtype="int32", ragged=True)
    h = L.Conv1D(96, 3, padding="causal")(K.Embedding(300, 96, "normal")(tokens))
    h = L.GRU(128, return_sequences=True)(L.LSTM(128, return_sequences=True)(h))
    return vs.Model(tokens, K.Dense(300)(h))


@pytest.mark.parametrize(("target", "stream"), [slow("onnx", True), slow("litert", True)])
def test_weights_in_8_bits(target, stream, tmp_path, capsys):
    model, x, path = wide(), vs.ragged(draw_ids([20, 3, 9], 300)), tmp_path / "model"
    model.export(path, format=target, stream=stream, quantize="int8")
    assert path.stat().st_size < 0.4 * 4 * model.count_params() and "is off by" in capsys.readouterr().out
    served = runtimes.Served(path, target)
    got, expected = np.concatenate(list(served(x, chunk=4 if stream else None))), model(x).values
    assert 1e-4 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.05
    close(served(x[1:2])[0], served(x)[1], 1e-6)


@pytest.mark.slow
def test_a_model_that_8_bits_break_is_refused(tmp_path):
    model = model_of(first := K.Dense(32, "relu"), second := K.Dense(32, use_bias=False))
    # A feature that is always 0 has weights that dwarf the others.
    first.bias.assign(np.where(np.arange(32), 1, -1e9))
    second.kernel.assign(np.where(np.arange(32)[:, None], second.kernel, 1e4))
    with pytest.raises(ValueError, match="8 bits the model is broken"):
        vs.export(model, tmp_path / "model.onnx", format="onnx", quantize="int8")
    assert not list(tmp_path.iterdir())
    for options in ({"quantize": "int8"}, {"quantize": "int4", "format": "onnx"}):
        with pytest.raises(ValueError, match="`quantize`"):
            vs.export(model, tmp_path / "model", **options)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / "build" / "stream").exists(), reason="run `make build/stream`, as CI does")
def test_the_cpp_program_streams(tmp_path):
    model, row = model_of(*FRONT_ENDS["attention"](), L.LSTM(32, return_sequences=True)), ROWS[3]
    vs.export(model, tmp_path / "model.onnx", format="onnx", stream=True, quantize="int8")
    text = "\n".join(" ".join(map(str, step)) for step in row)
    command = [ROOT / "build" / "stream", tmp_path / "model.onnx", "2"]
    printed = subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout
    got = np.loadtxt(printed.splitlines())
    close(got, runtimes.Served(tmp_path / "model.onnx", "onnx")(vs.ragged([row]))[0])
    close(got, model(row[None])[0], 0.02)
    assert subprocess.run(command, input="1 2", text=True, capture_output=True, check=False).returncode == 1
