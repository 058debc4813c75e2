"""Many steps in one call change nothing that a user can see. The reference is a plain Keras model."""

import signal
import threading
import time
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, classifier, close, draw, draw_ids, python, randomize, slow, tagger
from keras import optimizers

import varseq_tf as vs
from varseq_tf.models import programs

LENGTHS = [5, 1, 3, 9, 2, 2, 7, 3, 4, 6]
IDS, ROWS, CLASSES = draw_ids(LENGTHS, 6), draw(LENGTHS, 3), np.arange(10) % 4
LOSS = "sparse_categorical_crossentropy"


def embedded(kind):
    layers = [keras.layers.Embedding(9, 3), vs.layers.GRU(4), keras.layers.Dense(4, "softmax")]
    return randomize(kind([keras.Input((None,), dtype="int32", ragged=True), *layers]))


def batches():
    return vs.data.batches(IDS, CLASSES, batch_size=3, shuffle=True, seed=0)


def both(run, optimizer=lambda: "sgd"):
    """What `run(model)` returns and the weights after it, for ours and for a plain model."""
    results = []
    for kind in (vs.Sequential, keras.Sequential):
        model = embedded(kind)
        model.compile(optimizer(), LOSS, metrics=["accuracy"])
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = run(model)
        ran_out = any("ran out of data" in str(own.message) for own in caught)
        results.append([result, ran_out, model.get_weights(), [v.numpy() for v in model.optimizer.variables]])
    all_close(*results, 1e-4)
    return results[0][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.Adam(0.05),
        lambda: optimizers.AdamW(
            optimizers.schedules.CosineDecay(0.05, 9), weight_decay=0.1, global_clipnorm=0.1
        ),
        lambda: optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.05), dynamic_growth_steps=2),
        slow(lambda: optimizers.Adam(0.05, amsgrad=True)),
        slow(lambda: optimizers.Adam(0.05, clipvalue=0.01)),
        slow(lambda: optimizers.RMSprop(0.01, momentum=0.5)),
        slow(lambda: optimizers.Lion(0.01)),
    ],
)
def test_every_kind_of_optimizer_trains_as_in_keras(optimizer):
    def run(model):
        # Keras's own `fit` makes iterators that it never reads, and so skips some of the shuffles.
        data = batches() if isinstance(model, vs.Model) else three_epochs()
        options = {"steps_per_epoch": 4, "validation_data": vs.data.batches(IDS, CLASSES, batch_size=4)}
        return model.fit(data, epochs=3, shuffle=False, verbose=0, **options).history

    both(run, optimizer)


def three_epochs():
    data = batches()
    seen = [batch for _ in range(3) for batch in data]
    return tf.data.Dataset.from_generator(lambda: iter(seen), output_signature=data.element_spec)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda data: data.map(lambda *batch: batch), None),
        (lambda data: data.filter(lambda *_: True), None),
        (lambda data: data.repeat(), 3),
        (lambda data: data, 3),
        slow(lambda data: data, 2),
        slow(lambda data: data.filter(lambda *_: True), 9),
    ],
)
def test_any_dataset_is_read_as_keras_reads_it(change, steps):
    def run(model):
        data = vs.data.batches(IDS, CLASSES, batch_size=3)
        # The batches are the same either way, and Keras 3.15 miscounts a pass whose size it does not know.
        data = change(data) if steps or isinstance(model, vs.Model) else data
        options = {"steps_per_epoch": steps, "validation_data": data, "validation_steps": steps and 2}
        # Where Keras would cut an epoch short, ours goes on into the next pass.
        history = model.fit(
            data.repeat() if steps and not isinstance(model, vs.Model) else data,
            epochs=3,
            initial_epoch=1,
            validation_freq=3,
            shuffle=False,
            verbose=0,
            **options,
        )
        return [history.history, history.epoch, model.evaluate(data, steps=2, verbose=0)]

    both(run)


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(batch)

    def on_batch_end(self, batch, logs=None):
        self.seen.append([batch, logs["loss"], logs["accuracy"]])
        self.model.optimizer.learning_rate = 0.1 / (1 + batch)
        self.model.stop_training = len(self.seen) > 12

    def on_test_batch_end(self, batch, logs=None):
        self.seen.append([batch, logs["loss"]])


