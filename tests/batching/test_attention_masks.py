"""Masks in attention that is written by hand, where a step may find all its keys hidden."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import FAILURES, all_close, draw, randomize
from one_by_one import check, make_model
from rule_cases import Code, gaps, pairs

import varseq_tf as vs


def hidden_twice(first, second):
    """A step whose earlier keys are all hidden by the first mask reads what the softmax makes of both."""

    def attend(x):
        scores = first(pairs(x), x[:, None, :, 0] > 0)
        return second(scores, gaps(x)[None] >= 0) @ x

    return Code(attend)


def added(low):
    return lambda scores, hidden: scores + tf.cast(hidden, scores.dtype) * low


def multiplied(low):
    return lambda scores, hidden: added(low)(scores * tf.cast(~hidden, scores.dtype), hidden)


def replaced(low):
    return lambda scores, shown: tf.nn.softmax(tf.where(shown, scores, low))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (added(-1e9), replaced(-1e9)),
        (added(-1e9), replaced(-1e4)),
        (added(-1e4), replaced(-1e4)),
        (added(-1e4), replaced(-1e9)),
        (added(-1e9), replaced(-np.inf)),
        (added(-1e9), keras.layers.Softmax().call),
        (multiplied(0), replaced(-1e9)),
        (multiplied(-1e4), replaced(-1e4)),
        (multiplied(-1e4), lambda scores, _: tf.nn.softmax(scores)),
        (lambda scores, hidden: tf.where(hidden, -1e4, scores), replaced(-1e9)),
    ],
)
def test_two_masks_that_hide_every_key_of_a_step(first, second):
    model = randomize(make_model(layer := hidden_twice(first, second), "ragged"))
    rows = draw([7, 1, 3, 5, 6, 4], 4)
    all_close(list(model(vs.ragged(rows))), [layer(tf.constant(row)[None])[0] for row in rows], 2e-3)


def test_a_bias_that_is_as_low_as_the_mask_is_refused():
    layer = Code(lambda x: replaced(-1e9)(pairs(x) + (x[:, None, :, 0] - 1e9), gaps(x) >= 0) @ x)
    model, x = make_model(layer, "ragged"), vs.ragged(draw([3, 2], 4))
    for run in (model, lambda x: vs.step(model, x)):
        with pytest.raises(FAILURES, match="Join the masks into one"):
            run(x)


def test_a_mask_does_not_round_scores_away_in_float64():
    def attend(x):
        x = tf.cast(x, tf.float64)
        return tf.cast(tf.nn.softmax(added(-1e9)(pairs(x), x[:, None, :, 0] > -9)) @ x, tf.float32)

    check(Code(attend), [4, 1, 3], ["ragged"])
