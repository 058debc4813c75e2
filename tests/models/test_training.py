"""Losses, metrics and models."""

import time
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, classifier, close, draw, draw_ids, randomize, tagger

import varseq_tf as vs
from varseq_tf._compat import keras_names

LENGTHS = [5, 1, 0, 9, 2, 2, 7, 3]
ROWS, TAGS, CLASSES = draw(LENGTHS, 3), draw_ids(LENGTHS, 4), np.arange(8) % 4
X, Y = vs.ragged(ROWS), vs.ragged(TAGS)
LOSS = "sparse_categorical_crossentropy"
L = vs.layers


def step_losses(model):
    return -np.log(model(X).values.numpy()[np.arange(sum(LENGTHS)), Y.values])


@pytest.mark.parametrize("labels", ["ragged", "padded"])
@pytest.mark.parametrize("outputs", ["ragged", "masked"])
@pytest.mark.parametrize("weights", ["none", "rows", "steps", "padded steps"])
def test_per_step_weighs_real_steps_in_any_form(labels, outputs, weights):
    model = tagger()
    by_step, by_row = vs.ragged(draw(LENGTHS, seed=5)) ** 2, np.arange(8.0)
    weight, flat = {
        "none": (None, np.ones(sum(LENGTHS))),
        "rows": (by_row, np.repeat(by_row, LENGTHS)),
        "steps": (by_step, by_step.values),
        "padded steps": (by_step.to_tensor(np.nan, shape=[8, 12]), by_step.values),
    }[weights]
    y_pred = model(X)
    if outputs == "masked":
        y_pred = keras_names.with_mask(
            y_pred.to_tensor(np.nan, shape=[8, 12, 4]), tf.sequence_mask(LENGTHS, 12)
        )
    y_true = Y if labels == "ragged" else Y.to_tensor(-1, shape=[8, 12])
    close(vs.losses.PerStep(LOSS)(y_true, y_pred, weight), np.mean(step_losses(model) * flat))
    metric = vs.metrics.PerStep("accuracy")
    metric.update_state(y_true, y_pred, weight)
    close(metric.result(), np.average(np.argmax(model(X).values, 1) == Y.values, weights=flat))


@pytest.mark.parametrize("pred_shape", [(), (1,)])
def test_regression_and_binary_metrics_average_steps_not_rows(pred_shape):
    truth, predicted = (
        vs.ragged([[1.0, 1, 1, 0], [0.0]]),
        vs.ragged([np.full((n, *pred_shape), 0.75) for n in (4, 1)]),
    )
    for identifier, expected in [("mse", 0.2625), (keras.metrics.BinaryAccuracy(), 0.6), ("accuracy", 0.6)]:
        close(vs.metrics.PerStep(identifier)(truth, predicted), expected)
    close(vs.losses.PerStep(keras.losses.MeanSquaredError(reduction="sum"))(truth, predicted), 1.3125)


def test_no_steps_give_a_loss_of_zero_and_zero_gradients():
    model = tagger()
    with tf.GradientTape() as tape:
        loss = vs.losses.PerStep(LOSS)(Y[2:3], model(X[2:3]))
    assert loss.shape == () and loss == 0
    assert not any(np.any(gradient) for gradient in tape.gradient(loss, model.trainable_weights))


@pytest.mark.parametrize("traced", [False, True])
def test_label_lengths_are_checked_row_by_row(traced):
    loss = tf.function(vs.losses.PerStep("mse")) if traced else vs.losses.PerStep("mse")
    with pytest.raises(FAILURES, match="In row 1 the output has 3 steps, but the labels have 2"):
        loss(vs.ragged(draw([1, 2, 3], 1)), vs.ragged(draw([1, 3, 2], 1)))


def test_per_step_in_a_plain_keras_model_trains_and_loads_compiled(tmp_path):
    model = tagger(keras.Sequential)
    model.compile(
        "adam",
        vs.losses.PerStep(keras.losses.SparseCategoricalCrossentropy()),
        metrics=[
            vs.metrics.PerStep("accuracy"),
            vs.metrics.PerStep(keras.metrics.SparseTopKCategoricalAccuracy(2)),
        ],
    )
    data = vs.data.batches(ROWS, TAGS)
    model.fit(data, verbose=0, shuffle=False)
    model.save(tmp_path / "model.keras")
    logs = keras.saving.load_model(tmp_path / "model.keras").evaluate(data, verbose=0, return_dict=True)
    assert logs == pytest.approx(model.evaluate(data, verbose=0, return_dict=True)) and len(logs) == 3
    close(logs["loss"], step_losses(model).mean())


def two_heads():
    inputs, extra = keras.Input((None, 3), ragged=True, name="steps"), keras.Input((2,), name="extra")
    steps = L.GRU(4, return_sequences=True, kernel_regularizer="l2", activity_regularizer="l2")(inputs)
    tags = L.TimeDistributed(keras.layers.Dense(4, "softmax"), name="tags")(steps)
    final = keras.layers.Concatenate()([L.FinalState(bidirectional=False)(steps), extra])
    return randomize(vs.Model([inputs, extra], [tags, keras.layers.Dense(4, "softmax", name="kind")(final)]))


