"""A run that is cut off and resumed reads what the unbroken run reads."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, draw, randomize, slow

import varseq_tf as vs

LENGTHS = [3, 5, 2, 7, 4, 6, 2, 9, 5, 3, 8, 4]
ROWS = [np.arange(length) + 10 * index for index, length in enumerate(LENGTHS)]


def stream():
    return tf.data.Dataset.range(12).shuffle(12, seed=1).map(lambda i: tf.range(10 * i, 10 * i + i % 5))


DATASETS = {
    "batches": lambda: vs.data.batches(ROWS, batch_size=3, shuffle=True, seed=1),
    "tokens": lambda: vs.data.batches(ROWS, max_tokens=18, shuffle=True, seed=1),
    "windows": lambda: vs.data.windows(ROWS, steps=1, batch_size=12, shuffle=True, seed=1),
    "estimated buckets": lambda: vs.data.bucket_by_sequence_length(stream(), batch_size=3, sample_size=5),
    "given buckets": lambda: vs.data.bucket_by_sequence_length(stream(), batch_size=3, boundaries=[2]),
}


def rows_of(batches):
    return [tf.nest.flatten(batch)[0].to_list() for batch in batches]


@pytest.mark.parametrize("cut", [slow(0), 3, slow(4), slow(5), slow(1), slow(9)])
@pytest.mark.parametrize("kind", DATASETS)
def test_a_repeated_dataset_goes_on_exactly(kind, cut, tmp_path):
    expected = rows_of(DATASETS[kind]().repeat(4))
    first, second = (iter(DATASETS[kind]().repeat(4)) for _ in range(2))
    before = rows_of(itertools.islice(first, cut))
    tf.train.Checkpoint(data=second).read(tf.train.Checkpoint(data=first).write(tmp_path / "cut"))
    assert before + rows_of(second) == expected and expected[:3] != expected[len(expected) // 4 :][:3]


@pytest.mark.parametrize("cut", [1, slow(3), slow(99)])
@pytest.mark.parametrize("kind", ["batches", "windows", slow("estimated buckets")])
def test_a_loop_over_epochs_goes_on_exactly(kind, cut, tmp_path):
    unbroken, resumed = DATASETS[kind](), DATASETS[kind]()
    list(unbroken)
    first, second = iter(unbroken), iter(resumed)
    list(itertools.islice(first, cut))
    tf.train.Checkpoint(data=second).read(tf.train.Checkpoint(data=first).write(tmp_path / "cut"))
    assert rows_of(second) == rows_of(first)
    assert [rows_of(resumed) for _ in range(2)] == [rows_of(unbroken) for _ in range(2)]


class PowerCut(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


X, Y = draw(LENGTHS, 2), np.arange(12.0)[:, None] / 12


def shuffled():
    return vs.data.batches(X, Y, batch_size=3, shuffle=True, seed=1)


FITS = {
    "lists": lambda: {"x": X, "y": Y, "batch_size": 3},
    "batches": lambda: {"x": shuffled()},
    "batches with no seed": lambda: {"x": vs.data.batches(X, Y, batch_size=3, shuffle=True)},
    "mapped": lambda: {"x": shuffled().map(lambda x, y: (x, 2 * y))},
    "repeated": lambda: {"x": shuffled().repeat(), "steps_per_epoch": 3},
    "half epochs": lambda: {"x": shuffled(), "steps_per_epoch": 2},
    "uneven epochs": lambda: {"x": shuffled(), "steps_per_epoch": 3},
    "generator": lambda: {"x": (([X[n % 12]], Y[n % 12][None]) for n in range(99)), "steps_per_epoch": 3},
    "windows": lambda: {
        "x": vs.data.windows(X, [x[:, 0] for x in X], steps=1, batch_size=9, shuffle=True, seed=1)
    },
}


def train(kind, *callbacks, seed=0, data=None, **options):
    keras.utils.set_random_seed(seed)
    model = randomize(vs.Sequential([keras.Input((None, 2), ragged=True), vs.layers.GRU(1)]))
    model.compile(keras.optimizers.SGD(0.3), "mse", **options)
    model.fit(**(data or FITS[kind]()), epochs=4, callbacks=list(callbacks), verbose=0)
    return model.get_weights()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lists", {}),
        *(slow(kind, {}) for kind in list(FITS)[1:]),
        slow("mapped", {"steps_per_execution": 2}),
        slow("lists", {"steps_per_execution": 2}),
        slow("lists", {"run_eagerly": True}),
    ],
)
def test_a_resumed_fit_ends_with_the_weights_of_the_unbroken_one(kind, options, tmp_path):
    with pytest.raises(InterruptedError):
        train(kind, keras.callbacks.BackupAndRestore(tmp_path / "backup"), PowerCut(), **options)
    # A new process that sets no seed draws another.
    resumed = train(kind, keras.callbacks.BackupAndRestore(tmp_path / "backup"), seed=1, **options)
    all_close(resumed, train(kind, **options))
    assert not (tmp_path / "backup").exists()


@pytest.mark.slow
def test_resuming_with_the_same_dataset_object(tmp_path):
    data = FITS["mapped"]()
    with pytest.raises(InterruptedError):
        train(None, keras.callbacks.BackupAndRestore(tmp_path), PowerCut(), data=data)
    all_close(train(None, keras.callbacks.BackupAndRestore(tmp_path), data=data), train("mapped"))


@pytest.mark.slow
def test_an_order_that_cannot_be_found_again_is_refused(tmp_path):
    def data(seed):
        return {"x": vs.data.batches(X, Y, shuffle=True, seed=seed).prefetch(1)}

    with pytest.raises(InterruptedError):
        train(None, keras.callbacks.BackupAndRestore(tmp_path), PowerCut(), data=data(1))
    with pytest.raises(ValueError, match=r"another seed.*seed=1"):
        train(None, keras.callbacks.BackupAndRestore(tmp_path), data=data(2))
    all_close(
        train(None, keras.callbacks.BackupAndRestore(tmp_path), data=data(1)), train(None, data=data(1))
    )


@pytest.mark.parametrize(
    ("kind", "cuts", "options"),
    [
        ("batches", [7], {}),
        slow("lists", [2, 3, 9], {}),
        slow("mapped", [5, 7], {}),
        slow("repeated", [5], {}),
        slow("uneven epochs", [5], {}),
        slow("generator", [5], {}),
        slow("half epochs", [4], {}),
        slow("lists", [5, 7], {"run_eagerly": True}),
        slow("mapped", [8], {"steps_per_execution": 2}),
    ],
)
def test_a_fit_that_is_resumed_within_an_epoch_goes_on_from_that_batch(kind, cuts, options, tmp_path):
    class Cut(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if cuts and self.model.optimizer.iterations >= cuts[0]:
                raise InterruptedError

        def on_epoch_end(self, epoch, logs=None):
            assert logs["loss"] > 0

    def slower():
        return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)

    def run():  # It is cut off before the backup of that batch.
        return train(kind, slower(), Cut(), keras.callbacks.BackupAndRestore(tmp_path, 1), **options)

    while cuts:
        with pytest.raises(InterruptedError):
            run()
        cuts = cuts[1:]
    all_close(run(), train(kind, slower(), **options))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_an_epoch_that_was_cut_after_its_last_batch_still_ends(options, tmp_path):
    class Cut(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            raise InterruptedError

    def history(*callbacks):
        model = randomize(vs.Sequential([keras.Input((None, 2), ragged=True), vs.layers.GRU(1)]))
        model.compile("sgd", "mse", **options)
        return model.fit(shuffled(), validation_data=(X, Y), callbacks=list(callbacks), verbose=0).history

    with pytest.raises(InterruptedError):
        history(keras.callbacks.BackupAndRestore(tmp_path, 2), Cut())
    all_close(history(keras.callbacks.BackupAndRestore(tmp_path, 2)), history())
