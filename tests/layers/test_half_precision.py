"""The package's cells keep their memory under every policy of half precision."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import draw, slow

import varseq_tf as vs

L = vs.layers
RING = {"min_radius": 0.999, "max_radius": 0.9999, "max_phase": 0.3}
LAYERS = {
    "LRU": lambda **options: L.RNN(L.LRUCell(8, **RING), True, **options),
    "stacked": lambda **options: L.RNN([L.LRUCell(8, **RING), L.MinGRUCell(4)], True, **options),
    "MinGRU": lambda **options: L.RNN(L.MinGRUCell(8), True, **options),
    "LayerNormLSTM": lambda **options: L.RNN(L.LayerNormLSTMCell(8), True, **options),
    "Mamba": L.Mamba,
}
POLICIES = ["bfloat16", "mixed_float16", "mixed_bfloat16", "float16"]


def model(name, policy, **options):
    keras.config.set_dtype_policy(policy)
    try:
        keras.utils.set_random_seed(0)
        rows = 1 if options.get("stateful") else None
        return vs.Sequential([keras.Input((None, 4), rows, ragged=True), LAYERS[name](**options)])
    finally:
        keras.config.set_dtype_policy("float32")


def with_reference(name, policy, **options):
    half, full = model(name, policy, **options), model(name, "float32")
    if name == "MinGRU":
        half.layers[0].cell.bias.assign([-6.0] * 8 + [1.0] * 8)  # a slow gate
    full.set_weights([own.astype("float32") for own in half.get_weights()])
    return half, full


def error(got, expected):
    got, expected = np.asarray(got, float), np.asarray(expected, float)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "policy", "engine"),
    [
        *((name, POLICIES[index % 4], "native") for index, name in enumerate(LAYERS)),
        *(slow(name, POLICIES[-index % 4], "portable") for index, name in enumerate(LAYERS)),
    ],
)
def test_long_rows_stay_near_float32(name, policy, engine):
    half, full = with_reference(name, policy, engine=engine)
    scale, steps = (100, 12) if name == "LayerNormLSTM" else (1, 2000)  # Its variance would overflow.
    x = vs.ragged([row * scale for row in draw([steps, 0, 3], 4)])

    def run(own):
        with tf.GradientTape() as tape:
            output = own(x).values
            loss = tf.reduce_sum(tf.cast(output, tf.float32)[-9:] ** 2) / 64
        return output, tf.concat(
            [tf.reshape(tf.cast(g, tf.float32), [-1]) for g in tape.gradient(loss, own.weights)], 0
        )

    found = [tf.function(run, autograph=False)(half), run(full)]
    assert found[0][0].dtype == half.layers[0].compute_dtype
    assert max(map(error, *found)) < 0.03


@pytest.mark.parametrize("policy", POLICIES)
def test_the_rates_of_fading_are_float32(policy):
    weights = [own for name in ("LRU", "Mamba") for own in model(name, policy).weights]
    rates = [own for own in weights if own.name.endswith(("_log", "skip", "delta_bias"))]
    assert len(rates) == 6 and all(own.dtype == "float32" and np.isfinite(own).all() for own in rates)


@pytest.mark.parametrize(("name", "policy"), [("LRU", "bfloat16"), slow("MinGRU", "mixed_bfloat16")])
def test_states_are_not_rounded_between_chunks(name, policy):
    x, (half, _), states = vs.ragged(draw([30], 4)), with_reference(name, policy), None
    stateful = model(name, policy, stateful=True)
    stateful.set_weights(half.get_weights())
    for start in range(0, 30, 10):
        _, states = vs.step(half, x[:, start : start + 10], states)
        stateful(x[:, start : start + 10])
    _, whole = vs.step(half, x)
    for got in (keras.tree.flatten(states), stateful.layers[0].states):
        assert max(map(error, got, keras.tree.flatten(whole))) < 1e-5


def test_a_cell_runs_in_keras_own_rnn():
    cell, x = L.MinGRUCell(3, dtype="mixed_bfloat16"), np.stack(draw([5, 5], 4))
    theirs = keras.layers.RNN(cell, dtype="mixed_bfloat16")(x)
    assert error(theirs, L.RNN(cell, dtype="mixed_bfloat16")(x)) < 0.03
