"""Keras's arguments, against Keras's layers on one unpadded row at a time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, randomize, scatter

import varseq_tf as vs

ROWS = draw([4, 1, 6], 3)
X = vs.ragged(ROWS)


class Clockwork(keras.layers.Layer):
    """A user's cell: states of two sizes, and an output that is neither."""

    state_size, output_size = (4, 2), 3

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1] + 6, 9))

    def call(self, inputs, states):
        z = keras.ops.tanh(keras.ops.concatenate([inputs, *states], 1) @ self.kernel)
        return z[:, :3], [z[:, 3:7], z[:, 7:]]


def bidirectional(**options):
    return lambda m, **both: m.Bidirectional(m.GRU(4, **both), **options)


MAKERS = {
    "activations": lambda m, **o: m.LSTM(4, "softsign", "hard_sigmoid", **o),
    "no bias": lambda m, **o: m.LSTM(4, use_bias=False, **o),
    "gru, no bias": lambda m, **o: m.GRU(4, use_bias=False, **o),
    "reset before": lambda m, **o: m.GRU(4, reset_after=False, activation="elu", **o),
    "backwards": lambda m, **o: m.LSTM(4, go_backwards=True, **o),
    "linear": lambda m, **o: m.SimpleRNN(4, activation=None, **o),
    "keras cell": lambda m, **o: m.RNN(keras.layers.LSTMCell(4), **o),
    "stacked cells": lambda m, **o: m.RNN([keras.layers.GRUCell(5), keras.layers.LSTMCell(4)], **o),
    "custom cell": lambda m, **o: m.RNN(Clockwork(), go_backwards=True, **o),
    **{f"merge {mode}": bidirectional(merge_mode=mode) for mode in ("concat", "sum", "mul", "ave", None)},
    "unlike halves": lambda m, **o: m.Bidirectional(
        m.LSTM(4, **o), backward_layer=m.GRU(2, go_backwards=True, **o)
    ),
    "halves swapped": lambda m, **o: m.Bidirectional(
        m.GRU(4, go_backwards=True, **o), backward_layer=m.GRU(4, **o)
    ),
}


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_equals_keras_on_each_row(name, sequences):
    theirs, ours = (
        MAKERS[name](m, return_sequences=sequences, return_state=True) for m in (keras.layers, vs.layers)
    )
    specs = keras.tree.flatten(ours(keras.Input((None, 3), ragged=True)))
    theirs.build((None, None, 3))
    ours.set_weights(randomize(theirs).get_weights())

    def run(layer, batches):
        with tf.GradientTape() as tape:
            outputs = [keras.tree.flatten(layer(x)) for x in batches]
            total = sum(
                tf.reduce_sum(tf.sin(t)) for t in tf.nest.flatten(outputs, True) if t.dtype.is_floating
            )
        return outputs, tape.gradient(total, layer.trainable_weights)

    expected, expected_gradients = run(theirs, [row[None] for row in ROWS])
    (got,), gradients = (
        tf.function(lambda x: run(ours, [x]), autograph=False)(X) if sequences else run(ours, [X])
    )
    for index, alone in enumerate(expected):
        all_close([output[index] for output in got], [output[0] for output in alone])
    all_close(gradients, expected_gradients)
    assert [(s.shape[1:], s.ragged) for s in specs] == [
        (tuple(t.shape[1:]), isinstance(t, tf.RaggedTensor)) for t in got
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: vs.layers.LSTM(4, return_state=True),
        lambda: vs.layers.RNN([keras.layers.LSTMCell(4)], return_state=True),
    ],
)
def test_an_empty_row_gives_its_initial_state_as_output_and_state(make):
    initial = list(map(tf.constant, draw([2, 2], 4)))
    output, h, c = keras.tree.flatten(make()(vs.ragged(draw([0, 3], 3)), initial_state=initial))
    all_close([output[0], h[0], c[0]], [initial[0][0], initial[0][0], initial[1][0]])


def test_float64_input_is_cast():
    layer = vs.layers.GRU(4)
    close(layer(vs.ragged(ROWS, dtype="float64")), layer(X))


def test_a_real_step_of_zeros_counts():
    layer = vs.layers.GRU(4)
    assert not np.allclose(layer(vs.ragged([np.r_[ROWS[0], np.zeros((1, 3))]])), layer(X)[:1])


@pytest.mark.parametrize("kind", [keras.Sequential, vs.Sequential])
def test_a_stack_ignores_more_padding(kind):
    stack = [vs.layers.LSTM(4, return_sequences=True), vs.layers.Bidirectional(vs.layers.LSTM(4))]
    model = kind([keras.Input((None, 3)), keras.layers.Masking(), *stack])
    close(model(X.to_tensor(shape=[3, 16, 3])), stack[1](stack[0](X)))


