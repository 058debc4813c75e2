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
@pytest.mark.filterwarnings("error:The resumed fit")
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
def test_an_order_that_cannot_be_found_again_is_warned_of(tmp_path):
    def data(seed):
        return {"x": vs.data.batches(X, Y, shuffle=True, seed=seed).prefetch(1)}

    with pytest.raises(InterruptedError):
        train(None, keras.callbacks.BackupAndRestore(tmp_path), PowerCut(), data=data(1))
    with pytest.warns(UserWarning, match="another seed.*same `seed`"):
        train(None, keras.callbacks.BackupAndRestore(tmp_path), data=data(2))
