"""vs.step gives, chunk by chunk, what the model gives whole."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, close, draw, draw_ids, randomize, slow

import varseq_tf as vs
from varseq_tf.streaming import kept_traces

pytestmark = pytest.mark.filterwarnings("error:Model .* runs eagerly")
L, K = vs.layers, keras.layers
X, MEMORY, VECTORS = (
    vs.ragged(draw([7, 0, 2, 20], 4)),
    vs.ragged(draw([3, 2, 0, 5], 4, seed=1)),
    tf.constant(draw([4], 4)[0]),
)


def decoder(x, memory, vector):
    memory = L.Bidirectional(L.GRU(2, return_sequences=True))(memory)
    h = L.LSTM(4, return_sequences=True)(x, initial_state=[L.FinalState(bidirectional=True)(memory), vector])
    return h + L.AdditiveAttention()([h, memory])


def transformer(x, memory, vector):
    h = L.PositionEmbedding(20)(x) + L.RepeatLike()([vector, x])
    h += L.MultiHeadAttention(2, 2)(h, h, use_causal_mask=True)
    return K.LayerNormalization()(h + L.MultiHeadAttention(2, 2)(h, L.PositionEmbedding()(memory)))


def nested(*inputs):
    return model_of(decoder)(list(inputs))


def classifier(x, memory, vector):
    h = L.Conv1D(4, 3, padding="causal")(x * L.GlobalPooling1D("mean")(memory)[:, None])
    h = L.AdditiveAttention()([h, h], use_causal_mask=True)
    return L.RNN([K.GRUCell(4), K.GRUCell(4)])(h, initial_state=[vector, 2 * vector])


def model_of(function):
    inputs = [keras.Input((None, 4), ragged=True), keras.Input((None, 4), ragged=True), keras.Input((4,))]
    return randomize(vs.Model(inputs, function(*inputs)))


@pytest.mark.parametrize("traced", [False, slow(True)])
@pytest.mark.parametrize("function", [decoder, transformer, nested, classifier])
def test_chunks_equal_the_whole(function, traced):
    model, pieces, states = model_of(function), [], None

    def step(chunk, states):
        return vs.step(model, [chunk, MEMORY, VECTORS], states)

    step = tf.function(step, autograph=False, reduce_retracing=True) if traced else step
    for chunk in (X[:, :0], X[:, :1], X[:, 1:5], X[:, 5:]):
        output, states = step(chunk, states)
        pieces.append(output)
    close(output if function is classifier else tf.concat(pieces, 1), model([X, MEMORY, VECTORS]))


def test_rows_of_the_states_can_be_reordered():
    model, order = model_of(transformer), [3, 3, 0]
    _, states = vs.step(model, [X[:, :3], MEMORY, VECTORS])
    chosen = [tf.gather(own, order) for own in (X[:, 3:], MEMORY, VECTORS, *states)]
    close(vs.step(model, chosen[:3], chosen[3:])[0], tf.gather(model([X, MEMORY, VECTORS])[:, 3:], order))


def test_lists_of_ids_and_states_from_another_copy_of_the_model(tmp_path):
    layers = [keras.Input((None,), dtype="int32"), K.Embedding(9, 3, mask_zero=True), L.LSTM(2)]
    model, rows = randomize(vs.Sequential(layers)), draw_ids([4, 2], 9)
    model.save(tmp_path / "model.keras")
    _, states = vs.step(model, [row[:2] for row in rows])
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    close(
        vs.step(loaded, [row[2:] for row in rows], [own.numpy() for own in states])[0],
        model.predict(rows, verbose=0),
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: L.Bidirectional(L.GRU(2), name="both")(x), "'both'.* looks ahead"),
        (lambda x: L.MultiHeadAttention(1, 2, name="all")(x, x), "'all'.* or else causal"),
        (lambda x: L.RepeatLike(name="code")([L.GRU(2)(x), x]), "'code'.* when the row has ended"),
        (lambda x: K.ZeroPadding1D(name="pad")(x), "'pad'.* after the steps"),
    ],
)
def test_the_layer_that_cannot_step_is_named(function, message):
    x = keras.Input((None, 4), ragged=True)
    with pytest.raises(ValueError, match=message):
        vs.step(vs.Model(x, function(x)), X)


def test_wrong_states_are_refused():
    model = vs.Sequential([keras.Input((None, 4), ragged=True), L.LSTM(2)])
    _, states = vs.step(model, X)
    with pytest.raises(ValueError, match="Expected the 2 states"):
        vs.step(model, X, states[:1])
    with pytest.raises(FAILURES, match="one row for each sequence"):
        vs.step(model, X[:2], states)
    for wrong in ([[[1.0], [1.0, 2.0]]] * 2, [None, None], "states", [1.0, 2.0]):
        with pytest.raises(ValueError, match="Expected state 0 to be"):
            vs.step(model, X, wrong)
    with pytest.raises(ValueError, match="a state with 2 axes"):
        vs.step(model, X, [own[0].numpy().tolist() for own in states])


@pytest.mark.parametrize(("rows", "steps"), [(4, 3), slow(4, 0), slow(0, 3)])
def test_states_from_json(rows, steps):
    """With no rows or no steps so far, the lists have fewer axes than the states."""
    model, x = model_of(classifier), [own[:rows] for own in (X, MEMORY, VECTORS)]
    _, states = vs.step(model, [x[0][:, :steps], *x[1:]])
    states = json.loads(json.dumps([own.numpy().tolist() for own in states]))
    close(vs.step(model, [x[0][:, steps:], *x[1:]], states)[0], model([X, MEMORY, VECTORS])[:rows])


def test_threads_share_the_first_traces(monkeypatch):
    model = randomize(vs.Sequential([keras.Input((None, 4), ragged=True), K.GRU(2)]))
    traces, program, start = [], kept_traces.Program, threading.Barrier(8)
    monkeypatch.setattr(kept_traces, "Program", lambda *args, **kw: traces.append(0) or program(*args, **kw))

    def client(cut):
        start.wait()
        return vs.step(model, X[:, cut:], vs.step(model, X[:, :cut])[1])[0]

    with ThreadPoolExecutor(8) as pool:
        for output in pool.map(client, range(8)):
            close(output, model(X))
    assert len(traces) == 2  # without states, and with them


def test_a_clone_takes_weights_and_steps():
    model = randomize(vs.Sequential([keras.Input((None, 4), ragged=True), K.GRU(2)]))
    clone = vs.Sequential.from_config(model.get_config())
    clone.set_weights(model.get_weights())
    close(vs.step(clone, X)[0], model(X))


def test_a_model_resets_its_stateful_layers_and_step_leaves_them_alone():
    layers = [L.GRU(3, stateful=True, return_sequences=True), keras.Sequential([L.LSTM(2, stateful=True)])]
    model = randomize(vs.Sequential([keras.Input((None, 4), batch_size=4, ragged=True), *layers]))
    model.reset_state()
    first, second = model(X), model(X)
    model.reset_state()
    model(X)
    close(vs.step(model, X)[0], first)
    model.reset_state(rows=[0])
    assert not np.allclose(first[0], second[0])
    close(model(X), np.r_[first[:1], second[1:]])
