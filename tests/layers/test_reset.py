"""`reset` cuts rows into pieces, and one RNN may read several inputs."""

import catalogue
import keras
import numpy as np
import pytest
import tensorflow as tf
from cells_by_hand import Cell
from helpers import FAILURES, all_close, close, draw, draw_ids, randomize, scatter, slow
from one_by_one import gradients_of

import varseq_tf as vs
from varseq_tf._compat import keras_names

L = vs.layers
ROWS = draw([5, 0, 3, 2], 3)
FLAGS = [np.array(own, bool) for own in ([0, 0, 1, 1, 0], [], [1, 0, 1], [0, 0])]
X, RESET = vs.ragged(ROWS), tf.ragged.constant([own.tolist() for own in FLAGS])
ALL = {"return_sequences": True, "return_state": True}


@pytest.mark.parametrize("form", ["ragged", "holes"])
@pytest.mark.parametrize(
    ("make", "states", "backward"),
    [
        (lambda: L.LSTM(2, **ALL), 2, []),
        (lambda: L.Bidirectional(L.GRU(2, **ALL)), 2, [1]),
        slow(lambda: L.Bidirectional(L.RNN(L.MinGRUCell(2), **ALL)), 2, [1]),
        slow(lambda: L.SimpleRNN(2, engine="portable", **ALL), 1, []),
    ],
)
def test_each_piece_gives_what_it_gives_as_a_row(make, states, backward, form):
    layer, initial = make(), list(map(tf.constant, draw([4] * states, 2, seed=1)))
    layer.build((None, None, 3))
    sources = [*initial, *(own.value for own in randomize(layer).trainable_weights)]

    def by_pieces():
        steps, finals = [], []
        for index, (row, flags) in enumerate(zip(ROWS, FLAGS, strict=True)):
            start = [own[index : index + 1] for own in initial]
            pieces = np.split(row, np.flatnonzero(flags[1:]) + 1)
            results = [layer(vs.ragged([own]), initial_state=start) for own in pieces]
            steps += [own[0].values for own in results]
            finals.append([results[0 if state in backward else -1][1 + state] for state in range(states)])
        return [tf.concat(steps, 0), *(tf.concat(own, 0) for own in zip(*finals, strict=True))]

    def at_once():
        if form == "ragged":
            output, *finals = layer(X, initial_state=initial, reset=RESET)
            return [output.values, *finals]
        (x, mask), (flags, _) = (
            scatter(own, n, form) for own, n in ((ROWS, 3), ([f[:, None] for f in FLAGS], 1))
        )
        output, *finals = layer(x, mask=mask, initial_state=initial, reset=flags[..., 0] != 0)
        return [output[mask], *finals]

    found = []
    for function in (at_once, by_pieces):
        with tf.GradientTape() as tape:
            tape.watch(initial)
            outputs = function()
            total = tf.add_n([tf.reduce_sum(tf.sin(own)) for own in outputs])
        found.append([outputs, gradients_of(tape, total, sources)])
    all_close(*found)


def test_the_last_output_is_that_of_the_piece_read_last():
    layer = L.Bidirectional(L.LSTM(2))
    got, (first, last) = layer(X, reset=RESET)[0], layer(vs.ragged([ROWS[0][:2], ROWS[0][3:]]))
    close(got, np.r_[last[:2], first[2:]])
    assert layer(X[:0], reset=RESET[:0]).shape == (0, 4)


@pytest.mark.parametrize("make", [lambda: L.GRU(2, return_sequences=True), L.Mamba])
def test_a_stream_goes_on_until_a_reset(make):
    inputs = [keras.Input((None, 3), ragged=True), keras.Input((None,), dtype="bool", ragged=True)]
    model, states, pieces = randomize(vs.Model(inputs, make()(inputs[0], reset=inputs[1]))), None, []
    for start in (0, 2, 4):
        output, states = vs.step(model, [own[:, start : start + 2] for own in (X, RESET)], states)
        pieces.append(output)
    close(tf.concat(pieces, 1), model.predict([ROWS, FLAGS], verbose=0))


def test_a_stateful_layer_goes_on_until_a_reset():
    plain, stateful = (L.GRU(2, return_sequences=True, stateful=own) for own in (False, True))
    for own in (plain, stateful):
        own.build((4, None, 3))
        randomize(own)
    pieces = [stateful(X[:, part], reset=RESET[:, part]) for part in np.s_[:1, 1:2, 2:]]
    close(tf.concat(pieces, 1), plain(X, reset=RESET))


def test_wrong_flags_are_refused():
    with pytest.raises(FAILURES, match="row 0 has 5 steps and 4"):
        L.GRU(2)(X, reset=RESET[:, :4])
    with pytest.raises(ValueError, match="a boolean for each step"):
        L.GRU(2)(X, reset=tf.zeros([4], tf.bool))


@pytest.mark.parametrize("engine", ["native", "portable"])
def test_several_inputs_reach_the_cell_as_a_tuple(engine):
    cell, others, (vectors,) = catalogue.Joining(), draw([5, 0, 3, 2], 2, seed=1), draw([4], 4)
    layer = L.RNN(cell, return_sequences=True, engine=engine)
    layer((X, vs.ragged(others), vectors))
    kernel, start = randomize(layer).get_weights()
    expected = []
    for a, b, vector in zip(ROWS, others, vectors, strict=True):
        state = start[0]
        expected += [state := np.tanh(np.r_[x, y, vector, state] @ kernel) for x, y in zip(a, b, strict=True)]
    close(layer((X, vs.ragged(others), vectors)).values, expected)
    (a, mask), (b, _) = scatter(ROWS, 3, "left"), scatter(others, 2, "left")
    close(layer((keras_names.with_mask(a, mask), b, vectors))[mask], expected)
    close(layer((ROWS[0][None], others[0][None], vectors[:1]))[0], expected[:5])
    with pytest.raises(FAILURES, match="equal lengths"):
        layer((X, vs.ragged(others)[:, :4], vectors))


def test_token_ids_beside_features_in_both_directions():
    class WithIds(keras.Layer):
        state_size = output_size = 3

        def build(self, shapes):
            assert [own[1:] for own in shapes] == [(3,), ()]

        def call(self, inputs, states):
            total = states[0] + inputs[0] * tf.one_hot(inputs[1], 3)
            return total, [total]

    ids = draw_ids([5, 0, 3, 2], 3)
    got = L.Bidirectional(L.RNN(WithIds()), "ave")((X, vs.ragged(ids)))
    close(got, [(row * np.eye(3)[own]).sum(0) for row, own in zip(ROWS, ids, strict=True)])


def test_states_of_zeros_start_a_stream_from_the_learnt_state():
    class Learnt(Cell):
        def get_initial_state(self, batch_size=None):
            return [tf.tile(self.start, [batch_size, 1])]

    cell = Learnt(lambda cell, x, h: (h / 2 + x,), (3,), start=(1, 3))
    cell.start.assign(np.zeros((1, 3)))
    model = vs.Sequential([keras.Input((None, 3), ragged=True), L.RNN(cell)])
    states = [0 * own for own in vs.step(model, X)[1]]
    randomize(model)
    for part in np.s_[:0, :2, 2:]:
        output, states = vs.step(model, X[:, part], states)
    close(output, model(X))
