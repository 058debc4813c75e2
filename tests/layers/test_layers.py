"""The layers that do not recur, each against its own reference."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, draw_ids, randomize
from hypothesis import given, settings
from hypothesis import strategies as st

import varseq_tf as vs
from varseq_tf._compat import keras_names

ROWS = draw([4, 0, 1, 3], 3)
X = vs.ragged(ROWS)
L = vs.layers


def test_final_state_equals_return_state():
    output, forward, _, backward, _ = L.Bidirectional(L.LSTM(4, return_sequences=True, return_state=True))(X)
    close(L.FinalState(bidirectional=True)(output), tf.concat([forward, backward], 1))
    output, state = L.GRU(4, return_sequences=True, return_state=True, go_backwards=True)(X)
    close(L.FinalState(bidirectional=False)(output), state)


def steps(units=2, **options):
    return L.GRU(units, return_sequences=True, **options)


@pytest.mark.parametrize(
    ("make", "flag", "message"),
    [
        (lambda: [steps()], True, "Pass bidirectional=False"),
        (lambda: [L.Bidirectional(steps())], False, "Pass bidirectional=True"),
        (
            lambda: [L.Bidirectional(steps()), L.TimeDistributed(keras.layers.Dropout(0.1))],
            False,
            "Pass bidirectional=True",
        ),
        (lambda: [keras.Sequential([L.Bidirectional(steps())])], False, "Pass bidirectional=True"),
        (lambda: [L.Bidirectional(steps(), merge_mode="sum")], True, "needs 'concat'"),
        (
            lambda: [L.Bidirectional(steps(), backward_layer=steps(4, go_backwards=True))],
            True,
            "unequal widths",
        ),
        (lambda: [L.GRU(2)], False, "return_sequences=True"),
    ],
)
def test_final_state_refuses_a_flag_that_the_graph_contradicts(make, flag, message):
    with pytest.raises(ValueError, match=message):
        keras.Sequential([keras.Input((None, 3), ragged=True), *make(), L.FinalState(bidirectional=flag)])


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    size=st.integers(1, 4),
    padding=st.sampled_from(["valid", "same", "causal"]),
    spacing=st.sampled_from([{}, {"strides": 2}, {"strides": 3}, {"dilation_rate": 2}, {"groups": 2}]),
)
def test_conv1d_equals_keras_on_each_row(lengths, size, padding, spacing):
    rows = draw(lengths, 4)
    ours, theirs = (
        module.Conv1D(6, size, padding=padding, activation="tanh", **spacing) for module in (L, keras.layers)
    )
    for layer in (ours, theirs):
        layer.build((None, None, 4))
        randomize(layer)
    span = (size - 1) * spacing.get("dilation_rate", 1) + 1
    for row, got in zip(rows, ours(vs.ragged(rows)), strict=True):
        fits = len(row) >= (span if padding == "valid" else 1)
        close(got, theirs(row[None])[0] if fits else np.zeros((0, 6)))
        if fits:
            close(ours(row[None]), theirs(row[None]))


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("mean", np.mean),
        ("max", np.max),
        ("sum", np.sum),
        ("first", lambda r, _: r[0]),
        ("last", lambda r, _: r[-1]),
    ],
)
def test_pooling(mode, pool):
    close(L.GlobalPooling1D(mode)(X), [pool(row, 0) if len(row) else np.zeros(3) for row in ROWS])


@pytest.mark.parametrize("scale", [0.5, 300])
def test_attention_pooling(scale):
    layer = L.AttentionPooling1D(5)
    layer.build(X.shape)
    kernel, bias, query = randomize(layer, scale=scale).get_weights()
    for row, got in zip(ROWS, layer(X), strict=True):
        scores = np.tanh(row @ kernel + bias) @ query
        weights = np.exp(scores - scores.max(initial=-np.inf))
        close(got, (weights / weights.sum() * row).sum(0), 1e-4)


def test_sums_over_millions_of_steps_do_not_drift():
    count = 3_000_000
    x = vs.ragged([np.full((count, 1), 0.7, "float32")])
    for layer, expected in [("mean", 0.7), ("sum", 0.7 * count)]:
        close(L.GlobalPooling1D(layer)(x), [[expected]])
    close(L.AttentionPooling1D(1)(x), [[0.7]])
    steps, vector = keras.Input((None, 1), ragged=True), keras.Input((1,))
    with tf.GradientTape() as tape:
        tape.watch(scale := tf.ones([1, 1]))
        scaled = vs.Model([steps, vector], steps * vector[:, None])([x, scale]).values
    close(tape.gradient(scaled, scale), [[0.7 * count]])


def test_time_distributed_batch_normalization_sees_only_real_steps():
    layer = L.TimeDistributed(keras.layers.BatchNormalization(momentum=0))
    layer(X.to_tensor(99.0), mask=tf.sequence_mask(X.row_lengths()), training=True)
    close(layer.layer.moving_mean, X.values.numpy().mean(0))
    tf.function(layer)(X[1:2], training=True)
    close(layer.layer.moving_mean, X.values.numpy().mean(0))


def test_time_distributed_dropout_acts_in_training_only():
    layer = L.TimeDistributed(keras.layers.Dropout(0.5))
    assert (layer(X, training=True).values.numpy() == 0).any()
    close(layer(X), X)


def test_words_inside_sentences():
    sentences = [draw_ids([3, 1, 0], 8), [], draw_ids([5], 8, seed=1)]
    sentences = [[word + 1 for word in sentence] for sentence in sentences]
    word = keras.Sequential([keras.layers.Embedding(9, 3, mask_zero=True), L.Bidirectional(L.LSTM(2))])
    model = vs.Sequential(
        [keras.Input((None, None), dtype="int32", ragged=True), L.TimeDistributed(word), L.GRU(2)]
    )
    got = model(vs.ragged(sentences, ragged_rank=2))
    for sentence, row in zip(sentences[::2], got[::2], strict=True):
        close(row, model.layers[1](tf.concat([word(letters[None]) for letters in sentence], 0)[None])[0])
    assert not got[1].numpy().any()


def test_a_nested_mask_reaches_the_inner_layer():
    embed, inner = keras.layers.Embedding(9, 3, mask_zero=True), L.TimeDistributed(L.GRU(2))
    nested = vs.ragged([[[1, 2], [3]], [[4, 5, 6]]], ragged_rank=2)
    close(L.ToRagged()(inner(embed(nested.to_tensor()))), inner(embed(nested)))


def test_to_padded_gives_keras_layers_their_mask():
    padded = L.ToPadded()(X)
    close(padded, X.to_tensor())
    np.testing.assert_array_equal(keras_names.get_mask(padded), tf.sequence_mask([4, 0, 1, 3]))
    model = vs.Sequential(
        [keras.Input((None, 3), ragged=True), L.ToPadded(), keras.layers.GlobalAveragePooling1D()]
    )
    close(model(vs.ragged(ROWS[2:])), [row.mean(0) for row in ROWS[2:]])


def path_scores(crf, scores):
    """Every path's score, by enumeration."""
    transitions, start, end = (weight.value for weight in (crf.transitions, crf.start, crf.end))
    return {
        path: start[path[0]]
        + end[path[-1]]
        + sum(scores[t, tag] for t, tag in enumerate(path))
        + sum(transitions[a, b] for a, b in itertools.pairwise(path))
        for path in itertools.product(range(3), repeat=len(scores))
    }


