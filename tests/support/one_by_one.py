"""Compares a vs.Model on a batch with the same calls on each dense row alone, in values and gradients."""

import keras
import tensorflow as tf
from helpers import all_close, batch, draw, randomize, scatter

import varseq_tf as vs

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


def slow_calls(model):
    return vs.explain(model).slow
