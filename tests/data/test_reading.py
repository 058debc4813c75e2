"""A model reads the same data alike, whatever holds it, and no cast changes an id."""

import collections
import gc
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from helpers import FAILURES, all_close, close, draw, draw_ids, tagger

import varseq_tf as vs

LENGTHS = [6, 3, 0, 0, 5, 2]
ROWS, TAGS = draw(LENGTHS, 3), draw_ids(LENGTHS, 4)
LOSS = "sparse_categorical_crossentropy"
FORMS = {
    "lists": lambda x, y: ([row.tolist() for row in x], [own.tolist() for own in y]),
    "ragged, no weights": lambda x, y: (vs.ragged(x), vs.ragged(y), None),
    "padded labels": lambda x, y: (
        x,
        keras.utils.pad_sequences(y, 7 if len(y[0]) == 5 else 6, padding="post"),
    ),
}


class Pairs(keras.utils.PyDataset):
    def __init__(self, form, **options):
        super().__init__(**options)
        self.form, self.epochs = form, 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return FORMS[self.form](ROWS[2 * index : 2 * index + 2], TAGS[2 * index : 2 * index + 2])

    def on_epoch_begin(self):
        self.epochs += 1


def fitted(*data, **options):
    model = tagger()
    model.compile("sgd", LOSS, metrics=["accuracy"])
    history = model.fit(*data, epochs=2, class_weight={1: 3.0}, shuffle=False, verbose=0, **options).history
    return model, [history, model.get_weights()]


@pytest.fixture(scope="module")
def expected():
    return fitted(ROWS, TAGS, 2, validation_data=(ROWS, TAGS))[1]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_py_dataset_is_read_as_lists_are(form, expected):
    data = Pairs(form, workers=2 if form == "lists" else 1)
    model, got = fitted(data, validation_data=Pairs(form))
    all_close(got, expected)
    assert data.epochs == 2
    close(model.predict(data, verbose=0), model.predict(ROWS, verbose=0))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_generator_is_read_as_lists_are(form, expected):
    def batches(count):
        return (Pairs(form)[index % 3] for index in range(count))

    model, got = fitted(batches(6), steps_per_epoch=3, validation_data=batches(6), validation_steps=3)
    all_close(got, expected)
    close(model.evaluate(batches(3), verbose=0), model.evaluate(ROWS, TAGS, verbose=0))


def test_a_generator_of_labels_in_tuples_is_told_to_use_lists():
    with pytest.raises(ValueError, match="A list is read as sequences"):
        fitted((batch for batch in [(tuple(ROWS), tuple(TAGS))]), steps_per_epoch=1)


def test_a_subclassed_model_still_takes_a_list_of_dense_inputs_from_a_generator():
    class Difference(vs.Model):
        def call(self, pair):
            return pair[0] - pair[1]

    batches = (([np.full((3, 2), 5.0), np.ones((3, 2))],) for _ in range(2))
    close(Difference().predict(batches, verbose=0), np.full((6, 2), 4))


@pytest.mark.parametrize(("dtype", "large"), [("int32", 2**32 + 3), ("float32", 2**24 + 1)])
def test_no_cast_changes_an_id(dtype, large):
    inputs = keras.Input((None,), dtype=dtype, ragged=True)
    model = vs.Sequential([inputs, keras.layers.Embedding(9, 3), vs.layers.GRU(2)])
    close(model.predict([[1.0, 2.0], [3.0]], verbose=0), model(vs.ragged([[1, 2], [3]])))
    for bad in (large, 3.7):
        rows = [[1, 2], [bad]]
        for call, x in [
            (model, vs.ragged(rows)),
            (model.predict, rows),
            (model.predict, vs.data.batches(rows)),
        ]:
            with pytest.raises(FAILURES, match="would change the value"):
                call(x)


def test_tables_in_a_list_have_the_same_columns_in_the_same_order():
    first, second = (pd.DataFrame(row, columns=list("abc")) for row in ROWS[:2])
    close(vs.ragged([first, second]), vs.ragged(ROWS[:2]))
    for tables, options in [
        ([first, second[list("cab")]], {}),
        ([first.T, second[list("cab")].T], {"time_axis": -1}),
        ([[first], [second[list("cab")]]], {"ragged_rank": 2}),
    ]:
        with pytest.raises(ValueError, match=r"same order.*sequences\[1\].* has \['c', 'a', 'b'\]"):
            vs.ragged(tables, **options)
    with pytest.raises(ValueError, match=r"sequences\[1\] has \['a', 'b', 'd'\]"):
        vs.ragged([first, second.rename(columns={"c": "d"})])