def test_crf_equals_enumeration():
    crf, tags = randomize(L.CRF(3), scale=2), draw_ids([4, 0, 1, 3], 3)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X.values)
        got = crf.log_likelihood(X, vs.ragged(tags))
        loss = vs.losses.PerStep("sparse_categorical_crossentropy")(vs.ragged(tags), crf(X))
        tables = [path_scores(crf, X[row]) if len(tags[row]) else {(): tf.zeros([])} for row in range(4)]
        expected = tf.stack(
            [
                t[tuple(own)] - tf.reduce_logsumexp(list(t.values()))
                for t, own in zip(tables, tags, strict=True)
            ]
        )
    close(got, expected)
    close(loss, -tf.reduce_sum(expected) / 8)
    sources = [X.values, *crf.trainable_weights]
    all_close(tape.gradient(got, sources), tape.gradient(expected, sources))
    all_close([-8 * g for g in tape.gradient(loss, sources)], tape.gradient(expected, sources))
    best = [list(max(table, key=table.get)) for table in tables]
    assert crf.decode(X).to_list() == best
    assert [np.argmax(row, 1).tolist() for row in crf(X).numpy()] == best
    with pytest.raises(FAILURES, match="tags from 0 to 2"):
        crf.log_likelihood(X, vs.ragged(tags) + 1)


CROSSENTROPY = keras.losses.sparse_categorical_crossentropy


class CallableLoss:
    def __call__(self, y_true, y_pred):
        return CROSSENTROPY(y_true, y_pred)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "loss", [lambda *pair: CROSSENTROPY(*pair), functools.partial(CROSSENTROPY, axis=-1), CallableLoss()]
)
def test_a_crf_takes_a_loss_that_cannot_be_serialized(loss):
    crf, tags = L.CRF(3), vs.ragged(draw_ids([4, 0, 1, 3], 3))
    crf.build(X.shape)
    expected = -tf.reduce_sum(randomize(crf).log_likelihood(X, tags)) / 8
    close(vs.losses.PerStep(loss)(tags, crf(X)), expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [vs.Sequential, keras.Sequential])
def test_a_crf_learns_transitions_through_fit(kind):
    """The scores say nothing, so only the transitions can learn that tags go 0, 1, 2, 0, ..."""
    y = [np.arange(n) % 3 for n in (7, 0, 1, 5, 6)]
    model = kind([keras.Input((None, 3), ragged=True), L.CRF(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(0.3), vs.losses.PerStep(loss), metrics=[vs.metrics.PerStep("accuracy")]
    )
    data = vs.data.batches([np.zeros((len(row), 3)) for row in y], y)
    logs = model.fit(data, epochs=10, verbose=0, shuffle=False).history
    assert (
        logs["loss"][0] == pytest.approx(np.log(3)) and logs["loss"][-1] < 0.1 and logs["accuracy"][-1] == 1
    )
