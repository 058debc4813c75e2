"""A mask that a block gives to a Softmax hides real steps or features, and does not mark padding."""

import keras
import pytest
import tensorflow as tf
from helpers import all_close, slow
from keras import layers as K
from keras import ops
from one_by_one import FORMS, check


class Block(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.dense, self.softmax = function, K.Dense(4, "tanh"), K.Softmax()

    def call(self, x):
        return self.function(self, self.dense(x))


def over_steps(own, x):
    return own.softmax(x[..., 0], mask=x[..., 0] >= ops.mean(x[..., 0], 1, keepdims=True))


def over_features(own, x):
    return own.softmax(x, mask=x >= ops.mean(x, -1, keepdims=True))


SOFTMAXES = {
    "weights": over_steps,
    "pooled": lambda own, x: ops.sum(x * over_steps(own, x)[..., None], 1),
    "mean": lambda own, x: ops.mean(over_steps(own, x), 1),
    "gate": over_features,
    "gate, after tf.sin": lambda own, x: over_features(own, tf.sin(x)),
    "weights, after tf.sin": lambda own, x: over_steps(own, tf.sin(x)),
}


@pytest.mark.parametrize("name", [own if own in ("pooled", "gate") else slow(own) for own in SOFTMAXES])
def test_the_mask_of_a_softmax_is_not_padding(name):
    models, rows, expected = check(Block(SOFTMAXES[name]), [5, 2, 3], FORMS[::2])
    all_close(list(models["ragged"].predict(rows, verbose=0)), expected, 5e-5)