def test_evaluate_gives_one_answer_at_any_batch_size_and_order():
    model, extra = two_heads(), draw([8], 2)[0]
    model.compile(
        "sgd",
        {"tags": LOSS, "kind": LOSS},
        {"tags": 1.0, "kind": 0.5},
        {"tags": ["accuracy"], "kind": ["accuracy"]},
    )
    tags, kind = model([X, tf.constant(extra)])
    expected = {
        "tags_loss": keras.losses.SparseCategoricalCrossentropy()(Y.values, tags.values),
        "kind_loss": keras.losses.SparseCategoricalCrossentropy()(CLASSES, kind),
        "tags_accuracy": np.mean(np.argmax(tags.values, 1) == Y.values),
        "kind_accuracy": np.mean(np.argmax(kind, 1) == CLASSES),
    }
    expected["loss"] = expected["tags_loss"] + 0.5 * expected["kind_loss"] + sum(model.losses)
    for size in (1, 3, 8):
        all_close(model.evaluate([ROWS, extra], [TAGS, CLASSES], size, 0, return_dict=True), expected)
    shuffled = vs.data.batches(
        {"steps": ROWS, "extra": extra}, {"tags": TAGS, "kind": CLASSES}, max_tokens=9, shuffle=True
    )
    all_close(model.evaluate(shuffled, verbose=0, return_dict=True), expected)
    all_close(model.predict([ROWS, extra], batch_size=3, verbose=0), [tags, kind])


@pytest.mark.slow
def test_a_masked_model_takes_lists_or_any_padding_and_predicts_ragged():
    ragged = tagger()
    model = vs.Sequential(
        [keras.Input((None, 3)), keras.layers.Masking(-7.0), ragged.layers[0], ragged.layers[1].layer]
    )
    model.compile("sgd", LOSS)
    for x, y in [
        (ROWS, TAGS),
        *((X.to_tensor(-7.0, shape=[8, n, 3]), Y.to_tensor(shape=[8, n])) for n in (9, 20)),
    ]:
        close(model.evaluate(x, y, batch_size=3, verbose=0), step_losses(ragged).mean())
        close(model.predict(x, batch_size=3, verbose=0), ragged(X))


@pytest.mark.parametrize("form", ["lists", "dataset", "one-hot"])
def test_class_weight_weighs_each_step(form):
    model = tagger()
    model.compile(keras.optimizers.SGD(0.0), "categorical_crossentropy" if form == "one-hot" else LOSS)
    data = {
        "lists": (ROWS, TAGS),
        "dataset": (vs.data.batches(X, Y),),
        "one-hot": (ROWS, [np.eye(4)[t] for t in TAGS]),
    }
    loss = model.fit(*data[form], class_weight={0: 3.0, 2: 0.5}, verbose=0).history["loss"][0]
    close(loss, np.mean(step_losses(model) * np.array([3, 1, 0.5, 1])[Y.values]))


def test_fit_on_lists_with_validation_and_callbacks_and_no_warnings():
    model = classifier()
    model.compile(keras.optimizers.SGD(0.0), "categorical_crossentropy", metrics=["accuracy"])
    one_hot, stop = list(np.eye(4)[CLASSES]), keras.callbacks.EarlyStopping("val_loss", min_delta=1e-3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        history = model.fit(
            ROWS, one_hot, 4, 9, 0, [stop], validation_split=0.25, class_weight={1: 2}
        ).history
    losses = -np.log(model(X).numpy()[range(8), CLASSES])
    close(history["val_loss"], [losses[6:].mean()] * 2)
    close(history["loss"], [np.mean((losses * (1 + (CLASSES == 1)))[:6])] * 2)
    close(
        model.fit(ROWS, one_hot, validation_data=(ROWS, one_hot), verbose=0).history["val_loss"],
        [losses.mean()],
    )


def test_fit_reads_each_example_once_an_epoch_and_never_into_the_next():
    epoch, seen = tf.Variable(0), []

    def note(x, y):
        tf.numpy_function(lambda *read: seen.append(read), [epoch, y], [])
        return x, y % 4

    def begin(number, _):
        time.sleep(0.05)  # time enough for a pipeline to run ahead
        epoch.assign(number)

    model = classifier()
    model.compile("sgd", LOSS)
    data = vs.data.batches(ROWS, np.arange(8), batch_size=3, shuffle=True, seed=0).map(note)
    model.fit(data, epochs=3, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=begin)])
    orders = [tuple(row for number, rows in seen if number == own for row in rows) for own in range(3)]
    assert list(map(sorted, orders)) == [list(range(8))] * 3 and len(set(orders)) == 3