def test_shuffling_depends_on_the_seed_alone():
    def order(global_seed, seed):
        keras.utils.set_random_seed(global_seed)
        batches = vs.data.batches(ROWS * 4, np.arange(24), batch_size=4, shuffle=True, seed=seed)
        return [tf.concat([ids for _, ids in batches], 0).numpy().tolist() for _ in range(2)]

    assert order(1, 0) == order(2, 0) != order(1, 5)


class Lazy:
    """A column that reads a row only when it is asked for."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("column", [Lazy, collections.UserList, collections.deque])
def test_a_lazy_column_is_read_as_a_list(column):
    model, x, y = tagger(), column(ROWS), column(TAGS)
    model.compile("sgd", LOSS, run_eagerly=True)
    close(model.evaluate(x, y, verbose=0), model.evaluate(ROWS, TAGS, verbose=0))
    close(model.predict(x, verbose=0), model(vs.ragged(ROWS)))
    all_close(next(iter(vs.data.batches(x, y))), (vs.ragged(ROWS), vs.ragged(TAGS)))
    all_close(vs.data.take(x, [4, 1]), [ROWS[4], ROWS[1]])


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[6, 3, 1, 2, 5], [3] * 5])
def test_a_generator_may_yield_short_lists_of_rows(size, lengths):
    model, rows = tagger(), draw(lengths, 3)
    model.run_eagerly = True
    got = model.predict((rows[start : start + size] for start in range(0, 5, size)), verbose=0)
    close(got, model(vs.ragged(rows)))


@pytest.mark.slow
def test_a_torch_loader_may_yield_lists_of_rows(expected):
    def collate(pairs):
        return [list(map(torch.tensor, own)) for own in zip(*pairs, strict=True)]

    loader = torch.utils.data.DataLoader(list(zip(ROWS, TAGS, strict=True)), batch_size=2, collate_fn=collate)
    all_close(fitted(loader, validation_data=loader)[1], expected)


PADDED = vs.ragged(ROWS).to_tensor()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: tf.data.Dataset.from_tensor_slices(vs.ragged(ROWS)).map(tf.identity).padded_batch(3),
            "looks padded",
        ),
        (lambda: tf.data.Dataset.from_tensor_slices(PADDED).batch(3), "looks padded"),
        (lambda: vs.data.batches(PADDED), "looks padded"),
        (lambda: tf.data.Dataset.from_tensors(tf.sparse.from_dense(PADDED)), "sparse.*from_sparse"),
    ],
)
def test_padding_is_refused_from_any_source(make, message):
    with pytest.raises(ValueError, match=f"^Input '.*{message}"):
        vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.GlobalPooling1D("mean")]).predict(
            make(), verbose=0
        )


def test_sparse_rows_are_refused_where_lengths_are_needed():
    with pytest.raises(ValueError, match=r"sparse.*from_sparse"):
        vs.ragged(tf.sparse.from_dense(PADDED))


def test_minus_one_steps_read_all_the_rows():
    model = tagger()
    with pytest.warns(UserWarning, match="ran out of data"):
        close(model.predict(ROWS, batch_size=2, steps=-1, verbose=0), model(vs.ragged(ROWS)))


def test_a_model_that_nothing_refers_to_is_freed():
    def used():
        inputs = keras.Input((None, 3), ragged=True)
        encoder = vs.Model(inputs, vs.layers.GRU(4)(inputs))
        model = vs.Model(inputs, keras.layers.Dense(2)(encoder(inputs)))
        model.compile("sgd", "mse")
        data = vs.data.batches(ROWS, np.ones((6, 2)), shuffle=True)
        model.fit(data, verbose=0), model.predict(ROWS, verbose=0), vs.step(model, ROWS)
        return list(map(weakref.ref, (encoder.layers[1], model, data)))

    references = used()
    keras.backend.clear_session()
    for _ in range(4):
        gc.collect()
    assert [own() for own in references] == [None] * 3
