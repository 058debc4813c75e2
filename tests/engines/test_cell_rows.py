"""A cell with no program gets several rows at once only if its step is proved to keep them apart."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from cells_by_hand import Cell, check
from helpers import all_close, batch, close, draw, slow
from keras import layers as K
from keras import ops
from one_by_one import gradients_of

import varseq_tf as vs
from varseq_tf.engines.programs import separation

L = vs.layers
ROWS = draw([4, 1, 0, 3], 3)
X = vs.ragged(ROWS)
SLOWLY = "one row at a time"


def unit(cell, x, h):
    h = h + x @ cell.w
    return (h / ops.sqrt(ops.sum(h**2)),)


@pytest.mark.parametrize(("engine", "traced"), [("auto", False), ("portable", True)])
def test_a_cell_that_mixes_rows_gives_each_its_own_result(engine, traced):
    with pytest.warns(UserWarning, match=f"{SLOWLY}.*Sum works across the rows"):
        check(Cell(unit, w=(3, 5)), engine=engine, traced=traced, go_backwards=traced)


@pytest.mark.filterwarnings(f"ignore:.*{SLOWLY}")
@pytest.mark.parametrize("traced", [False, slow(True)])
def test_such_a_cell_on_rows_that_are_all_empty(traced):
    layer = L.RNN(Cell(unit, w=(3, 5)))

    def run(x):
        with tf.GradientTape() as tape:
            output = layer(x)
        return output, gradients_of(tape, output, [layer.cell.w.value])

    got = (tf.function(run, autograph=False) if traced else run)(batch(draw([0, 0], 3), 3))
    all_close(got, (np.zeros((2, 5)), [np.zeros((3, 5))]))


def test_an_activation_that_mixes_rows():
    ours, stock = (source.SimpleRNN(2, lambda x: x / tf.norm(x)) for source in (L, K))
    with pytest.warns(UserWarning, match=f"An activation.*{SLOWLY}"):
        got = ours(X)
    stock.build((1, None, 3))
    stock.set_weights(ours.get_weights())
    close(got, [stock(row[None])[0] if len(row) else [0, 0] for row in ROWS])


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda g: tf.clip_by_norm(g, 1.0)


@tf.custom_gradient
def clipped_in_each_row(x):
    return tf.identity(x), lambda g: tf.clip_by_norm(g, 1.0, axes=[1])


def rows(x):
    return tf.shape(x)[0]


def images(x):
    return tf.reshape(x, [-1, 2, 2, 1])


def applied(layer, prepare=tf.identity):
    return lambda x: ops.reshape(layer(prepare(x)), (ops.shape(x)[0], -1))


def attended(layer, x):
    return layer(x, x)


MIXING = {
    "a mean": lambda x: x - tf.reduce_mean(x, 0),
    "the count": lambda x: x / tf.cast(rows(x), x.dtype),
    "the count in Python": lambda x: x / x.shape[0],
    "a position": lambda x: x + tf.cast(tf.range(rows(x)), x.dtype)[:, None],
    "the first row": lambda x: x + x[0],
    "a reversal": lambda x: x[::-1],
    "a shift": lambda x: tf.concat([x[1:], x[:1]], 0),
    "a roll": lambda x: tf.roll(x, 1, 0),
    "a cumsum": tf.cumsum,
    "a softmax": lambda x: tf.nn.softmax(x, axis=0),
    "a reshape for a transpose": lambda x: tf.reshape(tf.transpose(x), [-1, 4]),
    "a tile for a repeat": lambda x: tf.reshape(tf.tile(x, [2, 1]), [-1, 8]),
    "products of rows": lambda x: x @ tf.transpose(x) @ x,
    "an einsum": lambda x: tf.einsum("bi,ci->bi", x, x),
    "a lookup of rows": lambda x: tf.gather(x, tf.argmax(x, 1)),
    "a branch": lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: x, lambda: -x),
    "a fixed seed": lambda x: keras.random.dropout(x, 0.5, seed=1),
    "a custom gradient": clipped,
}
APART = {
    "features": lambda x: tf.cumsum(tf.roll(x[:, ::-1], 1, 1), -1),
    "a transpose": lambda x: tf.transpose(tf.ones([5, 4]) @ tf.transpose(x)),
    "merged axes": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [-1, 2])), [rows(x), -1]),
    "a lookup": applied(K.Embedding(4, 2), lambda x: tf.argmax(x, 1)),
    "lookups in each row": lambda x: ops.take_along_axis(x, ops.argsort(x), 1),
    "a dilated convolution": applied(K.Conv2D(2, 2, padding="same", dilation_rate=2), images),
    "a transposed convolution": applied(K.Conv2DTranspose(2, 2, 2), images),
    "normalization": applied(K.LayerNormalization(), K.GroupNormalization(2)),
    "attention": applied(functools.partial(attended, K.MultiHeadAttention(2, 2)), images),
    "draws": applied(functools.partial(K.Dropout(0.5), training=True), lambda x: x + tf.random.normal([4])),
    "zeros": lambda x: tf.zeros([rows(x), 2]) + tf.repeat(tf.ones([1, 2]), rows(x), 0),
    "a custom gradient": clipped_in_each_row,
}


def is_proved(function):
    function(tf.ones([1, 4]))  # It builds the layers.
    return separation.is_proved(lambda given: [function(given[0])], [tf.ones([2, 4])], "It")


@pytest.mark.parametrize("name", MIXING)
def test_what_is_not_proved(name):
    with pytest.warns(UserWarning, match=SLOWLY):
        assert not is_proved(MIXING[name])


@pytest.mark.filterwarnings(f"error:.*{SLOWLY}")
@pytest.mark.parametrize("name", APART)
def test_what_is_proved(name):
    assert is_proved(APART[name])


def test_a_variable_that_would_carry_one_row_to_another_is_refused():
    def normalized(cell, x, h, training):
        return (cell.inner[0](h + x, training=training),)

    def remembering(cell, x, h):
        cell.w.assign(ops.max(h := h + x + cell.w, axis=0))
        return (h,)

    layer = L.RNN(Cell(normalized, (3,), inner=[K.BatchNormalization()]))
    assert layer(X).shape == (4, 3)
    for refused in (layer, L.RNN(Cell(remembering, (3,), w=(3,)))):
        with pytest.raises(ValueError, match="Keep such a value in a state"):
            refused(X, training=True)


@pytest.mark.parametrize("training", [False, True])
def test_an_activity_regularizer_on_a_built_in_cell_is_refused(training):
    layer = L.RNN(K.LSTMCell(3, activity_regularizer="l2"))
    with pytest.raises(ValueError, match="give the regularizer to the layer"):
        layer(X, training=training)
    layer.cell.activity_regularizer = None
    assert layer(X, training=training).shape == (4, 3)


def test_a_loss_inside_a_cell_is_refused_in_an_eager_step_too():
    with pytest.raises(ValueError, match="activity_regularizer"):
        L.RNN([K.GRUCell(3, activity_regularizer="l2")])(X, training=True)
