"""Any graph in a vs.Model gives each row what the same calls give that dense row alone."""

import keras
import numpy as np
import pieces
import pytest
import tensorflow as tf
from helpers import all_close, close, draw, randomize, scatter, slow
from one_by_one import FORMS, alone, check, gradients_of, slow_calls, together

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_there_are_enough_pieces():
    assert sum(not name.startswith("our ") for name in pieces.ALL) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", pieces.ALL)
def test_each_piece(name):
    function = pieces.ALL[name]()
    models, rows, expected = check(function, [5, 2, 3, 5], FORMS)
    empty, weights = rows[0][:0], [weight.value for weight in models["ragged"].trainable_weights]
    # Most of Keras's layers cannot run an empty row, so its reference is the model on that row alone.
    of_empty, (_, *from_empty) = together(models["ragged"], [empty], "ragged", "left", weights)
    _, (of_steps, *from_row) = alone(function, rows[1:2], weights)
    for form, model in models.items():
        output, gradients = together(model, [empty, rows[1]], form, "left", weights)
        all_close(list(output), [of_empty[0], expected[1]], 5e-5)
        all_close(gradients, [of_steps, *map(tf.add, from_empty, from_row)], 2e-4)
    assert not slow_calls(models["ragged"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*pieces.SAME, *pieces.RESIZING, *pieces.HEADS])
def test_each_piece_in_a_graph_with_gradients(name):
    form = FORMS[list(pieces.ALL).index(name) % 3]
    check(pieces.ALL[name](), [5, 2, 3, 5], [form], "left", traced=True)


class Block(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, pieces.layers_of(function)
        self.gate = self.add_weight(shape=(), initializer="zeros")  # It hides a part until it is changed.

    def call(self, h):
        result = self.function(h)
        return result + keras.ops.tanh(self.gate) * result[:, :1]


class Subclassed(vs.Model):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, pieces.layers_of(function)

    def call(self, h):
        return self.function(h)


def chain(stages):
    def function(h):
        for first, *others in stages:
            h = keras.ops.tanh(sum((other(h) for other in others), first(h)))
        return h

    function.layers = [layer for stage in stages for own in stage for layer in pieces.layers_of(own)]
    return function


def random_graph(seed, depth=3, in_blocks=False):
    """A chain of pieces, with branches that are added together again, and perhaps a head."""
    random = np.random.default_rng(seed)
    names = []

    def pick(*groups):
        choices = [name for group in groups for name in group]
        names.append(choices[random.integers(len(choices))])
        return pieces.ALL[names[-1]]()

    stages = [
        [pick(pieces.STEPWISE, pieces.SAME) for _ in range(random.integers(1, 3))] for _ in range(depth)
    ]
    stages.insert(random.integers(depth + 1), [pick(pieces.RESIZING)])
    if random.random() < 0.5:
        stages += [[pick(pieces.STEPWISE)], [pick(pieces.HEADS)]]
    for _ in range(3 * in_blocks):  # A later block may hold an earlier one.
        start, stop = sorted(random.choice(len(stages) + 1, 2, replace=False))
        stages[start:stop] = [[Block(chain(stages[start:stop]))]]
    print(names)
    return chain(stages), random.integers(2, 7, 4).tolist(), ["right", "left", "holes"][random.integers(3)]


@pytest.mark.parametrize("seed", [*range(2), *map(slow, range(2, 10))])
def test_random_graphs(seed):
    function, lengths, padding = random_graph(seed)
    check(function, lengths, FORMS, padding)


@pytest.mark.parametrize("seed", [16, *map(slow, range(18, 25))])
def test_random_blocks(seed):
    function, lengths, padding = random_graph(seed, in_blocks=True)
    if seed % 2:
        check(function, lengths, [FORMS[seed % 3]], padding, traced=seed % 8 == 1)
        return
    model, rows = Subclassed(function), draw(lengths, 4)
    model(vs.ragged(rows))
    weights = [weight.value for weight in randomize(model).trainable_weights]
    output, gradients = together(model, rows, "ragged", padding, weights)
    all_close([list(output), gradients], alone(function, rows, weights), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [100, 104])
def test_random_graphs_in_fit_predict_and_an_export(seed, tmp_path):
    function, lengths, padding = random_graph(seed)
    form = FORMS[seed % 3]
    models, rows, expected = check(function, lengths, [form], padding)
    model = models[form]
    all_close(list(model.predict(rows, batch_size=3, verbose=0)), expected, 5e-5)

    vs.export(model, tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1")
    reply = served.signatures["serving_default"](
        sequences=scatter(rows, 4, "right")[0], lengths=tf.constant(lengths, tf.int64)
    )
    per_step = "output_lengths" in reply
    got = vs.ragged(reply["outputs"], lengths=reply["output_lengths"]) if per_step else reply["outputs"]
    all_close(list(got), expected, 5e-5)

    # One step of SGD moves the weights by the gradient of the loss of the rows alone.
    def loss():
        return tf.reduce_mean(tf.concat([function(tf.constant(row)[None])[0] for row in rows], 0) ** 2)

    noisy = (keras.layers.Dropout, keras.layers.GaussianNoise, keras.layers.BatchNormalization)
    if not any(isinstance(layer, noisy) for layer in model.layers):
        with tf.GradientTape() as tape:
            before = loss()
        weights = [weight.value for weight in model.trainable_weights]
        after = [w - 0.5 * g for w, g in zip(weights, gradients_of(tape, before, weights), strict=True)]
        model.compile(keras.optimizers.SGD(0.5), "mse")
        zeros = [np.zeros(output.shape) for output in expected]
        close(model.fit(rows, zeros, verbose=0).history["loss"][0], before, 5e-5)
        all_close(weights, after, 2e-4)