def test_a_callback_with_batch_hooks_gets_every_batch():
    def run(model):
        recorder, data = Recorder(), vs.data.batches(IDS, CLASSES, batch_size=3)
        model.fit(
            data, epochs=3, validation_data=data.take(2), callbacks=[recorder], shuffle=False, verbose=0
        )
        return recorder.seen

    assert len(both(run)) == 16


def test_steps_share_a_call_unless_a_callback_needs_each(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "_SECONDS", 1000)
    calls, call = [], programs.Program.__call__
    monkeypatch.setattr(programs.Program, "__call__", lambda *given: calls.append(1) or call(*given))
    model = embedded(vs.Sequential)
    model.compile("adam", LOSS)
    path = str(tmp_path / "model.weights.h5")
    for callbacks, expected in [
        (
            [
                keras.callbacks.EarlyStopping("loss"),
                keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
            ],
            1,
        ),
        ([keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)], 4),
        ([keras.callbacks.TerminateOnNaN()], 4),
    ]:
        calls.clear()
        model.fit(batches(), callbacks=callbacks, verbose=1)
        assert len(calls) == expected
    assert len(model._programs["train"]) == 1


def test_the_progress_bar_moves_and_an_interrupt_is_answered(capsys):
    model = embedded(vs.Sequential)
    model.compile("adam", LOSS)
    data = batches().repeat()
    model.fit(data, steps_per_epoch=1, verbose=0)

    def interrupt():
        while model.optimizer.iterations < 3:
            time.sleep(0.01)
        time.sleep(0.6)
        signal.raise_signal(signal.SIGUSR1)

    # The epoch would take days, so returning at all shows that Python gets its turn.
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(data, steps_per_epoch=10**9, verbose=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert capsys.readouterr().out.count("/1000000000") >= 2


def test_a_custom_step_keeps_its_logs():
    def with_step(base):
        class Stepped(base):
            def train_step(self, data):
                logs = super().train_step(data)
                rows = data[0].nrows()
                return {**logs, "rows": tf.cast(rows, tf.float32), "constant": 2.0}

        return Stepped

    results = []
    for kind in (vs.Sequential, keras.Sequential):
        model = embedded(with_step(kind))
        model.compile("adam", LOSS)
        data = vs.data.batches(IDS, CLASSES, batch_size=3)
        results.append([model.fit(data, epochs=2, shuffle=False, verbose=0).history, model.get_weights()])
    all_close(*results)
    assert results[0][0]["rows"] == [1, 1]


def test_a_function_of_the_users_own_is_still_called():
    model, calls = embedded(vs.Sequential), []
    model.compile("adam", LOSS)
    model.make_train_function()
    original = model.train_function
    model.train_function = lambda iterator: calls.append(1) or original(iterator)
    model.fit(batches(), verbose=0)
    assert len(calls) == 4


@pytest.mark.slow
def test_settings_of_the_whole_process():
    """Nested loops and branches need only one thread, and op determinism trains alike."""
    code = """
import keras, numpy as np, tensorflow as tf, varseq_tf as vs
tf.config.threading.set_inter_op_parallelism_threads(1)
model = vs.Sequential([keras.Input((None, 1), ragged=True), vs.layers.SimpleRNN(1, engine="portable")])
model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse")
model.fit(vs.data.batches([np.ones((2, 1))] * 4, np.ones(4), batch_size=1).map(lambda *b: b), verbose=0)
print(int(model.optimizer.iterations))

def trained():
    keras.utils.set_random_seed(0)
    model = vs.Sequential([keras.Input((None, 1), ragged=True), vs.layers.GRU(1)])
    model.compile("adam", "mse")
    x = [np.ones((n, 1)) for n in range(1, 7)]
    return model.fit(x, np.arange(6.0), batch_size=2, epochs=2, verbose=0).history["loss"]
expected = trained()
tf.config.experimental.enable_op_determinism()
print(np.allclose(trained(), expected))
"""
    assert python("-c", code).stdout.split() == ["2", "True"]


def test_training_gives_the_same_bits_every_time():
    def weights():
        model = randomize(
            vs.Sequential(
                [
                    keras.Input((None,), dtype="int32", ragged=True),
                    keras.layers.Embedding(3000, 24),
                    vs.layers.Bidirectional(vs.layers.LSTM(64)),
                ]
            )
        )
        model.compile("adam", "mse")
        ids = draw_ids(LENGTHS * 20, 3000)
        model.fit(vs.data.batches(ids, np.ones((200, 128)), batch_size=64, shuffle=True, seed=0), verbose=0)
        return model.get_weights()

    assert all(map(np.array_equal, weights(), weights()))


@pytest.mark.parametrize("make", [tagger, classifier])
def test_predict_builds_no_pipeline_traces_once_and_sees_new_weights(make, monkeypatch):
    model = make()
    monkeypatch.setattr(tf.data.Dataset, "map", None)
    for seed, rows in enumerate([ROWS, ROWS[:1], [row.astype(float) for row in ROWS[3:]]]):
        expected = randomize(model, seed)(vs.ragged(rows))
        close(model.predict(rows, batch_size=4, verbose=0), expected)
        close(model.predict_on_batch(rows), expected)
    assert len(model._programs["predict"]) == 1
    for x in (vs.ragged(ROWS), [row.tolist() for row in ROWS]):
        close(model.predict(x, batch_size=3, verbose=0), model(vs.ragged(ROWS)))
    close(model.predict(ROWS, batch_size=3, steps=2, verbose=0), model(vs.ragged(ROWS[:6])))


def test_predict_returns_arrays_of_its_own():
    model = vs.Sequential([keras.Input((2,)), keras.layers.Identity()])
    x = np.ones((3, 2), "float32")
    for got in (model.predict(x, verbose=0), model.predict(x, 2, 0), model.predict_on_batch(x)):
        got += 1
        assert isinstance(got, np.ndarray) and (x == 1).all()


def test_predict_from_several_threads():
    model, results = classifier(), {}

    def work(index):
        results[index] = [model.predict(ROWS[index:], batch_size=3, verbose=0) for _ in range(5)]

    threads = [threading.Thread(target=work, args=[index]) for index in range(6)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    all_close(results, {index: [model(vs.ragged(ROWS[index:]))] * 5 for index in range(6)})


def test_predict_calls_its_callbacks():
    seen = []

    class Stopper(keras.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            seen.append((batch, len(logs["outputs"])))
            self.model.stop_predicting = batch == 1

    assert len(classifier().predict(ROWS, batch_size=4, verbose=0, callbacks=[Stopper()])) == 8
    assert seen == [(0, 4), (1, 4)]


def test_predict_on_a_batch_of_no_rows():
    model = embedded(vs.Sequential)
    assert model.predict_on_batch([]).shape == (0, *model.output_shape[1:])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.predict([1, 2, 3]), "Put a single sequence in a list"),
        (lambda model: model.predict_on_batch(np.array([1, 2])), "Put a single sequence in a list"),
        (lambda model: model.predict(["Rossi"]), "Turn text into ids"),
        (lambda model: model.fit(vs.data.batches([[1], [2, 3]])), "The output has a loss but got no labels"),
        (lambda model: model.fit(batches(), class_weight={"Italian": 2}), "class numbers to weights"),
        (lambda model: model.fit(batches(), class_weight=[1, 2]), "class numbers to weights"),
        (lambda model: model.fit(batches(), validation_split=0.2), "as `validation_data`"),
    ],
)
def test_common_mistakes_are_explained(mistake, message):
    model = embedded(vs.Sequential)
    model.compile("adam", LOSS)
    with pytest.raises(ValueError, match=message):
        mistake(model)
