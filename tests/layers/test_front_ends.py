"""Pooling, depthwise convolutions, normalization, dropout and repeats. The reference is Keras on each row."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, randomize, scatter

import varseq_tf as vs
from varseq_tf._compat import keras_names

L, K = vs.layers, keras.layers
ROWS = draw([9, 0, 1, 4, 6], 3)
X = vs.ragged(ROWS)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        *(
            (name, sizes, {})
            for name in ("MaxPooling1D", "AveragePooling1D")
            for sizes in [(2,), (3, 1), (4, 3), (1, 2)]
        ),
        ("DepthwiseConv1D", (3,), {"depth_multiplier": 2, "activation": "tanh"}),
        ("DepthwiseConv1D", (2,), {"strides": 2, "use_bias": False}),
        ("SeparableConv1D", (4, 2), {"dilation_rate": 3, "depth_multiplier": 2}),
        ("SeparableConv1D", (4, 4), {"strides": 2, "activation": "relu"}),
    ],
)
def test_windows_give_what_keras_gives_each_row(name, args, options, padding):
    ours, theirs = (getattr(module, name)(*args, padding=padding, **options) for module in (L, K))
    ours(X), theirs(ROWS[0][None])
    theirs.set_weights(randomize(ours).get_weights())
    x = X.with_values(tf.round(2 * X.values) / 2)  # with ties
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x.values)
        output = ours(x)
        span = (args[-1] - 1) * options.get("dilation_rate", 1) + 1 if options else args[0]
        fits = x.row_lengths().numpy() >= (span if padding == "valid" else 1)
        expected = [theirs(x[index][None])[0] for index in np.flatnonzero(fits).tolist()]
        totals = [tf.reduce_sum(tf.sin(own)) for own in (output.values, tf.concat(expected, 0))]
    all_close([output[index] for index in np.flatnonzero(fits).tolist()], expected)
    assert not output.row_lengths().numpy()[~fits].any()
    pairs = zip(totals, (ours, theirs), strict=True)
    all_close(*(tape.gradient(total, [x.values, *layer.trainable_weights]) for total, layer in pairs))


def test_spatial_dropout_drops_whole_features_of_each_row():
    layer, x = L.SpatialDropout1D(0.25), vs.ragged([np.ones((n, 500)) for n in (3, 0, 2)])
    first, _, last = (row.numpy() for row in layer(x, training=True))
    assert (first == first[0]).all() and (last == last[0]).all() and (first[0] != last[0]).any()
    close(np.unique(first), [0, 4 / 3])
    assert 0.15 < np.mean(first == 0) < 0.35
    close(layer(x), x)


@pytest.mark.parametrize(
    "data",
    [
        lambda: ROWS,
        lambda: X,
        lambda: keras_names.with_mask(*scatter(ROWS, 3, "holes")),
        lambda: vs.data.batches(ROWS, np.arange(5), batch_size=1),
        lambda: vs.data.batches(ROWS, batch_size=2, shuffle=True),
    ],
)
@pytest.mark.parametrize("options", [{}, {"axis": None, "invert": True}])
def test_normalization_adapts_to_the_real_steps(data, options):
    ours, theirs = L.Normalization(**options), K.Normalization(**options)
    ours.adapt(data())
    theirs.adapt(X.values.numpy()[None])
    all_close(ours.get_weights(), theirs.get_weights())
    close(ours(X).values, theirs(X.values[None])[0])


@pytest.mark.parametrize("ragged", [True, False])
def test_a_model_sees_a_later_adapt_and_keeps_it(ragged, tmp_path):
    layer = L.Normalization()
    model = vs.Sequential([keras.Input((None, 3), ragged=ragged), *([] if ragged else [K.Masking()]), layer])
    close(model.predict(ROWS, verbose=0), X)
    layer.adapt([1000 + row for row in ROWS])
    model.save(tmp_path / "model.keras")
    expected = (X - np.mean(X.values, 0) - 1000) / np.std(X.values, 0)
    for own in (model, keras.saving.load_model(tmp_path / "model.keras")):
        close(own.predict(ROWS, verbose=0), expected, 1e-4)


@pytest.mark.parametrize(
    "like", [X, vs.ragged([np.ones(len(row), int) for row in ROWS])], ids=["floats", "ids"]
)
def test_static_features_join_the_steps(like):
    steps, static = keras.Input(like.shape[1:], dtype=like.dtype.name, ragged=True), keras.Input((2,))
    (vectors,) = draw([5], 2)
    got = vs.Model([steps, static], L.RepeatLike()([static, steps])).predict([like, vectors], verbose=0)
    close(got, vs.ragged([np.tile(vector, (len(row), 1)) for vector, row in zip(vectors, ROWS, strict=True)]))


def test_stacked_convlstm_on_uneven_clips():
    layers = [K.ConvLSTM2D(2, 2, return_sequences=True), K.ConvLSTM2D(2, 2)]
    model, clips = (
        vs.Sequential([keras.Input((None, 4, 4, 1), ragged=True), *layers]),
        draw([3, 1, 5], 4, 4, 1),
    )
    close(randomize(model).predict(clips, verbose=0), [layers[1](layers[0](clip[None]))[0] for clip in clips])


def test_time_major_is_accepted_if_false():
    assert "time_major" not in L.LSTM(2, time_major=False).get_config()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: L.GRU(2, time_major=True), "Put the rows first"),
        (lambda: L.MaxPooling1D(padding="causal"), '"valid" or "same"'),
        (lambda: L.MaxPooling1D(strides=0), "strides"),
        (lambda: L.AveragePooling1D(2, data_format="channels_first"), "channels_last"),
        (lambda: L.MaxPooling1D()(vs.ragged([[1.0, 2.0]])), "own axis"),
        (lambda: L.Normalization(axis=1)(X), "among the features"),
        (lambda: L.Normalization().adapt([np.full((2, 3), np.nan)]), "NaN"),
        (lambda: L.Normalization().adapt(X[1:2]), "no steps"),
        (lambda: L.Normalization().adapt({"x": ROWS}), "one input"),
        (lambda: L.Normalization().adapt(vs.data.batches(ROWS).repeat()), "that ends"),
        (lambda: L.Normalization(mean=0.0, variance=1.0).adapt(ROWS), "Leave them out"),
        (lambda: L.RepeatLike()([X, np.ones((5, 2))]), "in that order"),
        (lambda: L.RepeatLike()([np.ones((4, 2)), X]), "same number of rows"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(FAILURES, match=message):
        mistake()
