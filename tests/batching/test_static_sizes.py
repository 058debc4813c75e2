"""Code that reads `x.shape[1]`, which is None in a graph."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, close, draw, randomize, slow
from keras import layers as K
from keras import ops
from one_by_one import FORMS, alone, check, make_model, together

import varseq_tf as vs

ROWS = draw([5, 2, 1, 5], 4)
IN_PYTHON = "runs in Python.*keras.ops.shape"


class Block(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.dense, self.drop = function, K.Dense(4, "tanh"), K.Dropout(0.5)

    def call(self, x):
        return self.function(self, self.dense(x))


def cropped(_, x):
    return ops.repeat(x[:, ::2], 2, 1)[:, : x.shape[1]]


def placed(_, x):
    return x + np.linspace(-1, 1, 200, dtype="float32").reshape(1, 50, 4)[:, : x.shape[1]]


READS = {
    "crop": cropped,
    "divisor": lambda _, x: ops.sum(x, 1) / (x.shape[1] or 1),
    "branch": lambda _, x: tf.reduce_sum(x[:, :3] if (x.shape[1] or 0) > 3 else x, 1),
}


def shape_list(x):
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape.as_list())]


def guarded(_, x):
    if x.shape[1] is not None and x.shape[1] > 5:
        raise ValueError("It is too long.")
    return x


AS_TENSORS = {
    **{name: READS[name] for name in ("crop", "divisor")},
    "root": lambda _, x: x * (x.shape[1] or 1) ** -0.5,
    "list": lambda _, x: tf.reshape(x, [*shape_list(x)[:2], 2, 2]),
    "guard": guarded,
}


@pytest.mark.parametrize("name", AS_TENSORS)
def test_a_size_that_can_be_a_tensor_needs_no_loop(name):
    models, _, _ = check(Block(AS_TENSORS[name]), [5, 2, 1, 5], FORMS[:1], traced=True)
    assert not vs.explain(models["ragged"]).slow


def test_a_length_that_the_code_refuses_is_refused_in_a_batch():
    with pytest.raises(FAILURES, match=r"row 1.*It is too long"):
        make_model(Block(guarded), "ragged").predict(draw([2, 6], 4), verbose=0)


@pytest.mark.parametrize(
    "function", [READS["branch"], slow(lambda _, x: 2 * x if (x.shape[1] or 0) % 2 else x)]
)
def test_a_branch_on_the_size_runs_in_python(function):
    with pytest.warns(UserWarning, match=IN_PYTHON):
        check(Block(function), [5, 2, 1, 5], FORMS[::2], traced=True)


def in_python(_, x):
    return cropped(_, x) * float(x.shape[1] or 1)


def test_a_mask_that_is_made_in_python_goes_on_to_the_next_layer():
    class Hiding(Block):
        def __init__(self):
            super().__init__(in_python)
            self.masking = K.Masking()

        def call(self, x):
            return self.masking(super().call(x) * ops.cast(x[..., :1] > 0, x.dtype))

    block, rnn = Hiding(), K.GRU(2)
    with pytest.warns(UserWarning, match=IN_PYTHON):
        check(lambda x: rnn(block(x)), [5, 7], FORMS[:1], traced=True)


def last(x, most=100):
    return x[:, -most:] if x.shape[1] is not None and x.shape[1] > most else x


LONG_READS = {
    "crop": lambda _, x: last(x),
    "factor": lambda _, x: tf.sin(x) * (0.5 if (x.shape[1] or 0) > 100 else 1.0),
    "pooled": lambda _, x: tf.reduce_mean(last(x), 1),
    "with a table": lambda _, x: ops.cumsum(last(x + tf.ones([400, 4])[: ops.shape(x)[1]]), 1) / 100,
}


@pytest.mark.parametrize("name", ["crop", *map(slow, list(LONG_READS)[1:])])
def test_a_read_that_matters_only_for_long_rows(name):
    with pytest.warns(UserWarning, match=IN_PYTHON):
        check(Block(LONG_READS[name]), [5, 130], FORMS[:1], traced=True)


@pytest.mark.slow
def test_an_export_is_refused_for_a_read_beyond_the_rows_of_its_check(tmp_path):
    model = make_model(Block(lambda _, x: ops.mean(last(x, 4096), 1)), "ragged")
    with pytest.raises(ValueError, match=r"no export.*`x.shape\[1\]`"):
        vs.export(model, tmp_path / "model")


def test_a_size_that_is_read_but_not_used_keeps_the_loop_in_the_graph():
    def function(_, x):
        _, _, features = x.shape
        return ops.repeat(x[:, ::2], 2, 1)[:, : ops.shape(x)[1]] / features

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in Python")
        check(Block(function), [5, 2], FORMS[:1], traced=True)


@pytest.mark.slow
def test_fit_and_predict_with_dropout_and_with_the_wrappers():
    def loss(y_true, y_pred):
        return ops.sum((y_true - y_pred) ** 2, (1, 2)) / (y_pred.shape[1] or 1)

    found = []
    for eager in (True, False):
        keras.utils.set_random_seed(0)
        blocks = Block(lambda own, x: own.drop(in_python(own, x))), vs.layers.PerSequence(Block(in_python))
        model = vs.Sequential([keras.Input((None, 4), ragged=True), *blocks])
        blocks[0].drop.seed_generator.state.assign([1, 2])
        model.compile("sgd", vs.losses.PerSequence(loss), run_eagerly=eager)
        logs = model.fit(ROWS, ROWS, epochs=2, shuffle=False, verbose=0).history["loss"]
        found.append([np.array(logs), model.predict(ROWS, verbose=0), *model.get_weights()])
    all_close(*found)


def test_what_python_cannot_serve_is_refused_with_the_remedy():
    weight = tf.Variable(2.0)
    model, x = make_model(Block(lambda own, x: in_python(own, x * weight)), "ragged"), vs.ragged(ROWS)
    gradient = tf.function(lambda: tf.gradients(model(x).values, x.values), autograph=False)
    with pytest.warns(UserWarning, match=IN_PYTHON), pytest.raises(tf.errors.OpError, match="does not hold"):
        gradient()


class Placed(keras.Layer):
    def call(self, x):
        return placed(self, x)


class Averaged(keras.Layer):
    def call(self, x):
        return ops.sum(x, 1) / x.shape[1]


class Chain(vs.Model):
    def __init__(self, *kinds):
        super().__init__()
        self.chain = [K.Dense(4, "tanh"), *(own() for own in kinds)]

    def call(self, x):
        for layer in self.chain:
            x = layer(x)
        return x


@pytest.mark.parametrize("kinds", [(Placed, Averaged), slow((Placed,))])
def test_a_subclassed_model_that_has_no_trace_for_all_lengths(kinds, tmp_path):
    model, spec = Chain(*kinds), tf.RaggedTensorSpec([None, None, 4], ragged_rank=1)
    model(ROWS[0][None])
    weights = [own.value for own in randomize(model).trainable_weights]
    expected = alone(model.call, ROWS, weights)
    with pytest.warns(UserWarning, match=IN_PYTHON):
        output, gradients = together(model, ROWS, "ragged", None, weights, traced=True)
    all_close([*output, *gradients], [*expected[0], *expected[1]], 2e-4)
    all_close(list(model(vs.ragged(ROWS))), expected[0], 5e-5)
    with pytest.raises(ValueError, match=r"no export.*`x.shape\[1\]`"):
        vs.export(model, tmp_path / "model", input_signature=spec)


def test_a_layer_that_declares_its_shape_needs_no_such_trace():
    class Declared(Placed):
        def compute_output_shape(self, shape):
            return shape

    with pytest.warns(UserWarning, match=IN_PYTHON):
        check(Declared(), [5, 2], FORMS[::2], traced=True)


def test_a_loss_that_divides_by_the_number_of_steps():
    loss = vs.losses.PerSequence(lambda a, b: ops.sum((a - b) ** 2, (1, 2)) / b.shape[1])
    got = tf.function(lambda x: loss(x, 3 * x), autograph=False)(vs.ragged(ROWS))
    close(got, np.mean([np.sum((2 * row) ** 2) / len(row) for row in ROWS]))


class Crop(keras.Layer):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def call(self, long, short):
        return long[:, : self.count(short)]


@pytest.mark.parametrize("count", [lambda x: x.shape[1], slow(lambda x: ops.shape(x)[1])])
def test_one_input_is_cropped_to_another(count):
    crop, inputs = Crop(count), [keras.Input((None, 4), ragged=True) for _ in range(2)]
    model, short = vs.Model(inputs, crop(*inputs)), draw([3, 1, 1, 5], 4)
    expected = [a[: len(b)] for a, b in zip(ROWS, short, strict=True)]
    all_close(list(model.predict([ROWS, short], verbose=0)), expected)
    down, up = K.MaxPooling1D(2, padding="same"), K.UpSampling1D(2)
    check(lambda x: crop(up(down(x)), x), [5, 2, 1], FORMS[:1], traced=True)


def test_it_is_refused_beside_tensorflows_own_random_numbers():
    class Noisy(keras.Layer):
        def call(self, x, training=False):
            return in_python(self, tf.nn.dropout(x, 0.1) if training else x)

    model = make_model(Noisy(), "ragged")
    with pytest.raises(ValueError, match=r"tf.random.*keras.ops.shape"):
        tf.function(lambda x: model(x, training=True), autograph=False)(vs.ragged(ROWS))
