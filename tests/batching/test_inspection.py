"""vs.layer_outputs and vs.testing.check_invariance."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, classifier, close, draw, randomize, tagger

import varseq_tf as vs

ROWS = draw([6, 0, 3, 9], 3)
X = vs.ragged(ROWS)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", [vs.Sequential, keras.Sequential])
def test_layer_outputs_equal_the_layers_called_in_turn(kind, traced):
    model = classifier(kind)

    def by_hand(model, x):
        return {layer.name: (x := layer(x)) for layer in model.layers}

    def run(collect):
        with tf.GradientTape() as tape:
            outputs = collect(model, X)
            total = sum(tf.reduce_sum(getattr(t, "values", t) ** 2) for t in outputs.values())
        return outputs, tape.gradient(total, model.trainable_weights)

    all_close((tf.function(run) if traced else run)(vs.layer_outputs), run(by_hand))
    assert list(vs.layer_outputs(model, ROWS)) == [layer.name for layer in model.layers]


def test_layer_outputs_come_from_one_pass_of_a_branching_model():
    inputs, shared = (
        keras.Input((None, 3), ragged=True),
        vs.layers.GRU(3, return_sequences=True, dropout=0.5, name="shared"),
    )
    once = shared(inputs)
    model = keras.Model(inputs, keras.layers.Concatenate(name="both")([once, shared(once)]))
    outputs = vs.layer_outputs(model, X, training=True)
    close(outputs["both"], tf.concat(outputs["shared"], -1))
    assert not np.allclose(outputs["both"].values, model(X).values)
    assert list(vs.layer_outputs(model, X, layers=[shared])) == ["shared"]
    with pytest.raises(ValueError, match="'shared', 'both'"):
        vs.layer_outputs(model, X, layers=["gru"])


@pytest.mark.parametrize("written", [{}, {"training": False}, {"training": True}])
@pytest.mark.parametrize("training", [False, True])
def test_layer_outputs_train_exactly_where_the_model_does(written, training):
    inputs = keras.Input((64,))
    model, x = (
        keras.Model(inputs, keras.layers.Dropout(0.5, name="drop")(inputs, **written)),
        tf.ones([1, 64]),
    )
    got = vs.layer_outputs(model, x, training=training)["drop"]
    assert np.all(got == 1) == np.all(model(x, training=training) == 1)


@pytest.mark.parametrize("make", [tagger, classifier])
def test_our_models_are_invariant(make):
    assert vs.testing.check_invariance(make(), ROWS) is None


def masked(*layers):
    return randomize(keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), *layers]))


@pytest.mark.filterwarnings("ignore:Layer")
@pytest.mark.parametrize("x", [ROWS, X.to_tensor().numpy()])
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_built_in_convolution_is_named(x, padding):
    model = masked(keras.layers.Conv1D(4, 3, padding=padding, name="guilty"), keras.layers.LSTM(2))
    with pytest.raises(AssertionError, match="Layer 'guilty'"):
        vs.testing.check_invariance(model, x)
    vs.testing.check_invariance(masked(vs.layers.Conv1D(4, 3, padding=padding), vs.layers.LSTM(2)), x)


@pytest.mark.filterwarnings("ignore:Layer")
def test_stacked_built_in_lstms_are_named_where_keras_drops_their_mask():
    model = masked(
        keras.layers.LSTM(4, return_sequences=True, name="lower"), keras.layers.LSTM(2, name="upper")
    )
    if model.layers[1].supports_masking:
        assert vs.testing.check_invariance(model, ROWS) is None
    else:
        with pytest.raises(AssertionError, match=r"Layer 'lower' passes on no mask.*'upper'"):
            vs.testing.check_invariance(model, ROWS)


def test_a_layer_that_mixes_rows_is_named():
    centre = keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), name="centre")
    with pytest.raises(AssertionError, match="Layer 'centre' depends"):
        vs.testing.check_invariance(
            keras.Sequential([keras.Input((None, 3), ragged=True), vs.layers.GRU(2), centre]), ROWS
        )


def keras_model(function):
    inputs = keras.Input((None, 3))
    return randomize(keras.Model(inputs, function(keras.layers.Masking()(inputs))))


def pooled(h, name="pool"):
    return keras.layers.GlobalAveragePooling1D(name=name)(h)


def residual_attention(h):
    attended = keras.layers.MultiHeadAttention(1, 2, name="attend")(h, h)
    return pooled(keras.layers.Add(name="sum")([h, attended]) + 1)


@pytest.mark.filterwarnings("ignore:Layer")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: pooled(keras.layers.Dense(2)(h + 1)), r"Operation 'add\w*' passes on no mask, so 'pool'"),
        (lambda h: keras.layers.Dense(2)(h[:, -1]), r"Operation 'get_item\w*' depends on the padding"),
        (residual_attention, "Layer 'attend' takes the mask off its input, 'sum' passes on none, so 'pool'"),
        (lambda h: pooled(h) - keras.ops.max(pooled(h, "again")), r"Operation 'max\w*' mixes the rows"),
        (
            lambda h: keras.Sequential(
                [keras.layers.Dense(2), keras.layers.Conv1D(2, 3, padding="same", name="inner")]
            )(h),
            "Layer 'inner' depends on the padding",
        ),
    ],
)
def test_the_call_that_is_really_at_fault_is_named(function, message):
    with pytest.raises(AssertionError, match=message):
        vs.testing.check_invariance(keras_model(function), ROWS)


@pytest.mark.filterwarnings("ignore:Layer")
def test_the_same_graphs_pass_in_our_model():
    for function in (residual_attention, lambda h: keras.layers.MaxPooling1D(4)(h + 1)[:, ::-1]):
        plain = keras_model(function)
        assert vs.testing.check_invariance(vs.Model(plain.input, plain.output), ROWS) is None


def test_a_model_that_cannot_run_fails_the_check_by_name():
    model = keras.Sequential([keras.Input((None, 3), ragged=True), keras.layers.Dense(2, name="dense")])
    with pytest.raises(AssertionError, match="Layer 'dense' fails on the batch"):
        vs.testing.check_invariance(model, ROWS)


@pytest.mark.parametrize("source", [keras.layers, vs.layers])
@pytest.mark.parametrize(
    ("made", "called", "reason"),
    [
        ({"dropout": 0.1}, {"use_causal_mask": True}, None),
        ({}, {"return_attention_scores": True}, "returns its scores"),
        ({}, {"attention_mask": np.ones((1, 1, 1), bool)}, None),
        ({"dtype": "float64"}, {}, "computes in float64"),
    ],
)
def test_explain_names_the_attention_that_is_not_native(source, made, called, reason):
    x = keras.Input((None, 3), ragged=True)
    model = vs.Model(x, source.MultiHeadAttention(2, 2, **made)(x, x, **called))
    if source is keras.layers and "return_attention_scores" in called:
        reason = None  # Keras's own code is traced, and only the scores need the table.
    graph = tf.function(lambda: model(X, training=True)).get_concrete_function().graph
    assert any(op.type == "VarseqAttention" for op in graph.get_operations()) == (reason is None)
    assert vs.explain(model).partition("queries x keys, because ")[2] == (f"it {reason}." if reason else "")
