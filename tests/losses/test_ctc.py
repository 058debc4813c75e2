"""The CTC loss against PyTorch, decoding against a count of every path, and the error rate."""

import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import FAILURES, batch, close, draw, randomize, scatter, slow

import varseq_tf as vs
from varseq_tf._compat import keras_names

SCORES = draw([7, 3, 0, 1, 12, 4], 5)
LABELS = [[1, 1, 3], [], [], [4], [2, 3, 3, 3, 1], [4, 1, 2, 3]]
X = vs.ragged(SCORES)


def pytorch(scores, labels, blank=0):
    """Each row's loss, and the gradient of their sum."""
    rows = [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in scores]
    losses = [
        torch.nn.functional.ctc_loss(
            row.log_softmax(1), torch.tensor(own, dtype=torch.long), [len(row)], [len(own)], blank, "sum"
        )
        if len(row)
        else row.sum()
        for row, own in zip(rows, labels, strict=True)
    ]
    return [loss.item() for loss in losses], torch.cat(torch.autograd.grad(sum(losses), rows))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("blank", "scale"), [(0, 1), (2, 1), (-1, 1), (0, 60)])
def test_values_and_gradients_are_pytorchs(blank, scale, traced):
    labels = [[(label + blank) % 5 for label in own] for own in LABELS]
    loss = vs.losses.CTC(blank, reduction=None)

    def run(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            values = loss(y, x)
        return values, tape.gradient(values, x.values)

    specs = [tf.RaggedTensorSpec([None, None, 5], ragged_rank=1), tf.RaggedTensorSpec([None, None], tf.int64)]
    run, y = tf.function(run, specs, autograph=False) if traced else run, tf.cast(vs.ragged(labels), tf.int64)
    for got, expected in zip(
        run(X * scale, y), pytorch([row * scale for row in SCORES], labels, blank % 5), strict=True
    ):
        close(got, expected)
    close(run(X[2:3], y[2:3])[0], [0])
    assert run(X[:0], y[:0])[1].shape == (0, 5)


@pytest.mark.parametrize("padding", [0, -1])
@pytest.mark.parametrize("form", ["right", "left", "holes"])
def test_masked_scores_and_padded_labels(form, padding):
    labels = vs.ragged(LABELS).to_tensor(padding).numpy().astype("float32")
    got = vs.losses.CTC()(labels, keras_names.with_mask(*scatter(SCORES, 5, form)))
    close(got, np.mean(pytorch(SCORES, LABELS)[0]))


def test_a_row_of_weight_0_is_never_read():
    weights, labels = np.array([2, 1, 1, 0, 0.5, 1]), [*LABELS[:3], [9, 9, 9], *LABELS[4:]]
    close(vs.losses.CTC()(labels, X, weights), np.mean(weights * pytorch(SCORES, LABELS)[0]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1], [2, 2, 1]], "Row 1 is too short for CTC: its output has 3 steps, and its labels need 4"),
        ([[1], [0, 1]], "row 1 has the label 0"),
        ([[5], [1]], "row 0 has the label 5"),
        (np.array([1, 0]), "row 1 has the label 0"),
        (np.array([[1, 0, 2], [1, 0, 0]]), "row 0 has the label 0"),
        ([[1.5], [1]], "would change the value"),
        ([[1]], "labels for 2 rows, got 1"),
        ([["a"], ["b"]], "Encode text"),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_bad_labels_are_named(labels, message, traced):
    def run():
        return vs.losses.CTC()(y, X[:2])

    y = vs.ragged(labels) if isinstance(labels, list) else tf.constant(labels)
    with pytest.raises(FAILURES, match=message):
        (tf.function(run, autograph=False) if traced else run)()