def test_an_attached_mask_is_used_beside_an_initial_state():
    ids, state = keras.Input((None,), dtype="int32"), keras.Input((4,))
    embedding, layer = keras.layers.Embedding(9, 3, mask_zero=True), vs.layers.GRU(4)
    model = keras.Model([ids, state], layer(embedding(ids), initial_state=state))
    initial = tf.constant(draw([1], 4)[0])
    close(
        model([tf.constant([[1, 0, 2, 0]]), initial]),
        layer(embedding(np.array([[1, 2]])), initial_state=initial),
    )


def test_mask_zero_on_ragged_ids_masks_the_zeros():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            keras.layers.Embedding(9, 3, mask_zero=True),
            vs.layers.GRU(4),
        ]
    )
    close(model(vs.ragged([[1, 0, 2], [0]])), model(vs.ragged([[1, 2], []])))


@pytest.mark.parametrize("ragged", [False, True])
def test_after_text_vectorization(ragged):
    words = keras.layers.TextVectorization(vocabulary=["a", "b"], ragged=ragged)
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            keras.layers.Embedding(4, 3, mask_zero=not ragged),
            vs.layers.LSTM(2),
        ]
    )
    model.compile("sgd", "mse")
    texts = tf.constant(["a b b a", "", "b"])
    model.fit(texts, np.ones((3, 2)), verbose=0)
    close(model.predict(texts, verbose=0)[2:], model(texts[2:]))


@pytest.mark.parametrize("style", ["sequential", "functional", "subclassed"])
def test_plain_keras_models_fit_evaluate_and_predict_ragged_batches(style):
    layers = [
        vs.layers.Bidirectional(vs.layers.LSTM(4, return_sequences=True)),
        vs.layers.FinalState(bidirectional=True),
    ]

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = layers

        def call(self, x):
            return self.stack[1](self.stack[0](x))

    inputs = keras.Input((None, 3), ragged=True)
    model = {
        "sequential": lambda: keras.Sequential(layers),
        "functional": lambda: keras.Model(inputs, layers[1](layers[0](inputs))),
        "subclassed": Subclassed,
    }[style]()
    model.compile(keras.optimizers.Adam(0.05), "mse")
    data = vs.data.batches(ROWS, np.full((3, 8), 0.5), batch_size=2)
    first = model.fit(data, epochs=5, verbose=0, shuffle=False).history["loss"][0]
    assert model.evaluate(data, verbose=0) < first / 2
    close(model.predict(data, verbose=0), model(X))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-6), ("mixed_float16", 5e-3), ("mixed_bfloat16", 3e-2)]
)
def test_other_precisions(dtype, tolerance):
    exact, layer = (
        vs.layers.Bidirectional(vs.layers.LSTM(4, return_sequences=True, dtype=d)) for d in ("float32", dtype)
    )
    for own in (exact, layer):
        own.build(X.shape)
    layer.set_weights(randomize(exact).get_weights())
    with tf.GradientTape(persistent=True) as tape:
        got, expected = layer(X).values, exact(X).values
    assert got.dtype == layer.compute_dtype != "float32"
    close(got, expected, tolerance)
    all_close(tape.gradient(got, layer.weights), tape.gradient(expected, exact.weights), tolerance)


def test_regularizers_see_only_real_steps_and_constraints_hold():
    options = {"kernel_regularizer": "l2", "recurrent_constraint": "non_neg", "return_sequences": True}
    layer = vs.layers.GRU(4, activity_regularizer=lambda x: tf.reduce_sum(1 + x**2), **options)
    expected = np.sum(1 + layer(X).values ** 2) / 3 + 0.01 * np.sum(layer.cell.kernel.numpy() ** 2)
    close(sum(layer.losses), expected)
    padded, mask = scatter(ROWS, 3, "holes")
    with tf.GradientTape() as tape:
        layer(padded, mask=mask)
        loss = sum(layer.losses)
    close(loss, expected)
    keras.optimizers.SGD().apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert layer.cell.recurrent_kernel.numpy().min() == 0


@pytest.mark.parametrize("traced", [False, True])
def test_a_custom_cell_keeps_one_dropout_mask_for_each_row(traced):
    cell = keras.layers.SimpleRNNCell(3, None, False, "identity", "zeros", dropout=0.5)
    layer = vs.layers.RNN(
        [cell, keras.layers.SimpleRNNCell(3, None, False, "identity", "zeros")], return_sequences=True
    )
    x = vs.ragged([np.ones((n, 3)) for n in (3, 5, 1, 4, 2)])
    call = tf.function(layer) if traced else layer
    rows = call(x, training=True).numpy()
    assert all((row == row[0]).all() for row in rows) and set(np.concatenate(rows).ravel()) == {0, 2}
    close(call(x), x)


