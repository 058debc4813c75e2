"""Labels that must not be read, labels that are padded, and losses on whole rows."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, classifier, close, draw, draw_ids, randomize, tagger
from keras import ops

import varseq_tf as vs

LENGTHS = [6, 3, 0, 5, 3]
ROWS, TAGS = draw(LENGTHS, 3), draw_ids(LENGTHS, 4)
X = vs.ragged(ROWS)
KEPT = [np.arange(n) % 3 != 1 for n in LENGTHS[:-1]] + [np.zeros(3, bool)]
FLAT_KEPT, FLAT_TAGS = np.concatenate(KEPT), np.concatenate(TAGS)
LOSS = "sparse_categorical_crossentropy"
L = vs.layers


def hidden(labels, value):
    return [np.where(kept, own, value) for kept, own in zip(KEPT, labels, strict=True)]


def losses_and_hits(model):
    chances = model(X).values.numpy()
    return -np.log(chances[np.arange(len(chances)), FLAT_TAGS]), chances.argmax(1) == FLAT_TAGS


@pytest.mark.slow
@pytest.mark.parametrize("junk", [np.nan, -100])
def test_a_step_of_weight_zero_is_never_read(junk):
    model, other = tagger(), tagger()
    losses, hits = losses_and_hits(model)
    weights = [own * 2.0 for own in KEPT]
    share = FLAT_KEPT.mean() if np.isnan(junk) else 1  # A missing label does not count in the divisor.
    for own, labels, counted in [(model, hidden(TAGS, junk), share), (other, TAGS, 1)]:
        own.compile(
            keras.optimizers.SGD(0.01 * counted), LOSS, metrics=["accuracy"], weighted_metrics=["acc"]
        )
        got = own.evaluate(ROWS, labels, batch_size=1, sample_weight=weights, verbose=0)
        close(got, [np.mean(2 * losses * FLAT_KEPT) / counted, *[hits[FLAT_KEPT].mean()] * 2])
        own.fit(ROWS, labels, sample_weight=weights, shuffle=False, verbose=0)
    all_close(model.get_weights(), other.get_weights())


def test_weight_zero_hides_a_nan_on_a_row_or_in_a_dense_output():
    labels, weights = np.array([[1.0], [np.nan], [3.0]]), np.array([1.0, 0, 1])
    for shape, count in [((3, 1), 3), ((1, 3, 1), 2)]:  # A row counts in the divisor, and a step does not.
        model = vs.Sequential([keras.Input(shape[1:]), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse", metrics=["mae"])
        data = np.ones(shape), labels.reshape(shape), weights.reshape(shape[:-1])
        close(model.train_on_batch(*data), [10 / count, 2])
        step = 0.01 * 2 * (1 + 3) / count  # SGD's rate, times the gradient from the two labels that count
        all_close(model.get_weights(), [np.full((1, 1), step), np.full(1, step)])


@pytest.mark.parametrize(
    "make",
    [
        keras.losses.SparseCategoricalCrossentropy,
        lambda **options: vs.losses.PerStep(keras.losses.SparseCategoricalCrossentropy(**options)),
        lambda **options: functools.partial(keras.losses.sparse_categorical_crossentropy, **options),
    ],
)
def test_ignored_steps_count_in_neither_the_loss_nor_the_metrics(make):
    model = tagger()
    losses, hits = losses_and_hits(model)
    model.compile("sgd", make(ignore_class=-100), metrics=["accuracy"])
    for size in (1, 5):
        got = model.evaluate(ROWS, hidden(TAGS, -100), size, verbose=0)
        close(got, [losses[FLAT_KEPT].mean(), hits[FLAT_KEPT].mean()])


def test_ignored_rows_and_dense_steps():
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    for model, x, y in [
        (classifier(), ROWS, np.array([0, -1, -1, 2, 3])),
        (tagger(), np.stack(ROWS[1::3]), np.array([[0, -1, -1], [1, 2, 3]])),
    ]:
        chances = model.predict(x, verbose=0)[y >= 0]
        model.compile("sgd", loss, metrics=["accuracy"])
        expected = [loss(y[y >= 0], chances), np.mean(chances.argmax(1) == y[y >= 0])]
        close(model.evaluate(x, y, batch_size=1, verbose=0), expected)


def test_a_crf_sums_over_the_tags_that_it_must_not_read():
    crf, scores = randomize(L.CRF(3), scale=2), vs.ragged(draw([4, 0, 2], 3))
    tags = [[-1, 2, -1, 0], [], [1, -1]]

    def marginal(row):
        paths = list(itertools.product(*(range(3) if tag < 0 else [tag] for tag in tags[row])))
        repeated = tf.gather(scores, [row] * len(paths))
        return tf.reduce_logsumexp(crf.log_likelihood(repeated, vs.ragged(paths)))

    y = vs.ragged(tags)
    with tf.GradientTape(persistent=True) as tape:
        expected = -(marginal(0) + marginal(2))
        ignored = 3 * vs.losses.PerStep(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))(
            y, crf(scores)
        )
        weighted = 6 * vs.losses.PerStep(LOSS)(y, crf(scores), tf.cast(y >= 0, tf.float32))
    for got in (ignored, weighted):
        close(got, expected)
        all_close(*(tape.gradient(own, crf.trainable_weights) for own in (got, expected)))


def test_a_layer_after_a_crf_keeps_its_loss_or_is_refused():
    crf = randomize(L.CRF(3, name="tags"))
    y = draw_ids(LENGTHS, 3)

    def loss(*more):
        model = vs.Sequential([keras.Input((None, 3), ragged=True), crf, *more])
        model.compile("sgd", LOSS)
        return model.evaluate(ROWS, y, verbose=0)

    close(loss(L.ToPadded(), L.ToRagged()), -np.sum(crf.log_likelihood(X, vs.ragged(y))) / sum(LENGTHS))
    with pytest.raises(ValueError, match="after CRF 'tags'"):
        loss(keras.layers.Dense(3))


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["lists", "pre", "post"])
@pytest.mark.parametrize("labels", ["pre", "post"])
def test_padded_labels_are_aligned_rightly_or_refused(inputs, labels):
    ragged = tagger()
    layers = [keras.layers.Masking(), ragged.layers[0], keras.layers.Reshape((-1, 5)), ragged.layers[1]]
    model = vs.Sequential([keras.Input((None, 3)), *layers])
    model.compile("sgd", LOSS)
    x = ROWS if inputs == "lists" else keras.utils.pad_sequences(ROWS, dtype="float32", padding=inputs)
    y = keras.utils.pad_sequences(TAGS, padding=labels)
    if labels == inputs.replace("lists", "post"):
        close(model.evaluate(x, y, verbose=0), losses_and_hits(ragged)[0].mean())
    else:
        with pytest.raises(FAILURES, match="padded on another side"):
            model.evaluate(x, y, verbose=0)


def worst_step(y_true, y_pred):
    return ops.mean(ops.max(ops.abs(y_pred - y_true), axis=1), axis=-1)


def rmse(y_true, y_pred):
    return ops.sqrt(ops.mean((y_pred - y_true) ** 2))


def roughness(y_true, y_pred):
    return ops.mean((y_pred[:, 1:] - y_pred[:, :-1]) ** 2, axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "form"),
    [
        (worst_step, "padded"),
        (rmse, "ragged"),
        (roughness, "padded"),
        (keras.losses.Dice(), "ragged"),
        ("mse", "ragged"),
    ],
)
def test_per_sequence_is_the_mean_of_the_rows_alone(loss, form):
    model, labels, weights = tagger(), draw(LENGTHS, 4, seed=1), np.array([1.0, 2, 1, 0, 0.5], "float32")
    labels[3] = labels[3] * np.nan
    y = vs.ragged(labels) if form == "ragged" else vs.ragged(labels).to_tensor()
    with tf.GradientTape(persistent=True) as tape:
        got = vs.losses.PerSequence(loss)(y, model(X), weights)
        function = keras.losses.get(loss)
        rows = [
            tf.reduce_mean(function(labels[i][None], model(ROWS[i][None]))) * weights[i] for i in (0, 1, 4)
        ]
        expected = sum(rows) / 5
    close(got, expected)
    all_close(*(tape.gradient(own, model.trainable_weights) for own in (got, expected)))
    model.compile(keras.optimizers.SGD(0.0), vs.losses.PerSequence(loss))
    close(model.fit(X, y, 2, sample_weight=weights, verbose=0).history["loss"], [expected])


def test_per_sequence_labels_keep_their_own_lengths_or_stand_for_the_row():
    def gap(y_true, y_pred):
        return ops.sum(y_pred, axis=(1, 2)) - ops.sum(ops.reshape(y_true, [ops.shape(y_pred)[0], -1]), axis=1)

    model = tagger()
    model.compile("sgd", vs.losses.PerSequence(gap))
    close(model.evaluate(ROWS, [[1.0], [], [7.0], [1.0] * 9, [2.0, 2.0]], verbose=0), (17 - 14) / 5)
    close(model.evaluate(ROWS, np.ones(5), verbose=0), (17 - 4) / 5)
    with pytest.raises(ValueError, match="one weight for each row"):
        vs.losses.PerSequence("mse")(X, X, X[..., 0])


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", [False, True])
def test_a_column_of_labels_or_weights_may_be_a_list(pipeline):
    model, y, weights = classifier(), [[0], [2], [1], [3], [2]], [[1.0], [2.0], [3.0], [4.0], [5.0]]
    model.compile(keras.optimizers.SGD(0.0), LOSS, metrics=["accuracy"])

    def fit(*data, **options):
        data = [vs.data.batches(*data)] if pipeline else data
        return model.fit(*data[:2], sample_weight=(*data, None, None)[2], verbose=0, **options).history

    all_close(fit(ROWS, y, weights), fit(ROWS, np.ravel(y), np.ravel(weights)))
    all_close(*(fit(ROWS, own, class_weight={2: 5.0}) for own in (y, np.ravel(y))))


@pytest.mark.parametrize("options", [{}, {"class_weight": {0: 2.0}}])
def test_text_labels_are_named(options):
    for model, y in [(classifier(), list("abcde")), (tagger(), [["a"] * n for n in LENGTHS])]:
        model.compile("sgd", LOSS)
        with pytest.raises(ValueError, match="labels that are numbers, got text"):
            model.fit(ROWS, y, verbose=0, **options)
