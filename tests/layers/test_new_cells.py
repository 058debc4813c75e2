"""The package's own cells and Mamba, against NumPy written from the papers' equations."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, draw, randomize

import varseq_tf as vs

L = vs.layers
ROWS = draw([6, 1, 0, 4], 3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def layer_norm_lstm(w, row):
    def norm(z, name):
        return (z - z.mean()) / np.sqrt(z.var() + 1e-5) * w[f"{name}_scale"] + w[f"{name}_offset"]

    h = c = np.zeros(4)
    for x in row:
        gates = norm(h @ w["recurrent_kernel"], "recurrent") + norm(x @ w["kernel"], "input") + w["bias"]
        i, f, g, o = np.split(gates, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        yield (h := sigmoid(o) * np.tanh(norm(c, "cell")))


def min_gru(w, row):
    h = 0
    for x in row:
        z, candidate = np.split(x @ w["kernel"] + w["bias"], 2)
        yield (h := (1 - sigmoid(z)) * h + sigmoid(z) * candidate)


def lru(w, row):
    """As a convolution, with complex numbers."""
    factors = np.exp(-np.exp(w["nu_log"]) + 1j * np.exp(w["theta_log"]))
    b, c = w["kernel"][:, :4] + 1j * w["kernel"][:, 4:], w["output_kernel"][:4] + 1j * w["output_kernel"][4:]
    for step, x in enumerate(row):
        state = sum(factors**age * np.exp(w["gamma_log"]) * (row[step - age] @ b) for age in range(step + 1))
        yield (state @ c).real + x @ w["skip_kernel"]


def mamba(w, row):
    u, z = np.split(row @ w["input_kernel"], 2, 1)
    u = np.stack(
        [np.convolve(own, taps[::-1])[: len(row)] for own, taps in zip(u.T, w["conv_kernel"].T, strict=True)],
        1,
    )
    u = (u + w["conv_bias"]) * sigmoid(u + w["conv_bias"])
    a, h = -np.exp(w["a_log"].T), np.zeros((6, 16))
    for x, gate in zip(u, z, strict=True):
        low, b, c = np.split(x @ w["selection_kernel"], [1, 17])
        delta = np.log1p(np.exp(low @ w["delta_kernel"] + w["delta_bias"]))
        h = np.exp(delta[:, None] * a) * h + np.outer(delta * x, b)
        yield ((h @ c + w["skip"] * x) * gate * sigmoid(gate)) @ w["output_kernel"]


@pytest.mark.parametrize("engine", ["native", "portable"])
@pytest.mark.parametrize(
    ("cell", "reference"),
    [(L.LayerNormLSTMCell, layer_norm_lstm), (L.MinGRUCell, min_gru), (L.LRUCell, lru), (None, mamba)],
)
def test_values_and_a_gradient(cell, reference, engine):
    layer = L.RNN(cell(4), return_sequences=True, engine=engine) if cell else L.Mamba(engine=engine)
    layer.build((None, None, 3))
    weights = {own.name: own.numpy().astype(float) for own in randomize(layer).weights}

    def expected(w):
        return np.array([step for row in ROWS if len(row) for step in reference(w, row)])

    with tf.GradientTape() as tape:
        got = layer(vs.ragged(ROWS)).values
    close(got, expected(weights), 1e-4)
    for (name, own), gradient in zip(weights.items(), tape.gradient(got, layer.weights), strict=True):
        way = np.random.default_rng(0).standard_normal(own.shape)
        up, down = (expected(weights | {name: own + size * way}).sum() for size in (1e-7, -1e-7))
        close(np.sum(gradient * way), (up - down) / 2e-7, 1e-3)


def test_they_start_as_their_papers_say():
    lru_cell, block = L.LRUCell(500, min_radius=0.4, max_radius=0.9, max_phase=1.0), L.Mamba()
    lru_cell.build((None, 2))
    radius = np.exp(-np.exp(lru_cell.nu_log))
    assert (
        0.4 <= radius.min() < 0.42
        and 0.88 < radius.max() <= 0.9
        and 0.9 < np.exp(lru_cell.theta_log).max() <= 1
    )
    close(np.exp(lru_cell.gamma_log), np.sqrt(1 - radius**2))
    block.build((None, None, 40))
    weights = {own.name: own.numpy() for own in block.weights}
    delta = np.log1p(np.exp(weights["delta_bias"]))
    assert 0.001 <= delta.min() < delta.max() <= 0.1 and weights["delta_kernel"].shape == (3, 80)
    close(np.exp(weights["a_log"]).T, [np.arange(1, 17)] * 80)


def test_mamba_streams_with_a_state_of_fixed_size():
    model = randomize(vs.Sequential([keras.Input((None, 3), ragged=True), L.Mamba()]))
    (row,), states, steps = draw([7], 3), None, []
    for start, stop in ((0, 1), (1, 1), (1, 3), (3, 7)):
        output, states = vs.step(model, [row[start:stop]], states)
        steps.append(output.values)
        assert [own.shape for own in states] == [(1, 96), *[(1, 6)] * 3]
    close(np.concatenate(steps), model(vs.ragged([row])).values)


@pytest.mark.parametrize(
    "make", [lambda: L.MinGRUCell(0), lambda: L.LRUCell(2, min_radius=1.0), lambda: L.Mamba(expand=1.5)]
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match="Expected"):
        make()
