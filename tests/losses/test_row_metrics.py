"""Metrics on whole rows, with and without the wrapper."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, close, draw, slow
from keras import ops

import varseq_tf as vs
from varseq_tf._compat import keras_names

TAGS = [[0, 1, 2, 1, 0], [2, 2], [], [1, 0, 0], [0, 2]]
X = [np.eye(3, dtype="float32")[row] for row in TAGS]
Y = [[1, *TAGS[0][1:]], *TAGS[1:]]  # One tag of the first row is wrong.
LOSS = "sparse_categorical_crossentropy"


def whole_row(y_true, y_pred):
    return ops.all(ops.equal(ops.cast(y_true, "int64"), ops.cast(ops.argmax(y_pred, -1), "int64")), axis=-1)


class WholeRow(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.cast(whole_row(y_true, y_pred), "float32"), sample_weight)


def tagger(*more):
    return vs.Sequential([keras.Input((None, 3), ragged=True), keras.layers.Softmax(), *more])


@pytest.mark.parametrize("form", ["ragged", "masked"])
@pytest.mark.parametrize(
    ("make", "by_row"),
    [
        (lambda: whole_row, [0, 1, 0, 1, 1]),
        (WholeRow, [0, 1, 0, 1, 1]),
        (lambda: "accuracy", [0.8, 1, 0, 1, 1]),
    ],
)
def test_it_is_a_weighted_mean_over_rows(make, by_row, form):
    metric, y_true, y_pred = vs.metrics.PerSequence(make()), vs.ragged(Y), vs.ragged(X)
    if form == "masked":
        y_true = y_true.to_tensor(-1)
        y_pred = keras_names.with_mask(y_pred.to_tensor(np.nan), y_true >= 0)
    close(metric(y_true, y_pred), np.mean(by_row))
    metric.reset_state()
    metric.update_state(vs.ragged(Y)[:0], vs.ragged(X)[:0])
    close(metric(y_true, y_pred, np.arange(5.0)), np.average(by_row, weights=np.arange(5)))


@pytest.mark.parametrize("more", [list, slow(lambda: [vs.layers.CRF(3)])])
@pytest.mark.filterwarnings("error::UserWarning")
def test_in_a_model_beside_metrics_of_steps(more):
    model = tagger(*more())
    wrapped = [vs.metrics.PerSequence(whole_row), vs.metrics.PerSequence(WholeRow(), "object")]
    model.compile("sgd", LOSS, metrics=["accuracy", *wrapped, vs.metrics.ErrorRate(None)])
    for size in (1, 2, 5):
        logs = model.evaluate(X, Y, size, verbose=0, return_dict=True)
        del logs["loss"]
        all_close(logs, {"accuracy": 11 / 12, "whole_row": 0.6, "object": 0.6, "error_rate": 1 / 12})


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ignored", "ignored and padded", "weight 0"])
def test_steps_that_the_loss_never_reads_are_taken_out(how):
    labels = [[-1, *TAGS[0][1:]], [-1, -1], [], [1, -1, 2], TAGS[4]]  # right, left out, empty, wrong, right
    weights = [[float(tag >= 0) for tag in row] for row in labels] if how == "weight 0" else np.arange(1.0, 6)
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=None if how == "weight 0" else -1)
    model, weighted = tagger(), [] if how == "weight 0" else [vs.metrics.PerSequence(whole_row, "weighted")]
    model.compile("sgd", loss, metrics=[vs.metrics.PerSequence(whole_row)], weighted_metrics=weighted)
    labels = vs.ragged(labels).to_tensor(7) if "padded" in how else labels
    logs = model.evaluate(X, labels, 2, 0, weights, return_dict=True)
    close(logs["whole_row"], 2 / 4)
    if weighted:
        close(logs["weighted"], (1 + 5) / (1 + 3 + 4 + 5))
    else:
        model.compile("sgd", loss, weighted_metrics=[vs.metrics.PerSequence(whole_row)])
        with pytest.raises(ValueError, match="Move it from `weighted_metrics`"):
            model.evaluate(X, labels, 2, 0, weights)


@pytest.mark.filterwarnings("error::UserWarning")
def test_without_the_wrapper_an_empty_row_is_not_counted():
    model = tagger()
    model.compile("sgd", LOSS, metrics=[whole_row, WholeRow()])
    close(model.evaluate(X, Y, 2, verbose=0)[1:], [3 / 4, 3 / 4])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_random_loss_and_a_metric_that_adds_steps_up():
    def noisy(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) * tf.random.uniform([], 1, 2)

    class Right(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(ops.sum(keras.metrics.sparse_categorical_accuracy(y_true, y_pred)))

    model = tagger()
    model.compile("sgd", noisy, metrics=[Right()])
    assert model.evaluate(X, Y, verbose=0)[1] == 11


def test_one_number_at_each_step_meets_its_own_label():
    class Squared(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return (y_true - y_pred) ** 2

    inputs, rows = keras.Input((None, 3), ragged=True), draw([4, 0, 2], 3)
    model = vs.Model(inputs, inputs[..., 0])
    model.compile("sgd", Squared(), metrics=[lambda a, b: ops.abs(a - b)])
    close(model.evaluate(rows, [row[:, 0] + 0.5 for row in rows], verbose=0), [0.25, 0.5])


@pytest.mark.parametrize("wrapper", [vs.metrics.PerStep, vs.metrics.PerSequence])
def test_early_stopping_knows_which_way_is_better(wrapper):
    model = tagger()
    model.compile(
        "sgd",
        LOSS,
        metrics=[wrapper("accuracy"), wrapper(keras.metrics.SparseCategoricalCrossentropy(name="own"))],
        run_eagerly=True,
    )
    model.evaluate(X, Y, verbose=0)
    for name, is_up in [("accuracy", True), ("own", False)]:
        stopping = keras.callbacks.EarlyStopping(name)
        stopping.set_model(model)
        stopping.on_epoch_end(0, {name: 0.5})
        assert stopping.monitor_op(1.0, 0.0) == is_up
