"""Losses and metrics with no wrapper see [rows, steps, ...]. The reference is Keras on one row at a time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, close, draw, slow
from keras import ops

import varseq_tf as vs
from varseq_tf._compat import keras_names
from varseq_tf.losses.per_step import Bare

LENGTHS = [5, 0, 2, 4]
OUTPUTS, LABELS = ([np.abs(row) / 4 + 0.1 for row in draw(LENGTHS, 3, seed=seed)] for seed in (0, 1))
Y, REAL, WEIGHTS = vs.ragged(LABELS), [0, 2, 3], np.array([2.0, 7.0, 0.0, 0.5], "float32")
K = keras.losses


def worst_step(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred), axis=1)


def changes(y_true, y_pred):
    return ops.mean(ops.square(ops.diff(y_pred - y_true, axis=1)), -1)


def running(y_true, y_pred):
    return ops.mean(ops.abs(ops.cumsum(y_pred - y_true, 1)), -1)


def mean_change(y_true, y_pred):
    return ops.mean(changes(y_true, y_pred))


def squares(y_true, y_pred):
    return (y_true - y_pred) ** 2


def identity(features=(3,)):
    return vs.Sequential([keras.Input((None, *features), ragged=True), keras.layers.Identity()])


def check(loss, labels, outputs, weights=None, each=None, masked=False):
    """The value and the gradient are those of the mean over all the values that the rows give alone."""
    ragged, each = vs.ragged(outputs), each or getattr(loss, "call", loss)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(flat := ragged.flat_values)
        y_pred = ragged.with_flat_values(flat)
        found = [
            tf.reshape(each(tf.constant(labels[i], tf.float32)[None], y_pred[i][None]), [-1])
            * (1 if weights is None else weights[i])
            for i in REAL
        ]
        expected = tf.reduce_mean(tf.concat(found, 0))
        y_true = vs.ragged(labels) if isinstance(labels, list) else labels
        if masked:
            y_true, y_pred = y_true.to_tensor(), y_pred.to_tensor(np.nan)
            keras_names.with_mask(y_pred, tf.sequence_mask(LENGTHS))
        got = Bare(loss)(y_true, y_pred, vs.ragged(weights) if isinstance(weights, list) else weights)
    close(got, expected)
    close(*(tf.convert_to_tensor(tape.gradient(value, flat)) for value in (got, expected)))


@pytest.mark.parametrize(
    "loss",
    [
        worst_step,
        changes,
        running,
        squares,
        lambda t, p: ops.sum(squares(t, p), (1, 2)) / p.shape[1],
        lambda t, p: squares(t, p)[:, -1],
        lambda t, p: squares(t, p[:, ::-1]),
        lambda t, p: squares(t, p) * ops.cast(ops.shape(p)[1], "float32"),
        lambda t, p: ops.einsum("btf,bsf->bt", t, p),
        K.CosineSimilarity(axis=1),
        K.CategoricalCrossentropy(axis=1),
        K.CategoricalCrossentropy(axis=2),
        K.Dice(axis=(1, 2)),
        K.Tversky(axis=1),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_values_and_gradients(loss):
    check(loss, LABELS, OUTPUTS)
    check(loss, LABELS, OUTPUTS, WEIGHTS, masked=True)


@pytest.mark.parametrize(
    "loss",
    [
        K.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
        K.categorical_crossentropy,
        K.CategoricalHinge(),
        K.KLDivergence(),
        K.CosineSimilarity(),
    ],
)
def test_the_last_axis_may_be_the_steps(loss):
    check(loss, [row[:, 0] / row[:, 0].sum() for row in LABELS], [row[:, 0] for row in OUTPUTS], WEIGHTS)


def test_the_number_of_a_step_as_the_label_of_a_row():
    loss = K.SparseCategoricalCrossentropy(from_logits=True)
    check(loss, np.array([4, 0, 1, 0]), [row[:, 0] for row in OUTPUTS], WEIGHTS)


@pytest.mark.parametrize(
    "reduce", [ops.mean, tf.function(tf.reduce_sum), lambda x: ops.sum(x / ops.cast(ops.size(x), "float32"))]
)
@pytest.mark.parametrize("loss", [worst_step, changes, squares])
def test_a_reduction_over_the_rows_is_over_the_batch(loss, reduce):
    each = np.concatenate([np.ravel(loss(LABELS[i][None], OUTPUTS[i][None])) for i in REAL])
    bare = Bare(lambda *pair: reduce(loss(*pair)))
    close(bare(Y, vs.ragged(OUTPUTS)), reduce(each))
    close(bare(Y[1:2], vs.ragged(OUTPUTS)[1:2]), 0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, p: ops.sqrt(ops.mean(squares(t, p))),
        lambda t, p: tf.reduce_mean(tf.boolean_mask(squares(t, p), t > 0.3)),
        lambda t, p: ops.mean(squares(t[..., :2], ops.softmax(p)[..., 1:]), -1),
        lambda t, p: K.sparse_categorical_crossentropy(ops.argmax(t, -1), p),
        lambda t, p: K.categorical_crossentropy(t, p, from_logits=True) + K.huber(t, p) + K.hinge(t, p),
        tf.function(lambda t, p: tf.reduce_mean(tf.abs(t - p))),
        lambda t, p: ops.einsum("...f,...f->...", t, p[..., ::-1]),
        "dice",
    ],
)
def test_a_loss_that_treats_each_step_by_itself_leaves_steps_out(loss):
    labels = Y.with_values(tf.where(tf.range(11)[:, None] % 3 == 1, np.nan, Y.values))
    for weights in (None, WEIGHTS, Y[..., 0]):
        close(*(kind(loss)(labels, vs.ragged(OUTPUTS), weights) for kind in (Bare, vs.losses.PerStep)))


def test_labels_may_lack_the_axis_of_one_feature():
    y_true, y_pred = Y[..., 0], vs.ragged(OUTPUTS)[..., :1]
    close(
        Bare(lambda t, p: 2 * K.mean_squared_error(t, p))(y_true, y_pred, y_true),
        Bare("mse")(y_true, y_pred, 2 * y_true),
    )
    close(Bare(lambda t, p: K.Huber()(t, p))(y_true, y_pred), Bare("huber")(y_true, y_pred))
    rows = [row[:, 0] for row in LABELS], [row[:, :1] for row in OUTPUTS]
    check(lambda t, p: ops.sqrt(K.mean_squared_error(t, p)), *rows)


def test_a_mean_after_an_operation_that_runs_on_each_row_is_over_the_batch():
    def all_but_the_best(y_true, y_pred):
        return ops.sort(squares(y_true, y_pred), axis=1)[:, 1:]

    with pytest.warns(UserWarning, match="exact but slow"):
        check(lambda *pair: ops.mean(all_but_the_best(*pair)), LABELS, OUTPUTS, each=all_but_the_best)


def test_sequences_of_sequences():
    y_pred = tf.RaggedTensor.from_row_lengths(vs.ragged([OUTPUTS[i] for i in REAL]), [2, 0, 1])
    close(Bare(squares)(0 * y_pred, y_pred), np.mean(y_pred.flat_values**2))
    close(
        Bare(lambda t, p: ops.max(p - t, 2))(0 * y_pred, y_pred), np.mean([OUTPUTS[i].max(0) for i in REAL])
    )


def test_weights_at_each_step_and_rows_with_no_label():
    check(running, LABELS, OUTPUTS, [row[:, 0] for row in LABELS])
    labels = vs.ragged([*LABELS[:3], LABELS[3] * np.nan])
    close(Bare(worst_step)(labels, vs.ragged(OUTPUTS)), Bare(worst_step)(Y[:3], vs.ragged(OUTPUTS[:3])))


def test_the_logits_of_a_softmax_are_used():
    def loss(y_true, y_pred):
        return ops.max(K.sparse_categorical_crossentropy(y_true, y_pred), axis=1)

    model = vs.Sequential([keras.Input((None, 2), ragged=True), keras.layers.Activation("softmax")])
    y_pred = model(vs.ragged([np.array([[0, 50], [0, 1]], "float32")]))
    close(Bare(loss)(vs.ragged([[0, 0]]), y_pred, np.ones(1)), 50)
    close(Bare(lambda *pair: K.sparse_categorical_crossentropy(*pair))(vs.ragged([[0, 1]]), y_pred), 25.15663)


class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__()
        self.total, self.rows = (self.add_variable((), "zeros") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.mean(worst_step(y_true, y_pred), -1)))
        self.rows.assign_add(ops.cast(ops.shape(y_true)[0], "float32"))

    def result(self):
        return self.total / self.rows


class MeanOf(keras.metrics.Mean):
    def __init__(self, function):
        super().__init__(function.__name__)
        self.function = function

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(self.function(y_true, y_pred), sample_weight)


@pytest.mark.parametrize("eagerly", [False, slow(True)])
def test_the_logs_do_not_depend_on_the_batch_size(eagerly):
    def mean(function, weights=(1, 1, 1, 1)):
        each = [np.ravel(function(LABELS[i][None], OUTPUTS[i][None])) for i in REAL]
        return np.average(
            np.concatenate(each), weights=np.repeat(np.take(weights, REAL), list(map(len, each)))
        )

    model, cosine = identity(), keras.metrics.CosineSimilarity(axis=1)
    metrics = [worst_step, Worst(), MeanOf(changes), MeanOf(squares), mean_change, cosine]
    model.compile("sgd", mean_change, metrics=metrics, run_eagerly=eagerly)
    expected = list(map(mean, [changes, worst_step, worst_step, changes, squares, changes]))
    for size in (1, 3):
        close(model.evaluate(OUTPUTS, LABELS, size, 0), [*expected, -mean(K.CosineSimilarity(axis=1).call)])
    model.compile("sgd", "mse", weighted_metrics=[changes, MeanOf(squares)], run_eagerly=eagerly)
    got = model.evaluate(OUTPUTS, LABELS, 3, 0, WEIGHTS)[1:]
    close(got, [mean(changes, WEIGHTS), mean(squares, WEIGHTS)])


@pytest.mark.parametrize("is_users", [False, slow(True)])
@pytest.mark.filterwarnings("ignore:.*exact but slow")
def test_a_table_of_steps_against_steps_trains(is_users):
    heads = [np.arange(n)[::-1] // 2 for n in LENGTHS]
    words = keras.Input((None, 3), ragged=True)
    arcs = ops.einsum("bif,bjf->bij", words, keras.layers.Dense(3)(words))
    stock, model = keras.Model(words, arcs), vs.Model(words, arcs)
    loss = K.SparseCategoricalCrossentropy(from_logits=True, ignore_class=None if is_users else 1)
    with tf.GradientTape() as tape:
        pairs = [(heads[i], stock(OUTPUTS[i][None])[0]) for i in REAL]
        counted = np.concatenate(heads) != (-1 if is_users else 1)
        expected = tf.reduce_mean(tf.concat([loss.call(*pair) for pair in pairs], 0)[counted])
    kernel = model.weights[0] - tape.gradient(expected, model.weights[0])
    hits = np.concatenate([np.argmax(table, -1) == head for head, table in pairs])[counted]
    model.compile(
        keras.optimizers.SGD(1.0),
        (lambda *pair: loss.call(*pair)) if is_users else loss,
        metrics=["accuracy"],
    )
    logs = model.fit(OUTPUTS, heads, verbose=0).history
    close([logs["loss"][0], logs["accuracy"][0]], [expected, hits.mean()])
    close(model.weights[0], kernel)


@pytest.mark.parametrize(
    ("loss", "weights", "words"),
    [
        (worst_step, Y[..., 0], "no value for each step"),
        (changes, Y[..., 0], "no value for each step"),
        (mean_change, WEIGHTS, "no value for each row"),
        (lambda t, p: ops.mean(squares(t, p), 0), None, "reduces the rows but not the steps"),
        (lambda t, p: ops.sum(squares(t, p)) / p.shape[1], None, "differs from row to row"),
        (lambda t, p: tf.cond(tf.size(t) > 0, lambda: ops.sum(p), lambda: 0.0), None, "inside a branch"),
        (lambda t, p: tf.einsum("nf,nf->n", t, p), None, "vs.losses.PerStep"),
        (lambda t, p: np.mean(t.numpy()) * p, None, "vs.losses.PerStep"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*exact but slow")
def test_what_has_no_right_value_is_refused(loss, weights, words):
    with pytest.raises(ValueError, match=words):
        Bare(loss)(Y, vs.ragged(OUTPUTS), weights)


def test_gaps_and_chunks_are_refused_along_the_steps():
    gaps = Y.with_values(tf.where(tf.range(11)[:, None] == 1, np.nan, Y.values))
    with pytest.raises(FAILURES, match="row 0 has steps whose label is missing"):
        Bare(worst_step)(gaps, vs.ragged(OUTPUTS))
    model = vs.Sequential([keras.Input((None, 3), ragged=True), keras.layers.Dense(3)])
    model.compile("sgd", squares, metrics=[squares])
    model.fit(OUTPUTS, LABELS, chunk_steps=2, verbose=0)
    for options in ({"loss": worst_step}, {"loss": squares, "metrics": [worst_step]}):
        model.compile("sgd", **options)
        with pytest.raises(ValueError, match=r"'worst_step' works along the steps.*chunk_steps"):
            model.fit(OUTPUTS, LABELS, chunk_steps=2, verbose=0)


def test_a_metric_that_keeps_tensors_needs_the_wrapper():
    class Keeping(keras.Metric):
        def update_state(self, y_true, y_pred, sample_weight=None):
            self.last = y_pred

        def result(self):
            return ops.sum(self.last)

    model = identity()
    model.compile("sgd", "mse", metrics=[Keeping()], run_eagerly=True)
    with pytest.raises(ValueError, match=r"vs.metrics.PerStep.*outside its variables"):
        model.evaluate(OUTPUTS, LABELS, verbose=0)