def edits(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


def spelt(path, blank=0):
    return tuple(int(label) for label, _ in itertools.groupby(path) if label != blank)


def model_of(ragged=True, activation=None):
    first = [keras.Input((None, 5), ragged=ragged), *([] if ragged else [keras.layers.Masking()])]
    return randomize(vs.Sequential([*first, keras.layers.Dense(5, activation)]))


@pytest.mark.parametrize(
    ("loss", "ragged"),
    [
        ("ctc", True),
        slow(keras.losses.CTC(), False),
        slow(keras.losses.ctc, True),
    ],
)
def test_compile_fit_evaluate_and_load(loss, ragged, tmp_path):
    model = model_of(ragged)
    model.compile(keras.optimizers.Adam(0.1), loss, metrics=[vs.metrics.ErrorRate()])
    x = SCORES if ragged else X.to_tensor().numpy()
    history = model.fit(x, LABELS, epochs=5, verbose=0).history["loss"]
    assert history[-1] < history[0]
    scores = [row.numpy() for row in model.predict(SCORES, verbose=0)]
    wrong = sum(edits(spelt(row.argmax(1)), own) for row, own in zip(scores, LABELS, strict=True))
    expected = [np.mean(pytorch(scores, LABELS)[0]), wrong / sum(map(len, LABELS))]
    close(model.evaluate(x, LABELS, batch_size=1, verbose=0), expected)
    model.save(tmp_path / "model.keras")
    close(
        keras.saving.load_model(tmp_path / "model.keras").evaluate(x, LABELS, batch_size=4, verbose=0),
        expected,
    )


def test_a_plain_keras_model_takes_the_loss_and_the_metric():
    model = keras.Sequential([keras.Input((None, 5), ragged=True), vs.layers.Conv1D(5, 1)])
    model.compile("adam", vs.losses.CTC(), metrics=[vs.metrics.ErrorRate()])
    expected = np.mean(pytorch([row.numpy() for row in model(X)], LABELS)[0])
    close(model.evaluate(vs.data.batches(SCORES, LABELS), verbose=0)[0], expected)


def test_accuracy_and_a_sigmoid_are_refused():
    model = model_of(activation="softmax")
    model.compile("adam", "ctc", metrics=["accuracy"])
    with pytest.raises(ValueError, match="ErrorRate"):
        model.evaluate(SCORES, LABELS, verbose=0)
    model = model_of(activation="sigmoid")
    model.compile("adam", "ctc")
    for run in (lambda: model.evaluate(SCORES, LABELS, verbose=0), lambda: vs.losses.CTC()(LABELS, model(X))):
        with pytest.raises(ValueError, match="sigmoid"):
            run()


@pytest.mark.parametrize(
    ("softmax", "scale"),
    [
        (keras.layers.Softmax, 1),
        (keras.layers.Softmax, 60),  # Probabilities round to 0 here, and Keras's logits are read.
        (lambda: keras.layers.Lambda(lambda x: tf.nn.softmax(x) * 1, (None, 5)), 1),
    ],
)
def test_the_loss_after_a_softmax_is_that_of_its_logits(softmax, scale):
    model, x = vs.Sequential([keras.Input((None, 5), ragged=True), softmax()]), X * scale
    losses, gradient = pytorch([row * scale for row in SCORES], LABELS)
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        got = vs.losses.CTC(reduction=None)(LABELS, model(x))
    close(got, losses)
    close(tape.gradient(got, x.values), gradient)
    model.compile("adam", "ctc")
    close(model.evaluate(x, LABELS, verbose=0), np.mean(losses))


def test_a_softmax_under_a_mask():
    model, logits = model_of(False, "softmax"), model_of()
    model.compile("adam", "ctc")
    expected = np.mean(pytorch([row.numpy() for row in logits(X)], LABELS)[0])
    close(model.evaluate(X.to_tensor().numpy(), LABELS, verbose=0), expected)


def test_early_stopping_knows_that_lower_is_better():
    model, stop = model_of(), keras.callbacks.EarlyStopping("error_rate", patience=9)
    model.compile(keras.optimizers.Adam(0.3), "ctc", metrics=[vs.metrics.ErrorRate()])
    rates = model.fit(SCORES, LABELS, epochs=6, callbacks=[stop], verbose=0).history["error_rate"]
    assert stop.best == min(rates) < max(rates)


@pytest.mark.parametrize("blank", [0, 1, -1])
def test_decoding(blank):
    rows = draw([5, 0, 1, 6, 4, 5, 0], 3)
    likeliest = []
    for row in rows:
        totals = collections.Counter()
        for path in itertools.product(range(3), repeat=len(row)):
            totals[spelt(path, blank % 3)] += np.exp(row[np.arange(len(row)), list(path)].sum())
        likeliest.append(list(totals.most_common(1)[0][0]))
    greedy = [list(spelt(row.argmax(1), blank % 3)) for row in rows]
    assert greedy != likeliest
    for scores in (rows, keras_names.with_mask(*scatter(rows, 3, "holes"))):
        assert vs.ctc_decode(scores, blank=blank).to_list() == greedy
        assert vs.ctc_decode(scores, beam_width=200, blank=blank).to_list() == likeliest


@pytest.mark.parametrize("width", [1, 4])
def test_decoding_in_a_graph_however_empty(width):
    spec = tf.RaggedTensorSpec([None, None, 5], ragged_rank=1)
    decode = tf.function(lambda x: vs.ctc_decode(x, beam_width=width), [spec], autograph=False)
    assert decode(X).dtype == tf.int32 and decode(X).to_list() == vs.ctc_decode(X, beam_width=width).to_list()
    assert decode(batch(draw([0, 0], 5), 5)).to_list() == [[], []] and decode(X[:0]).to_list() == []
    with pytest.raises(FAILURES, match="row 0 has NaN"):
        decode(X * np.nan)


def test_the_error_rate_of_label_sequences():
    metric, found, weights = (
        vs.metrics.ErrorRate(None),
        [[1, 3], [0, 2], [], [], [2, 3, 1], [4, 1, 2, 3]],
        np.arange(6.0),
    )
    metric.update_state([[], []], [[], []])
    assert metric.result() == 0
    metric.update_state(LABELS, found, weights)
    close(metric.result(), weights @ list(map(edits, found, LABELS)) / (weights @ list(map(len, LABELS))))


def test_the_error_rate_beside_a_label_at_each_step():
    model, y = model_of(activation="softmax"), [np.arange(len(row)) % 5 for row in SCORES]
    rate = vs.metrics.ErrorRate(None)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[rate, vs.metrics.PerStep("accuracy")])
    found = [row.numpy().argmax(1) for row in model(X)]
    logs = model.evaluate(SCORES[:4], y[:4], verbose=0, return_dict=True)
    close(logs["error_rate"], sum(edits(list(a), list(b)) for a, b in zip(found[:4], y, strict=False)) / 11)
    close(logs["accuracy"], np.mean(np.concatenate(found[:4]) == np.concatenate(y[:4])))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[rate, "accuracy"])
    close(model.evaluate(SCORES[:4], y[:4], verbose=0)[1:], [logs["error_rate"], logs["accuracy"]])


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("blank", [0, -1])
def test_scores_that_are_far_apart(blank, traced):
    scores, labels = [row * 900 for row in SCORES], [[label + blank for label in row] for row in LABELS]

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            losses = vs.losses.CTC(blank, reduction=None)(vs.ragged(labels), x)
        return losses, tape.gradient(losses, x.values)

    got, expected = (
        (tf.function(run) if traced else run)(vs.ragged(scores)),
        pytorch(scores, labels, blank % 5),
    )
    close(got[0], expected[0])
    close(got[1], expected[1], 1e-4)
