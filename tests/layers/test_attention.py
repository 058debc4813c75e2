"""Attention and positions. The reference is Keras's layer on each row alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, batch, close, draw, python, randomize, scatter

import varseq_tf as vs
from varseq_tf._compat import keras_names
from varseq_tf.layers.base import Before

L, K = vs.layers, keras.layers
# Lengths on both sides of the bounds between groups.
QUERIES, VALUES, KEYS = draw([5, 40, 1, 17, 4], 4), *(draw([3, 2, 33, 17, 9], n, seed=n) for n in (3, 4))


def pair(name, *args, **options):
    ours, theirs = (getattr(module, name)(*args, **options) for module in (L, K))
    return ours, theirs


def call(layer, inputs, **options):
    return (
        layer(*inputs, **options)
        if isinstance(layer, K.MultiHeadAttention)
        else layer(list(inputs), **options)
    )


def compare(ours, theirs, inputs, form, traced=False, **options):
    for layer in (ours, theirs):
        call(layer, [rows[0][None] for rows in inputs])
    theirs.set_weights(randomize(ours).get_weights())
    rows = [list(map(tf.constant, own)) for own in inputs]
    with tf.GradientTape() as tape:
        tape.watch(rows)
        alone = [
            call(theirs, [row[None] for row in own], return_attention_scores=True, **options)
            for own in zip(*rows, strict=True)
        ]
        total = sum(tf.reduce_sum(tf.sin(own)) for own in keras.tree.flatten(alone))
    *of_rows, of_weights = tape.gradient(total, [*rows, theirs.trainable_weights])
    given = [vs.ragged(own) if form == "ragged" else scatter(own, own[0].shape[1], form) for own in inputs]

    def run(given):
        xs = given if form == "ragged" else [keras_names.with_mask(*own) for own in given]
        sources = [getattr(x, "values", x) for x in xs]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            output, scores = call(ours, xs, return_attention_scores=True, **options)
            output = vs.ragged(output)
            total = tf.reduce_sum(tf.sin(output.values)) + tf.reduce_sum(tf.sin(scores.flat_values))
        return output, scores, tape.gradient(total, [*sources, ours.trainable_weights])

    output, scores, (*of_inputs, got) = (tf.function(run, autograph=False) if traced else run)(given)
    for index, (expected, table) in enumerate(alone):
        close(output[index], expected[0])
        close(scores[index].to_tensor(), table[0])
    all_close(got, of_weights, 1e-4)
    for gradient, own, expected in zip(of_inputs, given, of_rows, strict=True):
        close(gradient if form == "ragged" else gradient[own[1]], tf.concat(expected, 0), 1e-4)


@pytest.mark.parametrize(("form", "traced"), [("ragged", False), ("ragged", True), ("holes", False)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["MultiHeadAttention", "AdditiveAttention"])
def test_values_scores_and_gradients(name, causal, form, traced):
    layers = pair(name, 2, 3, value_dim=5) if name == "MultiHeadAttention" else pair(name)
    inputs = [QUERIES, VALUES, KEYS]
    if form != "ragged":
        inputs = [QUERIES, KEYS]
    compare(*layers, inputs, form, traced, use_causal_mask=causal)


@pytest.mark.parametrize(
    "options",
    [{"use_bias": False, "output_shape": (2, 3)}, {"use_gate": True}, {"sliding_window": 3}],
    ids=lambda options: next(iter(options)),
)
def test_the_other_arguments(options):
    if not options.keys() <= K.MultiHeadAttention(1, 1).get_config().keys():
        pytest.skip("this Keras lacks the argument")
    compare(*pair("MultiHeadAttention", 2, 3, **options), [QUERIES, draw([5, 40, 1, 17, 4], 3)], "ragged")


@pytest.mark.parametrize("form", ["ragged", "left"])
def test_an_attention_mask_counts_the_columns_of_the_input(form):
    ours, theirs = pair("MultiHeadAttention", 2, 3)
    padded, mask = scatter(QUERIES, 4, "right" if form == "ragged" else form)
    x = vs.ragged(QUERIES) if form == "ragged" else keras_names.with_mask(padded, mask)
    allowed = (np.random.default_rng(0).random((5, 42, 42)) < 0.5) | np.eye(42, dtype=bool)
    ours(x, x), theirs(padded.numpy(), padded.numpy())
    theirs.set_weights(randomize(ours).get_weights())
    output = vs.ragged(ours(x, x, attention_mask=allowed))
    for index, (row, real) in enumerate(zip(QUERIES, mask.numpy(), strict=True)):
        close(
            output[index], theirs(row[None], row[None], attention_mask=allowed[index][real][:, real][None])[0]
        )
    with pytest.raises(FAILURES, match="`attention_mask` to cover"):
        ours(x, x, attention_mask=allowed[:, :7, :7])


@pytest.mark.parametrize("form", ["ragged", "holes"])
@pytest.mark.parametrize(
    "shape", [(1, 42), (42, 42), (5, 1, 42), (1, 1, 1, 42), (5, 2, 1, 42), (1, 2, 42, 42), (5, 42, 1)]
)
def test_each_shape_of_attention_mask_stays_on_the_native_op(shape, form):
    ours, theirs = pair("MultiHeadAttention", 2, 3)
    padded, mask = scatter(QUERIES, 4, "right" if form == "ragged" else form)
    x = vs.ragged(QUERIES) if form == "ragged" else keras_names.with_mask(padded, mask)
    shape = tuple(padded.shape[1] if size == 42 else size for size in shape)
    allowed = np.random.default_rng(0).random(shape) < 0.6
    ours(x, x), theirs(padded.numpy(), padded.numpy())
    theirs.set_weights(randomize(ours).get_weights())
    whole = np.broadcast_to(allowed[:, None] if len(shape) == 3 else allowed, (5, 2, *[padded.shape[1]] * 2))
    with tf.GradientTape(persistent=True) as tape:
        got = vs.ragged(ours(x, x, attention_mask=allowed)).values
        rows = []
        for row, table, real in zip(QUERIES, whole, mask.numpy(), strict=True):
            # With its scores, Keras too gives a zero context where all keys are hidden.
            options = {"attention_mask": table[:, real][:, :, real][None], "return_attention_scores": True}
            rows.append(theirs(row[None], row[None], **options)[0][0])
        expected = tf.concat(rows, 0)
    close(got, expected)
    all_close(
        tape.gradient(got, ours.trainable_weights), tape.gradient(expected, theirs.trainable_weights), 1e-4
    )
    if form == "ragged":
        graph = (
            tf.function(lambda: ours(x, x, attention_mask=allowed), autograph=False)
            .get_concrete_function()
            .graph
        )
        (op,) = (op for op in graph.get_operations() if op.type == "VarseqAttention")
        is_of_keys = shape[-2] == 1 and 2 not in shape
        assert (op.get_attr("given_visible"), op.get_attr("biases")) == (is_of_keys, not is_of_keys)


def test_an_attention_mask_whose_shape_is_known_only_when_it_runs():
    layer, x = L.MultiHeadAttention(2, 3), vs.ragged(draw([3, 0, 4], 4))
    layer(x, x)
    specs = tf.RaggedTensorSpec([None, None, 4], ragged_rank=1), tf.TensorSpec([None] * 4, tf.bool)
    traced = tf.function(lambda x, allowed: layer(x, x, attention_mask=allowed), specs, autograph=False)
    for shape in [(3, 2, 4, 4), (1, 1, 1, 5), (3, 2, 4, 1)]:
        allowed = np.random.default_rng(0).random(shape) < 0.6
        close(traced(x, allowed).values, layer(x, x, attention_mask=allowed).values)
    assert traced(x[:0], np.ones((0, 1, 0, 0), bool)).values.shape == (0, 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_rate_of_dropout_is_that_of_the_inner_layer(dtype):
    x = vs.ragged(QUERIES[:1])
    for outer, inner, drops in [(0.5, 0.0, False), (1e-9, 0.5, True), (0.0, 0.5, False)]:
        layer = L.MultiHeadAttention(2, 3, dropout=outer, dtype=dtype)
        expected = layer(x, x).values
        keras_names.attention_parts(layer)[-1].rate = inner
        assert (np.abs(layer(x, x, training=True).values - expected).max() > 1e-3) == drops


@pytest.mark.parametrize("which", [(0, 1, 2), (0, 1, 1), (0, 0, 2), (0, 1, 0), (0, 0, 0)])
@pytest.mark.parametrize("name", ["MultiHeadAttention", "AdditiveAttention"])
def test_a_stream_whose_values_or_keys_are_not_its_queries(name, which):
    windows = name == "MultiHeadAttention" and "sliding_window" in K.MultiHeadAttention(1, 1).get_config()
    options = {"sliding_window": 3} if windows and which[1] else {}
    layer = L.MultiHeadAttention(2, 3, **options) if name == "MultiHeadAttention" else L.AdditiveAttention()
    whole = [vs.ragged(draw([7, 0, 3], 4, seed=seed)) for seed in range(3)]
    expected, states = call(layer, [whole[index] for index in which], use_causal_mask=True), None
    for start, stop in [(0, 2), (2, 2), (2, 6), (6, 7)]:
        chunks = [rows[:, start:stop] for rows in whole]
        outputs, states, _ = layer._stream([chunks[index] for index in which], Before(states, None, False))
        close(outputs.values, expected[:, start:stop].values)
    assert [state.shape[1] for state in states] == [*[3 if options else 7] * len(set(which[1:])), 1]
    with pytest.raises(FAILURES, match="row 0 has 7 queries and 1 keys"):
        layer._stream([whole[0], chunks[1], chunks[2]], Before(None, None, False))


def test_a_query_with_no_keys_has_a_zero_context():
    x, memory = vs.ragged(draw([2, 3, 0], 4)), vs.ragged(draw([0, 2, 1], 4))
    output, scores = L.AdditiveAttention()([x, memory], return_attention_scores=True)
    assert not output[0].numpy().any() and scores.to_list()[0::2] == [[[], []], []]
    layer = L.MultiHeadAttention(2, 3)
    layer(x, memory)
    bias = np.tile(randomize(layer).output_dense.bias, (5, 1))
    close(layer(x, memory)[0], bias[:2])
    close(layer(x, memory, attention_mask=np.zeros((3, 3, 2), bool)).values, bias)


def test_dense_input_gives_what_keras_gives():
    ours, theirs = pair("MultiHeadAttention", 2, 3, activity_regularizer="l2")
    x, memory = np.stack(draw([5, 5], 4)), np.stack(draw([3, 3], 4))
    ours(x, memory), theirs(x, memory)
    theirs.set_weights(randomize(ours).get_weights())
    all_close(*(layer(x, memory, return_attention_scores=True) for layer in (ours, theirs)))
    close(sum(ours.losses), sum(theirs.losses))


@pytest.mark.parametrize(
    "make", [lambda: L.MultiHeadAttention(1, 2, dropout=0.5), lambda: L.AdditiveAttention(dropout=0.5)]
)
def test_dropout_acts_in_training_and_is_unbiased(make):
    layer, x = make(), vs.ragged([QUERIES[0]] * 2000 + [QUERIES[1]])
    expected = call(layer, [x, x])[0]
    dropped = tf.function(lambda: call(layer, [x, x], training=True), autograph=False)
    first, second = (dropped()[:-1].to_tensor() for _ in range(2))
    assert np.abs(first - second).max() > 0.1
    close(np.mean(first, 0), expected, 0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: L.MultiHeadAttention(1, 2)(x, x[:2]), "same number of rows"),
        (lambda x: L.MultiHeadAttention(1, 2)(x, x, x[:, 1:]), "row 0 has 5 values and 4 keys"),
        (lambda x: L.MultiHeadAttention(1, 2, attention_axes=2), "keras.layers.MultiHeadAttention"),
        (lambda x: L.AdditiveAttention()(x), r"\[query, value\]"),
        (lambda x: L.AdditiveAttention()([x, x[..., :2]]), "equal numbers of features"),
        (lambda x: L.PositionEmbedding(20)(x), "at most 20 steps, but row 1 has 40"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(FAILURES, match=message):
        mistake(vs.ragged(QUERIES))


@pytest.mark.parametrize("ragged", [True, False])
def test_scores_come_out_of_a_model(ragged):
    inputs = keras.Input((None,), dtype="int32", ragged=ragged)
    h = K.Embedding(9, 4, mask_zero=not ragged)(inputs)
    h, table = L.MultiHeadAttention(2, 3)(h, h, return_attention_scores=True)
    model = vs.Model(inputs, [table, *L.AttentionPooling1D(3)(h, return_attention_scores=True)])
    rows = [[1, 2, 3], [], [4, 5]]
    table, pooled, weights = model.predict(rows, batch_size=2, verbose=0)
    assert [np.shape(own) for own in table.to_list()] == [(2, 3, 3), (2, 0), (2, 2, 2)]
    close(tf.reduce_sum(weights, 1), [1, 0, 1])
    close(pooled[2], model.predict(rows[2:], verbose=0)[1][0])


def test_pooling_scores_are_the_weights_of_its_mean():
    x = batch(draw([3, 0, 2], 4), 4)
    pooled, weights = L.AttentionPooling1D(3)(x, return_attention_scores=True)
    close(pooled, tf.reduce_sum(x * weights[..., None], 1))


def test_positions():
    x, fixed, learnt = vs.ragged(draw([3, 0, 70], 5)), L.PositionEmbedding(), L.PositionEmbedding(70)
    angles = np.arange(70)[:, None] / 10000 ** (np.array([0, 0, 2, 2, 4]) / 5)
    waves = np.where(np.arange(5) % 2, np.cos(angles), np.sin(angles))
    close((fixed(x) - x).values, np.r_[waves[:3], waves])
    close((learnt(x) - x).values, np.r_[learnt.embeddings[:3], learnt.embeddings])


@pytest.mark.slow
def test_memory_follows_each_rows_own_table():
    """In the TensorFlow form."""
    code = """
import resource, numpy as np, tensorflow as tf, varseq_tf as vs
vs.engines.may_attend = lambda *_: False
layer = vs.layers.MultiHeadAttention(4, 16)

@tf.function(input_signature=[tf.RaggedTensorSpec([None, None, 64], ragged_rank=1)])
def step(x):
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer(x, x, attention_mask=tf.ones([1, 1], tf.bool)).values ** 2)
    return tape.gradient(total, layer.trainable_weights)

def peak(lengths):
    step(vs.ragged([np.ones((n, 64), "float32") for n in lengths]))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

before = peak([10] * 300)
print(peak([10] * 300 + [2000]) - before)
"""
    assert float(python("-c", code).stdout) < 400