@pytest.mark.parametrize(
    "make", [vs.layers.LSTM, lambda *a, **o: vs.layers.RNN([keras.layers.GRUCell(*a)], **o)]
)
def test_a_chunked_run_equals_the_whole_and_rows_reset_alone(make):
    layer = make(4, stateful=True, return_sequences=True)
    whole = layer(X)
    final = (state := keras.tree.flatten(layer.states)[0]).numpy()
    layer.reset_state()
    close(tf.concat([layer(chunk) for chunk in vs.data.chunks(X, steps=2)], axis=1), whole)
    for rows in ([1], [False, True, False], []):
        layer.reset_state(rows)
        close(state, final * [[1], [0], [1]])
    with pytest.raises(ValueError, match="from 0 to 2"):
        layer.reset_state([3])
    with pytest.raises(FAILURES, match="same number of rows"):
        layer(X[:2])


def test_states_pass_in_and_out():
    layer, state = vs.layers.LSTM(4, return_state=True), None
    for chunk in vs.data.chunks(X, steps=4):
        _, *state = layer(chunk, initial_state=state)
    all_close(state, layer(X)[1:])


def test_options_that_change_nothing():
    plain, other = vs.layers.GRU(4), vs.layers.GRU(4, unroll=True, zero_output_for_mask=False)
    expected = plain(X)
    other.build(X.shape)
    other.set_weights(plain.get_weights())
    close(other(X), expected)


def test_the_engine_is_not_saved_but_other_options_are():
    layer = vs.layers.Bidirectional(vs.layers.LSTM(4, engine="portable", recompute=True, weight_dropout=0.25))
    assert layer.backward_layer.engine == "portable"
    copy = vs.layers.Bidirectional.from_config(layer.get_config()).backward_layer
    assert (copy.engine, copy.recompute, copy.weight_dropout) == ("auto", True, 0.25)


@pytest.mark.parametrize("sequences", [False, True])
def test_bidirectional_runs_the_call_of_a_subclass(sequences):
    class Doubled(vs.layers.LSTM):
        def call(self, sequences, initial_state=None, mask=None, training=False):
            return 2 * super().call(sequences, initial_state, mask, training)

    doubled, plain = (
        vs.layers.Bidirectional(c(2, return_sequences=sequences)) for c in (Doubled, vs.layers.LSTM)
    )
    got, _ = doubled(X), plain(X)
    plain.set_weights(doubled.get_weights())
    close(got, 2 * plain(X))


def test_bidirectional_takes_a_keras_layer_and_initial_weights():
    first = vs.layers.Bidirectional(vs.layers.GRU(4))
    expected = first(X)
    close(vs.layers.Bidirectional(keras.layers.GRU(4), weights=first.get_weights())(X), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.layers.Bidirectional(vs.layers.LSTM(4)), "use vs.layers.Bidirectional"),
        (lambda: vs.layers.LSTM(4, engine="fast"), "one of"),
        (lambda: vs.layers.LSTM(4, engine="native", use_cudnn=True), "contradicts"),
        (lambda: vs.layers.LSTM(4, weight_dropout=1), "weight_dropout"),
        (lambda: vs.layers.RNN(Clockwork(), weight_dropout=0.5), "needs Keras's own"),
        (lambda: vs.layers.RNN(Clockwork(), engine="cudnn")(X), "knows only"),
        (lambda: vs.layers.Bidirectional(keras.layers.Dense(2)), "Expected a vs.layers.LSTM"),
        (lambda: vs.layers.Bidirectional(vs.layers.GRU(2), backward_layer=vs.layers.GRU(2)), "opposite"),
        (lambda: vs.layers.LSTM(4)(ROWS), "list of arrays into one tensor"),
        (lambda: vs.layers.LSTM(4)(vs.ragged([[1.0, 2.0]])), "its own axis"),
        (lambda: vs.layers.LSTM(4)(tf.ragged.constant([[[1.0, 2.0]]])), "vs.ragged"),
        (lambda: vs.layers.LSTM(4)(vs.ragged([ROWS], ragged_rank=2)), "TimeDistributed"),
        (lambda: vs.layers.LSTM(4)(X, initial_state=[tf.ones([3, 4])]), "expected 2 tensor"),
        (lambda: vs.layers.GRU(4)(X, initial_state=tf.ones([1, 4])), "one row for each"),
        (lambda: vs.layers.GRU(4)(X, mask=tf.ones([3, 6], bool)), "both ragged or both padded"),
        (lambda: [layer(x) for layer in [vs.layers.GRU(4)] for x in (X, X[..., :2])], "time_axis"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_mask_of_the_wrong_shape_fails_alike_on_every_engine(engine):
    layer = vs.layers.LSTM(4, engine=engine)
    specs = [tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, None], tf.bool)]
    for call in (
        lambda x, mask: layer(x, mask=mask),
        tf.function(lambda x, mask: layer(x, mask=mask), specs),
    ):
        with pytest.raises(FAILURES, match="Expected a mask of shape"):
            call(tf.ones([2, 3, 3]), tf.ones([3, 2], bool))
