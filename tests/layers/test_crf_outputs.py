"""A loss refuses a CRF's output that has lost its scores, and takes any other one-hot output."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, close, draw, draw_ids, randomize, slow

import varseq_tf as vs

L, K = vs.layers, keras.layers
LENGTHS, NAME = [4, 0, 2], "sparse_categorical_crossentropy"
X, TAGS = vs.ragged(draw(LENGTHS, 3)), vs.ragged(draw_ids(LENGTHS, 3))
LOSS, REFUSAL = vs.losses.PerStep(NAME), "decoded path alone"


@pytest.mark.parametrize("form", ["ragged", "masked", slow("padded"), slow("mixed_bfloat16")])
def test_a_path_without_its_scores_is_refused(form):
    keras.config.set_dtype_policy(form if "mixed" in form else "float32")
    masking, padding = [K.Masking()] * (form in ("masked", "padded")), [L.ToPadded()] * (form == "padded")
    x = X.to_tensor() if form == "masked" else X
    first = keras.Input((None, 3), ragged=form != "masked")
    model = randomize(vs.Sequential([first, *masking, crf := L.CRF(3), *padding]))
    output, function = model(x), tf.function(model, autograph=False)
    close(
        LOSS(TAGS, output),
        -sum(crf.log_likelihood(X, TAGS)) / sum(LENGTHS),
        1e-2 if "mixed" in form else 1e-5,
    )
    tags = TAGS if isinstance(output, tf.RaggedTensor) else TAGS.to_tensor()
    for labels, path in [
        (tags, function(x)),
        (tags, tf.cast(output, tf.float64)),
        (tags[:1], output[:1]),
        (TAGS, model.predict(X, verbose=0)),
    ]:
        with pytest.raises(ValueError, match=REFUSAL):
            LOSS(labels, path)
    with pytest.raises(FAILURES, match=REFUSAL):
        tf.function(lambda: LOSS(tags, function(x)), autograph=False)()


def test_a_model_that_changes_the_path_is_refused():
    class Tagger(vs.Model):
        def __init__(self):
            super().__init__()
            self.crf = L.CRF(3)

        def call(self, x):
            return keras.ops.cast(self.crf(x), "float64")

    model = Tagger()
    model.compile(loss=NAME, run_eagerly=True)
    with pytest.raises(ValueError, match="comes from a layer after CRF"):
        model.evaluate(X, TAGS, verbose=0)


def test_other_one_hot_outputs_are_scored():
    L.CRF(3)(X)
    guesses = tf.one_hot(TAGS, 3)
    close(LOSS(TAGS, guesses), 0)
    close(LOSS(TAGS[:0], guesses[:0]), 0)
    rounded = vs.ragged([np.round([[1.0, -0.2], [0.1, 0.9]])])  # It has a negative zero too.
    close(vs.losses.PerStep("mae")(0 * rounded, rounded), 0.5)
