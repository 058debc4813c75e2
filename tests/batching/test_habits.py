"""Things that public Keras code does, and that once read padding, mixed rows or ran slowly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, draw_ids, randomize, slow
from keras import layers as K
from keras import ops
from one_by_one import check, make_model, slow_calls
from rule_cases import ATTENTION, Code, rotary

import varseq_tf as vs

ROWS = draw([5, 1, 3], 4)


def block(call, **layers):
    """A layer that holds these layers, and has this `call`."""
    layer = type("Block", (keras.Layer,), {"call": call})()
    for name, inner in layers.items():
        setattr(layer, name, inner)
    return layer


class Packaged(K.RNN):
    def __init__(self):
        super().__init__(K.GRUCell(3), return_sequences=True)


class Doubling(K.LSTM):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        return super().call(2 * sequences, initial_state, mask, training)


class Calling(keras.Layer):
    def build(self, shape):
        self.inner = K.RNN(K.LSTMCell(3))
        self.inner.build(shape)

    def call(self, x):
        return self.inner.call(x)


class Compiled(keras.Layer):
    def __init__(self):
        super().__init__()
        self.rnn = K.GRU(3, return_sequences=True)

    def build(self, shape):
        self.rnn.build(shape)

    @tf.function
    def call(self, x):
        return tf.nn.softmax(self.rnn(x), 1)


@pytest.mark.parametrize(
    "make",
    [
        Packaged,
        lambda: Doubling(3),
        slow(lambda: Doubling(3, return_sequences=True, go_backwards=True)),
        Calling,
        Compiled,
    ],
)
def test_recurrent_subclasses_and_wrappers_run_on_the_native_engine(make):
    models, _, _ = check(make(), [5, 1, 3], ["ragged", "Masking"])
    assert "runs in C++" in (report := vs.explain(models["ragged"])) and not report.slow


def with_low_rank_query():
    attention = K.MultiHeadAttention(2, 3)
    attention(ROWS[0][None], ROWS[0][None])
    added = keras.Sequential(
        [keras.Input((None, 4)), K.Dense(1), K.EinsumDense("abc,cde->abde", (None, 2, 3))]
    )
    attention._tracker.unlock()
    attention._query_dense = block(lambda self, x: self.a(x) + self.b(x), a=attention._query_dense, b=added)
    return lambda x: attention(x, x)


def pooled_by_layers():
    dense = K.Dense(1)

    def pool(x):
        shares = K.RepeatVector(4)(K.Activation("softmax")(K.Flatten()(dense(x))))
        return ops.sum(K.Permute((2, 1))(shares) * x, 1)

    return pool


def peak(_, x):
    best = ops.max(ops.where(x > 1, x, -np.inf), 1)
    return ops.where(ops.isfinite(best), best, 0.0)


def causal_by_hand(self, x):
    places = ops.arange(ops.shape(x)[1])
    allowed = ops.tile(ops.cast(places[:, None] >= places, "int32")[None], [ops.shape(x)[0], 1, 1])
    return self.attention(x, x, attention_mask=allowed)


FAST = {
    "equality": lambda: block(lambda _, x: ops.where(ops.round(x) == 0, 0.0, x)),
    "an average of one": lambda: lambda x: K.Average()([x]),
    "a wrapped projection": with_low_rank_query,
    "pooling by layers": pooled_by_layers,
    "a maximum of infinities": lambda: block(peak),
    "a causal mask": lambda: block(causal_by_hand, attention=K.MultiHeadAttention(2, 2)),
    "an activation that names an axis": lambda: K.Dense(3, lambda h: ops.softmax(h, axis=2)),
    "a guard that names sizes": lambda: block(lambda _, x: tf.keras.backend.batch_dot(x[..., 0], x, axes=1)),
    "channels first": lambda: block(
        lambda self, x: ops.transpose(self.conv(ops.transpose(x, (0, 2, 1))), (0, 2, 1)),
        conv=K.Conv1D(4, 3, padding="causal", groups=2, data_format="channels_first"),
    ),
    "our layer, made in the call": lambda: block(lambda _, x: vs.layers.GlobalPooling1D("mean")(x)),
    "fixed queries, reshaped": lambda: block(
        lambda self, x: tf.ones([2, 4]) + self.dense(tf.reshape(x[:, 0], [tf.shape(x)[0], -1, 2])),
        dense=K.Dense(4),
    ),
    "a dilated image": lambda: block(
        lambda self, x: self.conv(x[..., None]),
        conv=K.Conv2D(2, (3, 2), padding="same", dilation_rate=(2, 3)),
    ),
    "a mix of rows": lambda: block(lambda _, x: x - ops.mean(x)),
}


@pytest.mark.parametrize("name", FAST)
def test_each_row_gets_its_own_result_with_no_loop(name):
    models, _, _ = check(FAST[name](), [5, 1, 3], ["ragged", "Masking"])
    assert not slow_calls(models["ragged"])


def test_a_branch_that_gives_steps_and_no_rows():
    with pytest.warns(UserWarning, match="on each row alone"):
        check(Code(lambda x: x * tf.signal.hann_window(tf.shape(x)[1])[:, None]), [5, 1, 3], ["ragged"])


def test_a_loop_that_reads_a_weight_runs_on_each_row():
    def call(self, x):
        start = self.dense(x)
        return tf.while_loop(
            lambda i, _: i < tf.shape(x)[1], lambda i, h: (i + 1, self.dense(h)), (0, start)
        )[1]

    with pytest.warns(UserWarning, match="on each row alone"):
        check(block(call, dense=K.Dense(4, "tanh")), [3, 1], ["ragged"])


def test_a_loss_after_a_slow_operation_is_over_the_batch():
    def call(self, x):
        self.add_loss(ops.mean(ops.sort(x, 1) ** 2))
        return x

    model = make_model(block(call), "ragged")
    with pytest.warns(UserWarning, match="on each row alone"):
        model(vs.ragged(ROWS))
    close(model.losses, [np.mean(np.concatenate(ROWS) ** 2)])


def test_a_layer_in_time_distributed_gets_each_step_alone():
    model = make_model(K.TimeDistributed(K.Lambda(lambda x: x / ops.max(ops.abs(x)), (4,))), "ragged")
    all_close(list(model(vs.ragged(ROWS))), [row / abs(row).max(1, keepdims=True) for row in ROWS])


def test_dropout_of_whole_rows_and_a_random_crop():
    x = vs.ragged([np.ones((n, 4), "float32") for n in range(4, 44)])
    model = make_model(K.Dropout(0.5, noise_shape=(None, 1, 1), seed=0), "ragged")
    assert {tuple(np.unique(row)) for row in model(x, training=True)} == {(0,), (2,)}
    assert not slow_calls(model)
    crop = block(lambda self, x: x[:, keras.random.randint((), 0, 4, seed=self.seeds) :])
    crop.seeds = keras.random.SeedGenerator(0)
    cut = x.row_lengths() - tf.function(make_model(crop, "ragged"))(x).row_lengths()
    assert set(cut.numpy()) <= {0, 1, 2, 3}


def test_spectral_normalization_changes_its_state_once_for_a_batch():
    layers = [K.SpectralNormalization(K.Dense(3)) for _ in range(2)]
    model = make_model(layers[0], "ragged")
    layers[1].build((None, None, 4))
    layers[1].set_weights(layers[0].get_weights())
    close(model(vs.ragged(ROWS), training=True)[0], layers[1](ROWS[0][None], training=True)[0])
    all_close(layers[0].get_weights(), layers[1].get_weights())


def test_a_text_is_not_padded_to_the_longest_of_its_batch():
    words, texts = K.TextVectorization(vocabulary=["a", "b"]), ["b", "a b c a a", "b a"]
    layers = [words, K.Embedding(4, 3), K.Conv1D(3, 2, padding="same"), K.GRU(2)]
    model = randomize(vs.Sequential([keras.Input((), dtype="string"), *layers]))
    alone = keras.Sequential(layers)
    close(model.predict(texts, verbose=0), [alone(tf.constant([text]))[0] for text in texts])


def test_a_mask_of_the_source_leaves_the_target_its_steps():
    def call(self, target, source, source_mask):
        return self.attention(target, source, attention_mask=source_mask[:, None])

    decoder, embed = block(call, attention=K.MultiHeadAttention(1, 3)), K.Embedding(9, 3)

    def function(a, b):
        return decoder(target=embed(b), source=embed(a), source_mask=a != 0)

    inputs = [keras.Input((None,), dtype="int32", ragged=True) for _ in range(2)]
    model = randomize(vs.Model(inputs, function(*inputs)))
    sources, targets = ([row + 1 for row in draw_ids(lengths, 8)] for lengths in ([2, 6], [4, 1]))
    expected = [
        function(tf.constant([a]), tf.constant([b]))[0] for a, b in zip(sources, targets, strict=True)
    ]
    all_close(list(model.predict((sources, targets), verbose=0)), expected)
    assert not slow_calls(model)


def test_a_table_of_the_inputs_width_lets_no_padding_through():
    table, ids = tf.constant(draw([5], 2)[0]), keras.Input((5,), dtype="int32")
    embed = K.Embedding(9, 2, mask_zero=True)
    model = vs.Model(ids, K.GlobalMaxPooling1D()(block(lambda _, x: x + table)(embed(ids))))
    expected = np.max(embed.embeddings.numpy()[[6, 7]] + table[:2], 0)
    close(model.predict(np.array([[6, 7, 0, 0, 0]]), verbose=0)[0], expected)


def test_the_mean_of_an_empty_inner_sequence_is_zeros():
    x = keras.Input((None, None, 1), ragged=True)
    nested = tf.ragged.constant([[[[1.0], [3.0]], []], [[[5.0]]]], ragged_rank=2)
    assert vs.Model(x, ops.mean(x, 2))(nested).to_list() == [[[2], [0]], [[5]]]


def test_a_subclassed_model_has_the_checks_of_a_functional_one():
    class Reader(vs.Model):
        def __init__(self):
            super().__init__()
            self.both = vs.layers.Bidirectional(vs.layers.GRU(2, return_sequences=True))
            self.final = vs.layers.FinalState(bidirectional=False)

        def call(self, x):
            return self.final(self.both(x))

    with pytest.raises(ValueError, match="bidirectional"):
        Reader()(vs.ragged(ROWS))


def test_a_layer_of_a_remat_scope_says_that_it_is_not_recomputed():
    with keras.RematScope("full"):
        layer = K.Conv1D(2, 2, padding="same")
    with pytest.warns(UserWarning, match="RematScope"):
        got = make_model(layer, "ragged")(vs.ragged(ROWS), training=True)
    close(got[0], layer(ROWS[0][None])[0])


@pytest.mark.slow
def test_generating_with_positions_and_attention_by_hand():
    tokens = keras.Input((None,), dtype="int32", ragged=True)
    h = Code(ATTENTION["causal by a band"])(Code(rotary)(K.Embedding(7, 4)(tokens)))
    scores = K.Dense(7)(h)
    model, prompts = randomize(vs.Model(tokens, scores), scale=1.5), [[1, 2, 3, 6], [4], [5, 0]]
    expected = [list(prompt) for prompt in prompts]
    for row in expected:
        for _ in range(5):
            row.append(int(np.argmax(keras.Model(tokens, scores)(np.array([row]))[0, -1])))
    assert vs.generate(model, prompts, max_steps=5).to_list() == [row[-5:] for row in expected]


def test_a_slice_of_the_last_steps_can_be_reshaped_to_its_full_size():
    layer = block(
        lambda self, x: ops.reshape(x[:, -3:], (-1, 12)) + ops.reshape(x[:, :3], (ops.shape(x)[0], 12))
    )
    model, rows = vs.Sequential([keras.Input((None, 4), ragged=True), layer]), draw([5, 3], 4)
    close(model.predict(rows, verbose=0), [np.ravel(row[-3:] + row[:3]) for row in rows])
    assert vs.explain(model).slow == ()
    with pytest.raises(ValueError, match="takes 3 steps of each row, but row 1 has only 1"):
        model.predict(ROWS, verbose=0)


def unit(x):
    return x / ops.sqrt(ops.sum(x**2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: K.TimeDistributed(K.Dense(3, unit)),
        lambda: vs.layers.TimeDistributed(K.Activation(unit)),
        lambda: block(lambda self, x: self.dense(ops.mean(x, 1)), dense=K.Dense(3, unit)),
        lambda: block(
            lambda self, x: self.cell(x[:, 0], [x[:, -1]])[0], cell=K.GRUCell(4, recurrent_activation=unit)
        ),
    ],
)
def test_an_activation_without_an_axis_in_one_of_keras_s_layers(make):
    layer = make()
    model = randomize(make_model(layer, "ragged"))
    if hasattr(layer, "layer"):
        expected = [[layer.layer(step[None])[0] for step in row] for row in ROWS]
    else:
        expected = [layer(tf.constant(row)[None])[0] for row in ROWS]
    all_close(list(model(vs.ragged(ROWS))), list(map(np.array, expected)))
    assert not slow_calls(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * tf.cast(tf.reduce_sum(tf.square([2] * x.shape[1])), x.dtype),
        lambda x: ops.array_split(x, 2, axis=1)[0],  # Keras repeats a list by `ops.shape(x)[1] % 2`.
        lambda x: x / len(x[0]),
    ],
)
@pytest.mark.parametrize("traced", [False, slow(True)])
def test_a_length_that_python_counts_with(function, traced):
    with pytest.warns(UserWarning, match="in Python"):
        check(Code(function), [5, 1, 3], ["ragged"], traced=traced)


@pytest.mark.parametrize("traced", [False, slow(True)])
def test_a_shape_that_the_loop_cannot_tell_sends_the_whole_call_to_each_row(traced):
    layer = Code(lambda x: ops.associative_scan(lambda a, b: a + b, tf.sin(x), axis=1))
    with pytest.warns(UserWarning, match="exact but slow"):
        check(layer, [5, 1, 3], ["ragged"], traced=traced)


def test_a_layer_that_counts_its_rows_in_python_gets_each_step_alone():
    model = make_model(vs.layers.TimeDistributed(Counting()), "ragged")
    with pytest.warns(UserWarning, match="in Python"):
        close(model(vs.ragged(ROWS)), vs.ragged(ROWS))


class Counting(keras.Layer):
    def call(self, x):
        return x * len(x)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.filterwarnings("ignore:.*exact but slow")
def test_an_fft_of_no_steps_does_not_end_the_process():
    def smoothed(x):
        steps = tf.shape(x)[1]
        found = tf.signal.irfft(tf.signal.rfft(tf.transpose(x, [0, 2, 1])), [steps])
        found = tf.gather(found, tf.range(tf.maximum(steps, 1)), axis=2)
        return tf.transpose(tf.ensure_shape(found, [None, 4, None]), [0, 2, 1])

    layer = Code(smoothed)
    output = make_model(layer, "ragged")(vs.ragged([ROWS[0], ROWS[0][:0]]))
    all_close(list(output), [layer(tf.constant(ROWS[0])[None])[0], np.zeros((0, 4))])
    with pytest.raises(FAILURES, match="FFT of length 0"):
        make_model(Code(lambda x: x + smoothed(x[:, 1:])[:, :1]), "ragged")(vs.ragged(ROWS))
