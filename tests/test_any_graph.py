"""Any graph in a vs.Model gives each row what the same calls give that dense row alone."""

import keras
import numpy as np
import pieces
import pytest
import tensorflow as tf
from helpers import all_close, batch, close, draw, randomize, scatter, slow

import varseq_tf as vs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMS = ["ragged", "ToPadded", "Masking"]


def make_model(function, form):
    inputs = keras.Input((None, 4), ragged=form != "Masking")
    first = {"ragged": lambda x: x, "ToPadded": vs.layers.ToPadded(), "Masking": keras.layers.Masking(-9.0)}
    return vs.Model(inputs, function(first[form](inputs)))


def real(output):
    return output if getattr(output, "_keras_mask", None) is None else vs.ragged(output)


def gradients_of(tape, total, sources):
    found = tape.gradient(total, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return list(map(tf.convert_to_tensor, found))


def score(output):
    return tf.reduce_sum(tf.sin(getattr(output, "flat_values", output)))


def alone(function, rows, weights):
    """Each row's output, and the gradients of all the steps and of the weights."""
    rows = list(map(tf.constant, rows))
    with tf.GradientTape() as tape:
        tape.watch(rows)
        outputs = [function(row[None])[0] for row in rows]
        total = tf.add_n(list(map(score, outputs)))
    found = gradients_of(tape, total, rows + weights)
    return outputs, [tf.concat(found[: len(rows)], 0), *found[len(rows) :]]


def together(model, rows, form, padding, weights, traced=False):
    x, mask = batch(rows, 4), None
    if form == "Masking":
        padded, mask = scatter(rows, 4, padding)
        x = tf.where(mask[..., None], padded, -9.0)

    def run(x):
        values = getattr(x, "values", x)
        with tf.GradientTape() as tape:
            tape.watch(values)
            output = real(model(x))
            total = score(output)
        return output, gradients_of(tape, total, [values, *weights])

    spec = (
        tf.RaggedTensorSpec([None, None, 4], ragged_rank=1)
        if mask is None
        else tf.TensorSpec([None, None, 4])
    )
    output, gradients = (tf.function(run, [spec], autograph=False) if traced else run)(x)
    return output, [gradients[0] if mask is None else gradients[0][mask], *gradients[1:]]


def check(function, lengths, forms, padding="holes", traced=False):
    models = {form: make_model(function, form) for form in forms}
    weights = [weight.value for weight in randomize(models[forms[0]]).trainable_weights]
    rows = draw(lengths, 4)
    expected, expected_gradients = alone(function, rows, weights)
    for form, model in models.items():
        output, gradients = together(model, rows, form, padding, weights, traced)
        all_close(list(output), expected, 5e-5)
        all_close(gradients, expected_gradients, 2e-4)
    return models, rows, expected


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
        if name in pieces.STEPWISE:
            assert "lengths route" not in vs.explain(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*pieces.SAME, *pieces.RESIZING, *pieces.HEADS])
def test_each_piece_in_a_graph_with_gradients(name):
    form = FORMS[list(pieces.ALL).index(name) % 3]
    check(pieces.ALL[name](), [5, 2, 3, 5], [form], "left", traced=True)


def random_graph(seed, depth=3):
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

    def function(h):
        for first, *others in stages:
            h = keras.ops.tanh(sum((other(h) for other in others), first(h)))
        return h

    print(names)
    return function, random.integers(2, 7, 4).tolist(), ["right", "left", "holes"][random.integers(3)]


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 40))])
def test_random_graphs(seed):
    function, lengths, padding = random_graph(seed)
    check(function, lengths, FORMS, padding)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 106))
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
