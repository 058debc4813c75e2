"""fit(chunk_steps=), against a loop by hand with Keras's own LSTM on each row alone; and perplexity."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, draw_ids, randomize, scatter, slow

import varseq_tf as vs
from varseq_tf._compat import keras_names

L, K = vs.layers, keras.layers
LENGTHS, LOSS = [7, 0, 3, 4, 5, 2], "sparse_categorical_crossentropy"
X, Y = draw(LENGTHS, 2), draw_ids(LENGTHS, 3)


def model_of(*layers, rate=0.5, ragged=True, **options):
    model = randomize(vs.Sequential([keras.Input((None, 2), ragged=ragged), *layers, K.Dense(3, "softmax")]))
    model.compile(keras.optimizers.SGD(rate), LOSS, metrics=[vs.metrics.Perplexity()], **options)
    return model


def by_hand(model):
    """Two batches of three rows, in chunks of three steps."""
    lstm, dense = K.LSTM(4, return_sequences=True, return_state=True), K.Dense(3, "softmax")
    dense(lstm(X[0][None])[0])
    weights = lstm.weights + dense.weights
    for own, value in zip(weights, model.get_weights(), strict=True):
        own.assign(value)
    for rows in (range(3), range(3, 6)):
        states = dict.fromkeys(rows)
        for start in range(0, max(LENGTHS[row] for row in rows), 3):
            with tf.GradientTape() as tape:
                losses = []
                for row in (own for own in rows if LENGTHS[own] > start):
                    h, *states[row] = lstm(X[row][None, start : start + 3], initial_state=states[row])
                    losses.append(keras.losses.get(LOSS)(Y[row][None, start : start + 3], dense(h))[0])
                loss = tf.reduce_mean(tf.concat(losses, 0))
            for own, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                own.assign_sub(0.5 * gradient)
    return [own.numpy() for own in weights]


@pytest.mark.parametrize("form", ["lists", "eager", slow("dataset"), slow("masked"), slow("Keras's loop")])
def test_the_updates_are_those_of_a_loop_by_hand(form):
    options = {"eager": {"run_eagerly": True}, "Keras's loop": {"steps_per_execution": 2}}.get(form, {})
    masked = {"ragged": False} if form == "masked" else {}
    model = model_of(*[K.Masking()] * len(masked), K.LSTM(4, return_sequences=True), **options, **masked)
    expected, data = by_hand(model), {"x": X, "y": Y, "batch_size": 3}
    if form == "dataset":
        data = {"x": tf.data.Dataset.from_tensor_slices((vs.ragged(X), vs.ragged(Y).to_tensor())).batch(3)}
    elif masked:  # The second batch's last chunk is all padding, which gives no gradient.
        data |= {"x": vs.ragged(X).to_tensor(), "y": vs.ragged(Y).to_tensor()}
    model.fit(**data, chunk_steps=3, shuffle=False, verbose=0)
    all_close(model.get_weights(), expected)


class Net(vs.Model):
    def __init__(self):
        super().__init__()
        self.attend, self.head = K.MultiHeadAttention(2, 2, sliding_window=3), K.Dense(3, "softmax")

    def call(self, x):
        return self.head(x + self.attend(x, x, use_causal_mask=True))


@pytest.mark.parametrize("kind", ["strided", "per row", "subclassed"])
@pytest.mark.slow
def test_with_no_learning_the_logs_are_those_of_whole_rows(kind):
    y, weights = Y, np.arange(6.0)
    if kind == "strided":
        model, y = (
            model_of(L.Conv1D(3, 2, strides=2), L.Mamba(), rate=0.0),
            [own[: len(own) // 2] for own in Y],
        )
        weights = [own + 1.0 for own in y]
    elif kind == "per row":
        model, y = model_of(L.GRU(3), rate=0.0), np.arange(6) % 3
    else:
        model = Net()
        model.compile(keras.optimizers.SGD(0.0), LOSS, metrics=[vs.metrics.Perplexity()])
    validation = {"validation_data": (X, y, weights)} if kind == "per row" else {}
    logs = model.fit(
        X, y, sample_weight=weights, batch_size=4, chunk_steps=3, verbose=0, **validation
    ).history
    for name, value in model.evaluate(X, y, sample_weight=weights, return_dict=True, verbose=0).items():
        close(logs[name], [value])
        close(logs.get(f"val_{name}", [value]), [value])


def test_dropout_acts_and_a_later_fit_is_whole_again():
    model = model_of(L.GRU(3, return_sequences=True, dropout=0.5), rate=0.0, run_eagerly=True)
    assert len(set(model.fit(X, Y, chunk_steps=3, epochs=2, shuffle=False, verbose=0).history["loss"])) == 2
    model.fit(X, Y, verbose=0)
    assert int(model.optimizer.iterations) == 2 * 3 + 1


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match=r"'both'.* looks ahead"):
        model_of(L.Bidirectional(L.GRU(2, return_sequences=True), name="both")).fit(
            X, Y, chunk_steps=2, verbose=0
        )
    model = model_of(run_eagerly=True)
    left = keras.utils.pad_sequences([own + 1 for own in draw_ids(LENGTHS, 2)])
    for y, steps, message in (
        (Y, 0, "`chunk_steps`"),
        ([[*own, 0] for own in Y], 3, "labels have"),
        (left, 3, "another side"),
    ):
        with pytest.raises(FAILURES, match=message):
            model.fit(X, y, chunk_steps=steps, verbose=0)
    for options in ({"loss": "ctc"}, {"loss": LOSS, "metrics": [vs.metrics.PerSequence("accuracy")]}):
        model.compile(run_eagerly=True, **options)
        with pytest.raises(ValueError, match="needs whole rows"):
            model.fit(X, Y, chunk_steps=2, verbose=0)


def test_chunks_inside_flat_map():
    batches = tf.data.Dataset.from_tensor_slices((vs.ragged(X), vs.ragged(Y))).batch(3)
    dataset = batches.flat_map(lambda x, y: vs.data.chunks(x, y, steps=3))
    expected = [own for x, y in batches for own in vs.data.chunks(x, y, steps=3)]
    assert len(expected) == 5
    all_close(list(dataset), expected)
    model = model_of()
    model.fit(dataset, epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 10


@pytest.mark.parametrize("from_logits", [False, True])
def test_perplexity(from_logits):
    logits, labels = draw(LENGTHS, 3), np.concatenate(Y)
    chances = [np.exp(own) / np.exp(own).sum(1, keepdims=True) for own in logits]
    losses, given = (
        -np.log(np.concatenate(chances)[range(len(labels)), labels]),
        logits if from_logits else chances,
    )
    metric = vs.metrics.Perplexity.from_config(vs.metrics.Perplexity(from_logits).get_config())
    tf.function(metric.update_state)(vs.ragged(Y[:2]), vs.ragged(given[:2]))
    metric.update_state(
        [np.eye(3)[own] for own in Y[2:]], keras_names.with_mask(*scatter(given[2:], 3, "holes"))
    )
    close(metric.result(), np.exp(losses.mean()))
    metric.reset_state()
    metric.update_state(Y, given, np.arange(6.0))
    close(metric.result(), np.exp(np.average(losses, weights=np.repeat(range(6), LENGTHS))))
    with pytest.raises(ValueError, match="from_logits=True"):
        vs.metrics.Perplexity().update_state(Y, logits)


def sparsely_labelled(kind):
    """A loss and data for one row of 9 steps, in which only the middle chunk of three has a label."""
    labelled, labels = np.arange(9) == 4, np.ones(9)
    if kind == "weights":
        return LOSS, {"y": [labels], "sample_weight": [labelled * 1.0]}
    if kind == "ignored":
        return keras.losses.SparseCategoricalCrossentropy(ignore_class=-1), {"y": [np.where(labelled, 1, -1)]}
    return LOSS, {"y": [np.where(labelled, labels, np.nan)]}


@pytest.mark.parametrize(
    ("kind", "eager"), [("weights", True), ("ignored", True), ("NaN", True), ("NaN", False)]
)
def test_a_chunk_with_no_label_makes_no_update(kind, eager):
    (row,), (loss, data) = draw([9], 2), sparsely_labelled(kind)
    model = model_of(K.GRU(3, return_sequences=True))
    model.compile(keras.optimizers.SGD(0.5, momentum=0.9, weight_decay=0.1), loss, run_eagerly=eager)
    gru, dense = model.layers
    state = gru(row[None, :3])[:, -1]
    with tf.GradientTape() as tape:
        total = -tf.math.log(dense(gru(row[None, 3:6], initial_state=state))[0, 1, 1])
        total /= 3 if kind == "weights" else 1  # A step of weight 0 counts in the mean.
    gradients = tape.gradient(total, model.weights)
    expected = [0.95 * own - 0.5 * slope for own, slope in zip(model.get_weights(), gradients, strict=True)]
    model.fit([row], **data, chunk_steps=3, verbose=0)
    all_close(model.get_weights(), expected)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.parametrize("accumulated", [None, slow(2)])
def test_a_label_for_each_row_updates_only_where_a_row_ends(accumulated):
    model = model_of(K.GRU(3, kernel_regularizer="l2"))
    optimizer = keras.optimizers.AdamW(gradient_accumulation_steps=accumulated)
    model.compile(optimizer, LOSS, run_eagerly=not accumulated)
    data = {"y": np.arange(3), "sample_weight": np.array([1.0, 0, 1])}
    model.fit(draw([12, 7, 3], 2), **data, chunk_steps=2, verbose=0)
    assert int(optimizer.iterations) == 2 // (accumulated or 1)


class Penalised(L.SequenceLayer):
    streams = True

    def __init__(self, *penalties):
        super().__init__()
        self.penalties, self.inner = penalties, K.Dense(3, activity_regularizer="l1")

    def call_flat(self, values, row_splits):
        for penalty in self.penalties:
            self.add_loss(penalty(values))
        return self.inner(values)


class Block(keras.Layer):
    def __init__(self):
        super().__init__(activity_regularizer="l2")
        self.dense = K.Dense(3, activity_regularizer="l1")

    def call(self, x):
        y = self.dense(x)
        self.add_loss(keras.ops.sum(self.dense.kernel**2))
        return y


def penalised(kind):
    x, options = keras.Input((None, 2), ragged=True), {"activity_regularizer": "l2"}
    if kind == "steps":
        h = K.Conv1D(3, 2, padding="causal", kernel_regularizer="l1", **options)(x)
        h, _ = K.GRU(3, return_sequences=True, return_state=True, **options)(h)
        h = L.Mamba(**options)(h)
        h = K.ActivityRegularization(l1=0.1)(h + L.TimeDistributed(K.Dense(3, **options))(h))
    elif kind == "rows":
        h = K.LSTM(3, **options)(K.Conv1D(3, 2, strides=2, **options)(x))
        h = K.Dense(3, activity_regularizer=lambda own: keras.ops.sum(own) ** 2)(h)
    else:
        h = Block()(Penalised(tf.reduce_mean, tf.reduce_sum)(x))
        h = K.GRU(3, return_sequences=True, activity_regularizer=lambda own: tf.reduce_mean(own**2))(h)
    return randomize(vs.Model(x, K.Softmax()(h)))


@pytest.mark.parametrize(
    ("kind", "eager"), [("steps", True), ("rows", True), ("own", True), slow("own", False)]
)
def test_penalties_are_logged_as_for_whole_rows(kind, eager):
    model, y = penalised(kind), np.arange(6) % 3 if kind == "rows" else Y
    model.compile(keras.optimizers.SGD(0.0), LOSS, run_eagerly=eager)
    logs = model.fit(X, y, validation_data=(X, y), batch_size=4, chunk_steps=3, shuffle=False, verbose=0)
    whole = model.evaluate(X, y, batch_size=4, verbose=0)
    all_close([logs.history["loss"][0], logs.history["val_loss"][0]], [whole, whole])


def test_a_penalty_that_needs_whole_rows_is_refused():
    for layer in (
        Penalised(tf.reduce_max),
        K.GRU(2, return_sequences=True, activity_regularizer=lambda own: tf.reduce_sum(own) ** 2),
    ):
        with pytest.raises(ValueError, match=f"'{layer.name}'.* cannot be worked out chunk by chunk"):
            model_of(layer, run_eagerly=True).fit(X, Y, chunk_steps=3, verbose=0)
