"""Data that would be misread, leaked or left out gives the right result, or is refused."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import FAILURES, classifier, close, draw, tagger

import varseq_tf as vs
from varseq_tf.data import padding_signs

LENGTHS = [4, 1, 3, 2, 5, 2]
X, Y = draw(LENGTHS, 3), np.arange(6.0)[:, None]


def regressor(**options):
    layers = [keras.Input((None, 3), ragged=True), vs.layers.GlobalPooling1D("mean"), keras.layers.Dense(1)]
    model = vs.Sequential(layers)
    model.compile("sgd", "mse", **options)
    return model


@pytest.mark.parametrize("side", ["pre", "post"])
def test_padding_is_seen(side):
    def is_seen(rows, **options):
        return padding_signs.is_padded(tf.constant(keras.utils.pad_sequences(rows, padding=side, **options)))

    assert all(is_seen(X, dtype="float32", value=value) for value in (0, np.nan, -1, -999))
    assert is_seen([[1, 2], [3, 4, 5]]) and is_seen([[1, 2], [3, 4]], maxlen=5) and is_seen([[1, 2], []])
    assert is_seen([[1, 0, 3, 4, 5], [6, 7]]) and is_seen([["a"], ["b", "c"]], dtype=object, value="")


def test_zeros_that_are_data_are_not_taken_for_padding():
    random = np.random.default_rng(0)
    for array in [
        random.integers(3, size=(32, 20)),
        (random.random((32, 24, 1)) < 0.1) * 2.5,
        np.cumsum(np.pad(random.normal(size=(4, 9, 2)), [(0, 0), (1, 0), (0, 0)]), 1),
        np.zeros((2, 5, 3)),
        np.zeros((0, 5, 3)),
        np.zeros((2, 0, 3)),
        np.array([[0], [3]]),
    ]:
        assert not padding_signs.is_padded(tf.constant(array))


def test_a_padded_array_is_refused_in_a_graph_and_taken_when_it_is_said_to_be_real():
    model, padded = regressor(), vs.ragged(X).to_tensor()
    with pytest.raises(FAILURES, match="looks padded"):
        tf.function(model)(padded)
    with pytest.raises(ValueError, match="looks padded"):
        model.fit(padded, Y, verbose=0)
    close(model(vs.ragged(padded)), model.layers[-1](tf.reduce_mean(padded, 1)))


def test_lengths_do_not_cut_rows_that_are_padded_on_the_left():
    for rows, value in [(X, 0), (X, np.nan), (X, 7), ([[1, 2], [3, 4, 5]], 0)]:
        lengths = list(map(len, rows))
        left, right = (
            keras.utils.pad_sequences(rows, dtype="float32", padding=side, value=value)
            for side in ("pre", "post")
        )
        close(vs.ragged(right, lengths=lengths), vs.ragged(rows))
        with pytest.raises(ValueError, match=r"padded on the left.*mask="):
            vs.ragged(left, lengths=lengths)
    assert vs.ragged(np.array([[0, 1, -1], [0, 2, 3]]), lengths=[2, 3]).to_list() == [[0, 1], [0, 2, 3]]


def test_a_model_is_called_on_what_predict_takes():
    model = classifier()
    for rows in (X, X[:1], [row.tolist() for row in X], [tf.constant(row) for row in X]):
        close(model(rows), model(vs.ragged(rows)))


def test_groups_and_uneven_channels_are_named():
    table = pd.DataFrame({"id": [1, 1, 2], "spent": [3.0, 1, 4]})
    for read in (vs.ragged, vs.data.batches, regressor().predict):
        with pytest.raises(ValueError, match="from_frame"):
            read(table.groupby("id"))
    with pytest.raises(ValueError, match=r"channels of sequences\[1\].*\[3, 2\]"):
        vs.ragged([[np.ones(2), np.ones(2)], [np.ones(3), np.ones(2)]], time_axis=-1)


def test_numpy_reads_a_ragged_prediction_step_by_step():
    model = tagger()
    for output in (model.predict(X, verbose=0), model.predict_on_batch(X), model(X), vs.step(model, X)[0]):
        assert np.argmax(output, axis=-1).to_list() == [row.argmax(-1).tolist() for row in output.numpy()]
        close(np.max(output, 2), tf.reduce_max(output, 2))
        for misread in (np.argmax, lambda output: np.argmax(output, 1), np.std):
            with pytest.raises(TypeError, match="RaggedTensor"):
                misread(output)
    for part in (
        output[:2],
        output[:, -1:],
        output[..., 1:],
        output / 2,
        output + output,
        tf.math.log(output),
    ):
        close(np.argmax(part, -1), tf.ragged.map_flat_values(tf.argmax, part, -1))
    close(
        np.mean(np.argmax(output, -1) == vs.ragged([[1] * n for n in LENGTHS])),
        np.mean(output.values.numpy().argmax(-1) == 1),
    )
    assert type(pickle.loads(pickle.dumps(output))) is tf.RaggedTensor
    close(pickle.loads(pickle.dumps(output)), output)


def test_shuffled_batches_are_not_split_by_position():
    model, ours = regressor(), vs.data.batches(X, Y, batch_size=1, shuffle=True)
    fixed = tf.data.Dataset.from_tensor_slices((vs.ragged(X), Y))
    theirs, numbered = fixed.shuffle(6).batch(1), ours.enumerate()
    even, odd = (
        numbered.filter(lambda n, _, rest=rest: n % 2 == rest).map(lambda _, b: b) for rest in (0, 1)
    )
    for training, validation in [
        (ours.skip(2), ours.take(2)),
        (ours.take(4).prefetch(1), ours.skip(4)),
        (ours.skip(2), None),
        (theirs.skip(2), theirs.take(2)),
        (ours.shard(2, 0), ours.shard(2, 1)),
        (even, odd),
    ]:
        with pytest.raises(ValueError, match=r"share rows.*hold_out"):
            model.fit(training, validation_data=validation, verbose=0)
    with pytest.raises(ValueError, match="share rows"):
        model.evaluate(ours.skip(2), verbose=0)
    once = fixed.shuffle(6, reshuffle_each_iteration=False)
    model.fit(once.skip(2).shuffle(4).batch(2), validation_data=once.take(2).batch(2), verbose=0)
    assert model.optimizer.iterations == 2


def test_predictions_come_in_the_order_of_the_rows():
    model = regressor()
    for sizes in ({"batch_size": 4, "drop_remainder": True}, {"max_tokens": 6}):
        close(model.predict(vs.data.batches(X, shuffle=True, **sizes), verbose=0), model(vs.ragged(X)))
    stream = tf.data.Dataset.from_tensor_slices(vs.ragged(X))
    for data in (vs.data.batches(X, shuffle=True).prefetch(1), stream.shuffle(6).batch(2)):
        with pytest.raises(ValueError, match="not be in the order of the rows"):
            model.predict(data, verbose=0)
    with pytest.raises(ValueError, match=r"grouped by length.*ragged_batch"):
        model.predict(vs.data.bucket_by_sequence_length(stream), verbose=0)


def test_the_short_batch_comes_last_unless_rows_are_bucketed():
    data = vs.data.batches(X * 3, batch_size=4, shuffle=True, bucket=False)
    assert [[batch.shape[0] for batch in data] for _ in range(4)] == [[4, 4, 4, 4, 2]] * 4


@pytest.mark.parametrize("options", [{}, pytest.param({"run_eagerly": True}, marks=pytest.mark.slow)])
def test_no_epoch_goes_without_its_batches(options):
    def generator():
        return ((X, Y) for _ in range(3))

    model, once = regressor(**options), generator()
    for arguments in ({"x": generator()}, {"x": X, "y": Y, "validation_data": generator()}):
        with pytest.raises(ValueError, match="used up by the first of 2 passes"):
            model.fit(**arguments, epochs=2, verbose=0)
    with pytest.raises(ValueError, match="generator is used up"):
        model.fit(generator(), epochs=2, steps_per_epoch=2, verbose=0)
    assert model.optimizer.iterations == 3
    spec = tf.RaggedTensorSpec([None, None, 3], ragged_rank=1), tf.TensorSpec([None, 1])
    data = tf.data.Dataset.from_generator(lambda: ((vs.ragged(x), y) for x, y in once), output_signature=spec)
    for run in (lambda: model.fit(data, epochs=2, verbose=0), lambda: model.evaluate(data, verbose=0)):
        with pytest.raises(ValueError, match="gave none"):
            run()
    model.fit(X, Y, batch_size=2, steps_per_epoch=2, epochs=3, verbose=0)
    assert model.optimizer.iterations == 12


def test_a_model_that_can_learn_nothing_is_refused():
    model = regressor()
    model.trainable = False
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="trainable weights"):
        model.fit(X, Y, verbose=0)


def test_an_opset_that_is_not_written_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"opset_version=.*got 9"):
        regressor().export(tmp_path / "model.onnx", "onnx", opset_version=9)
