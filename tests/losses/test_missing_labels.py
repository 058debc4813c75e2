"""A step's label that is NaN is neither scored nor counted. Classes, outputs and horizons are lined up."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, draw, draw_ids, randomize, slow, tagger

import varseq_tf as vs

LENGTHS = [4, 0, 3, 1, 5]
X, TAGS = draw(LENGTHS, 3), draw_ids(LENGTHS, 4)
GAPS = [np.where(row[:, 0] > 0.2, np.nan, tags) for row, tags in zip(X, TAGS, strict=True)]
KNOWN = ~np.isnan(np.concatenate(GAPS))
LOSS = "sparse_categorical_crossentropy"


def losses_of(model):
    chances = model(vs.ragged(X)).values.numpy()
    return -np.log(chances[np.arange(len(chances)), np.concatenate(TAGS)]), chances


def test_losses_and_metrics_are_means_over_the_known_steps():
    def all_right(y_true, y_pred):
        return keras.ops.all(y_true == keras.ops.cast(keras.ops.argmax(y_pred, -1), y_true.dtype), axis=1)

    model = tagger()
    model.compile("sgd", LOSS, metrics=["accuracy", vs.metrics.PerSequence(all_right)])
    each, chances = losses_of(model)
    hits = chances.argmax(1) == np.concatenate(TAGS)
    by_row = zip(*(np.split(flags, np.cumsum(LENGTHS)[:-1]) for flags in (hits, KNOWN)), strict=True)
    rows = [len(hit) and hit[known].all() for hit, known in by_row if known.any() or not len(hit)]
    for size in (1, 5):
        close(model.evaluate(X, GAPS, size, 0), [each[KNOWN].mean(), hits[KNOWN].mean(), np.mean(rows)])
    close(model.evaluate(X, [tags * np.nan for tags in TAGS], verbose=0), [0, 0, 0])


def test_gradients_are_those_of_the_known_steps():
    scores = tf.Variable(np.concatenate(draw(LENGTHS, 4)))
    with tf.GradientTape(persistent=True) as tape:
        chances = tf.nn.softmax(scores)
        got = vs.losses.PerStep(LOSS)(vs.ragged(GAPS), tf.RaggedTensor.from_row_lengths(chances, LENGTHS))
        expected = keras.losses.SparseCategoricalCrossentropy()(np.concatenate(TAGS)[KNOWN], chances[KNOWN])
    close(got, expected)
    close(tape.gradient(got, scores), tf.convert_to_tensor(tape.gradient(expected, scores)))


def test_dense_steps_may_be_missing_too():
    x, y = np.stack(draw([3, 3], 2)), np.stack(draw([3, 3], 2, seed=1))
    y[0, 1] = y[1, 2] = np.nan
    model = vs.Sequential([keras.Input((3, 2)), keras.layers.Identity()])
    model.compile("sgd", "mse", metrics=["mae"])
    close(model.evaluate(x, y, 1, 0), [np.nanmean((x - y) ** 2), np.nanmean(np.abs(x - y))])


@pytest.mark.parametrize("form", ["steps", slow("padded"), slow("rows")])
def test_class_weights_multiply_sample_weights(form):
    model, given = tagger(), [np.abs(row[:, 1]) for row in X]
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    weights = {"steps": given, "padded": vs.ragged(given).to_tensor(), "rows": np.arange(5.0)}[form]
    flat = np.repeat(weights, LENGTHS) if form == "rows" else np.concatenate(given)
    expected = losses_of(model)[0] * flat * np.where(np.concatenate(TAGS) == 2, 3, 1)
    history = model.fit(X, GAPS, sample_weight=weights, class_weight={2: 3}, verbose=0).history
    close(history["loss"][0], expected[KNOWN].mean())


def test_a_class_axis_that_is_ragged_too():
    y_true = tf.ragged.constant([[[1.0, 0.0], [0.0, 1.0]], [], [[0.0, 1.0]]])
    y_pred = tf.ragged.constant([[[0.5, 0.5], [0.8, 0.2]], [], [[0.1, 0.9]]])
    expected, loss = -np.log([0.5, 0.2, 0.9]).mean(), vs.losses.PerStep("categorical_crossentropy")
    for labels, outputs in [(y_true, y_pred), (y_true, vs.ragged(y_pred)), (vs.ragged(y_true), y_pred)]:
        close(loss(labels, outputs), expected)
    close(tf.function(loss)(y_true, y_pred), expected)
    close(loss(y_true.values, y_pred.values), expected)
    close(vs.losses.PerStep(LOSS)(tf.ragged.constant([[0, 1], [], [1]]), y_pred), expected)
    close(vs.losses.PerStep(lambda t, p: -tf.reduce_sum(t * tf.math.log(p), -1))(y_true, y_pred), expected)
    for name in ("accuracy", keras.metrics.CategoricalAccuracy()):
        metric = vs.metrics.PerStep(name)
        metric.update_state(y_true, y_pred)
        close(metric.result(), 2 / 3)
    uneven = tf.ragged.constant([[[0.5, 0.5], [1.0]]])
    with pytest.raises(ValueError, match="same number of classes"):
        loss(uneven, uneven)
    close(vs.losses.PerStep("mae")(uneven, uneven * 0), 2 / 3)


def gap(y_true, y_pred):
    return keras.ops.mean(keras.ops.abs((y_true[0] - y_true[1]) - (y_pred[0] - y_pred[1])), -1)


@pytest.mark.parametrize("losses", [[gap, ("mse", "mae")], slow([gap, (None, "mae")])])
def test_a_loss_over_several_outputs_is_as_in_keras(losses):
    def scores(kind):
        inputs = keras.Input((3,))
        model = randomize(kind(inputs, tuple(keras.layers.Dense(1, name=name)(inputs) for name in "ab")))
        model.compile("sgd", losses)
        x, first, second = draw([4], 3)[0], *draw([4, 4], 1)
        return model.evaluate(x, (first, second), verbose=0, return_dict=True)

    got, expected = scores(vs.Model), scores(keras.Model)
    assert sorted(got) == sorted(expected)
    close([got[name] for name in expected], list(expected.values()))


def test_a_loss_over_several_outputs_gets_their_real_steps():
    inputs = keras.Input((None, 3), ragged=True)
    model = randomize(vs.Model(inputs, (keras.layers.Dense(1)(inputs), keras.layers.Dense(1)(inputs))))
    model.compile("sgd", [gap, (None, None)])
    first, second = (output.values.numpy()[:, 0] for output in model(vs.ragged(X)))
    expected = np.nanmean(np.abs(np.concatenate(GAPS) - np.concatenate(TAGS) * 2 - first + second))
    labels = [tags[:, None] for tags in GAPS], [2.0 * tags[:, None] for tags in TAGS]
    close(model.evaluate(X, labels, 1, 0), expected)
    mixed = vs.Model(inputs, (keras.layers.Dense(1)(inputs), vs.layers.GRU(1)(inputs)))
    mixed.compile("sgd", [gap, (None, None)])
    with pytest.raises(ValueError, match="Give each output its own loss"):
        mixed.evaluate(X, (labels[0], np.ones((5, 1))), verbose=0)


class Squared(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return keras.ops.mean((y_true - y_pred) ** 2, -1)


@pytest.mark.parametrize(
    ("loss", "features"),
    [
        (lambda y_true, y_pred: (y_true - y_pred) ** 2, 2),
        (lambda y_true, y_pred: (y_true[:, 0] - y_pred) ** 2, 2),
        slow(lambda y_true, y_pred: (y_true - y_pred[:, None]) ** 2, 2),
        slow(Squared(), 1),
    ],
)
def test_a_users_loss_compares_each_window_with_its_own_target(loss, features):
    model = vs.Sequential([keras.Input((None, features), ragged=True), vs.layers.GlobalPooling1D("last")])
    model.compile("sgd", loss, metrics=["mae"])
    (x,) = draw([6], features)
    changes = np.diff(x, axis=0)
    close(
        model.evaluate(vs.data.windows([x], steps=1), verbose=0),
        [np.mean(changes**2), np.abs(changes).mean()],
    )


@pytest.mark.parametrize("horizon", [1, slow(2)])
def test_a_window_may_lack_its_targets(horizon):
    layers = [vs.layers.GlobalPooling1D("last"), *[keras.layers.RepeatVector(2)] * (horizon - 1)]
    model = vs.Sequential([keras.Input((None, 1), ragged=True), *layers])
    model.compile("sgd", "mse", metrics=["mae"])
    (x,) = draw([7], 1)
    y = np.where(np.arange(7)[:, None] % 3, x, np.nan)
    errors = np.array([y[end : end + horizon] - x[end - 1] for end in range(1, 8 - horizon)])
    got = model.evaluate(vs.data.windows([x], [y], steps=1, horizon=horizon, batch_size=2), verbose=0)
    close(got, [np.nanmean(errors**2), np.nanmean(np.abs(errors))])


@pytest.mark.parametrize("reduce", [lambda errors: errors, lambda errors: keras.ops.mean(errors, -1)])
def test_a_users_loss_on_dense_steps_leaves_the_missing_ones_out(reduce):
    y, outputs = np.abs(np.stack(draw([2] * 3, 2))), tf.Variable(np.stack(draw([2] * 3, 2, seed=1)))
    y[0, 1] = y[2] = np.nan
    known, weights = ~np.isnan(y[..., 0]), np.array([2, 3, 4], "float32")

    def errors(y_true, y_pred):
        return keras.ops.abs(keras.ops.log(y_true) - y_pred)

    loss = vs.losses.PerStep(lambda *pair: reduce(errors(*pair)))
    with tf.GradientTape(persistent=True) as tape:
        got = tf.function(loss)(tf.constant(y), outputs * 1, tf.constant(weights))
        expected = tf.reduce_mean(errors(y[known], outputs[known]) * weights[np.nonzero(known)[0], None])
    close(got, expected)
    close(tape.gradient(got, outputs), tf.convert_to_tensor(tape.gradient(expected, outputs)))
    with pytest.raises(ValueError, match="a value for each step"):
        vs.losses.PerStep(lambda *pair: keras.ops.mean(errors(*pair), 1))(tf.constant(y), outputs * 1)