def test_the_on_batch_methods():
    model = tagger()
    model.compile("sgd", LOSS)
    close(model.predict_on_batch(ROWS), model(X))
    before = step_losses(model).mean()
    close([model.test_on_batch(ROWS, TAGS), model.train_on_batch(ROWS, TAGS)], [before] * 2)
    assert step_losses(model).mean() < before


@keras.saving.register_keras_serializable("tests")
class Imperative(vs.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rnn, self.head = (
            L.GRU(4, return_sequences=True),
            L.TimeDistributed(keras.layers.Dense(4, "softmax")),
        )

    def call(self, x):
        return self.head(self.rnn(x))


def functional(kind=vs.Model):
    inputs = keras.Input((None, 3), ragged=True)
    return kind(
        inputs, L.TimeDistributed(keras.layers.Dense(4, "softmax"))(L.GRU(4, return_sequences=True)(inputs))
    )


def test_functional_and_imperative_subclasses_live_in_one_process():
    class Declared(vs.Model):
        pass

    bases = vs.Model.__bases__
    for model in (functional(), functional(Declared), Imperative(), functional(Declared)):
        assert isinstance(model, vs.Model) and model(X).shape == (8, None, 4)
    assert vs.Model.__bases__ == bases


@pytest.mark.slow
@pytest.mark.parametrize("make", [tagger, functional, Imperative])
def test_a_model_loads_compiled_and_resumes(make, tmp_path):
    model = make()
    model.compile("adam", LOSS, metrics=["accuracy"])
    model.fit(ROWS, TAGS, verbose=0)
    model.save(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is type(model)
    first, second = (
        own.fit(ROWS, TAGS, epochs=2, shuffle=False, verbose=0).history for own in (model, loaded)
    )
    all_close([second, loaded.get_weights()], [first, model.get_weights()])


def test_what_a_subclass_adds_to_the_loss_is_reported():
    class Dearer(Imperative):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 1

    model = Dearer()
    model.compile("sgd", LOSS)
    close(model.evaluate(ROWS, TAGS, batch_size=3, verbose=0), step_losses(model).mean() + 1)


def test_fit_traces_once_for_all_lengths():
    traces = []

    class Counting(Imperative):
        def train_step(self, data):
            traces.append(1)
            return super().train_step(data)

    model = Counting()
    model.compile("sgd", LOSS)
    model.fit(vs.data.batches(ROWS, TAGS, max_tokens=9, shuffle=True), epochs=2, verbose=0)
    assert len(traces) <= 2  # TensorFlow traces twice a function that creates variables.


@pytest.mark.parametrize(
    ("make", "x", "y", "message"),
    [
        (tagger, ROWS, CLASSES, "FinalState"),
        (classifier, ROWS, TAGS, "return_sequences=True"),
        (classifier, ROWS, CLASSES[:5], "each of the 8 sequences"),
        (classifier, draw(LENGTHS), CLASSES, "feature axis"),
        (classifier, [row.T for row in draw([5, 5], 3)], CLASSES[:2], "time_axis"),
        (classifier, ROWS, None, "no labels"),
        (classifier, [], [], "empty"),
    ],
)
def test_mistakes_in_fit_are_named(make, x, y, message):
    model = make()
    model.compile("sgd", LOSS)
    with pytest.raises(FAILURES, match=message):
        model.fit(x, y, verbose=0)


def test_evaluate_lists_its_values_as_keras_does():
    results = []
    for kind in (keras.Model, vs.Model):
        inputs = keras.Input((3,))
        model = kind(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in ("tags", "intent")])
        model.compile("sgd", ["mse", "mae"], [1.0, 2.0], metrics=[["mae"], ["mse"]])
        values = model.evaluate(np.zeros((4, 3)), [np.full((4, 1), 2.0), np.full((4, 1), 3.0)], verbose=0)
        results.append((values, model.metrics_names))
    assert results[0] == results[1]


def test_an_infinite_loss_is_reported_as_infinite():
    model = Imperative()
    model.compile("sgd", "mse")
    assert model.evaluate(ROWS, [np.full((n, 4), 1e30) for n in LENGTHS], 3, verbose=0) == np.inf


def test_a_subclass_with_its_own_metrics_or_step():
    class Listed(Imperative):
        @property
        def metrics(self):
            return [self.mean]

        def __init__(self):
            super().__init__()
            self.mean = keras.metrics.Mean(name="own")

        def compute_loss(self, *args, **kwargs):
            self.mean.update_state(loss := super().compute_loss(*args, **kwargs))
            return loss

    class Stepped(Imperative):
        def test_step(self, data):
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            self.metrics[0].update_state(2 * loss)
            return {metric.name: metric.result() for metric in self.metrics}

    for model, name, factor in [(Listed(), "own", 1), (Stepped(), "loss", 2)]:
        model.compile("sgd", LOSS)
        logs = model.evaluate(ROWS, TAGS, verbose=0, return_dict=True)
        all_close(logs, {name: factor * step_losses(model).mean()})
