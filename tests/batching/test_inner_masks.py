"""Code that holds the layer which finds its padding."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, close, draw, draw_ids, randomize, slow
from keras import layers as K
from keras import ops
from one_by_one import gradients_of, real, score, slow_calls

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore:.*(mask attached|does not have a `build|runs in Python)")
LENGTHS = [5, 2, 3, 1]
KINDS = {
    "ids": (lambda: K.Embedding(9, 4, mask_zero=True), [own + 1 for own in draw_ids(LENGTHS, 8)], 0),
    "floats": (lambda: K.Masking(-9.0), draw(LENGTHS, 4), -9.0),
}
READS = {
    "mean": lambda h: tf.reduce_mean(h, 1),
    "divisor": lambda h: ops.sum(h, 1) / ops.cast(ops.shape(h)[1], "float32"),
    "static divisor": lambda h: ops.sum(h, 1) / h.shape[1],
    "each step": lambda h: tf.cumsum(h, 1, reverse=True),
}


class Parts:
    def __init__(self, first, function):
        super().__init__()
        self.first, self.function, self.dense = first, function, K.Dense(3, "tanh")

    def call(self, x):
        return self.function(self.dense(self.first(x)))


class Subclassed(Parts, vs.Model):
    pass


class Block(Parts, keras.Layer):
    pass


def made(kind, function, owner=Subclassed, width=None):
    first, rows, fill = KINDS[kind]
    x, code = vs.ragged(rows).to_tensor(fill), owner(first(), function)
    if owner is Block:
        return vs.Sequential([keras.Input((width, *x.shape[2:]), dtype=x.dtype.name), code]), code, rows, x
    code(rows[0][None])
    return code, code, rows, x


@pytest.mark.parametrize(
    ("kind", "name", "owner", "width"),
    [
        ("ids", "mean", Subclassed, None),
        ("floats", "each step", Block, None),
        slow("floats", "divisor", Subclassed, None),
        slow("ids", "static divisor", Subclassed, None),
        slow("ids", "each step", Subclassed, None),
        slow("ids", "divisor", Block, 5),
    ],
)
def test_it_gives_what_each_row_gives_alone(kind, name, owner, width):
    model, code, rows, x = made(kind, READS[name], owner, width)
    weights = [own.value for own in randomize(model).trainable_weights]

    def run(outputs):
        with tf.GradientTape() as tape:
            found = outputs()
            total = tf.add_n(list(map(score, found)))
        return found, gradients_of(tape, total, weights)

    expected, expected_gradients = run(lambda: [code.call(tf.constant(row[None]))[0] for row in rows])
    (output,), gradients = tf.function(lambda: run(lambda: [real(model(x))]), autograph=False)()
    all_close([*output, *gradients], [*expected, *expected_gradients], 2e-4)
    all_close(list(model.predict(x, verbose=0)), expected, 5e-5)


@pytest.mark.slow
def test_fit_with_a_label_at_each_step_and_an_empty_row():
    found = []
    for is_padded in (True, False):
        keras.utils.set_random_seed(0)
        model, _, rows, _ = made("ids", READS["each step"])
        x = vs.ragged([*rows, rows[0][:0]])
        x, y = (x.to_tensor(), x.to_tensor() % 3) if is_padded else (x, x % 3)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        found.append(
            [np.array(model.fit(x, y, shuffle=False, verbose=0).history["loss"]), *model.get_weights()]
        )
    all_close(*found)


def test_a_model_that_is_given_a_mask():
    _, rows, fill = KINDS["floats"]
    x = vs.ragged(rows).to_tensor(fill)
    model = Subclassed(K.Identity(), READS["mean"])
    close(model(K.Masking(-9.0)(x)), [model.call(tf.constant(row[None]))[0] for row in rows])


def test_one_that_mixes_its_rows_vectors_on_purpose():
    model, _, _, x = made("ids", lambda h: tf.matmul(h[:, 0], h[:, 0], transpose_b=True))
    with warnings.catch_warnings(action="error"):
        close(model(x), model.call(x))
    assert not slow_calls(model)


@pytest.mark.parametrize("owner", [Subclassed, Block])
def test_one_that_adds_a_loss(owner):
    class Penalized(owner):
        def call(self, x):
            self.add_loss(tf.reduce_mean(h := self.dense(self.first(x))))
            return tf.reduce_mean(h, 1)

    first, rows, _ = KINDS["ids"]
    code = Penalized(first(), None)
    model = code if owner is Subclassed else vs.Sequential([keras.Input((None,), dtype="int32"), code])
    got, (loss,) = model(vs.ragged(rows).to_tensor()), model.losses
    steps = [code.dense(code.first(row[None]))[0].numpy() for row in rows]
    all_close([got, loss], [np.array([row.mean(0) for row in steps]), np.concatenate(steps).mean()])


@pytest.mark.parametrize(
    ("before", "after", "owner"),
    [(lambda h: tf.identity(h[:, 0]), "mean", Subclassed), slow(lambda h: h[:, 0], "static divisor", Block)],
    ids=["mean", "size"],
)
def test_code_that_starts_to_read_padding_between_eager_calls(before, after, owner):
    reads = [before]

    def read(h):
        """No attribute of the model shows the change."""
        return reads[-1](h)

    model, code, rows, x = made("ids", read, owner, 5)
    model(x)
    reads.append(READS[after])
    close(model(x), [code.call(tf.constant(row[None]))[0] for row in rows])
