"""Cells as users write them, and their comparison with Keras's own RNN on each row alone."""

import keras
import numpy as np
import tensorflow as tf
from helpers import all_close, batch, draw, randomize
from one_by_one import gradients_of

import varseq_tf as vs

FEATURES, LENGTHS = 3, [4, 1, 0, 3]


class Cell(keras.Layer):
    """`step(cell, x, *states)` gives the output and the new states. Weights are named by their shapes."""

    def __init__(self, step, states=(5,), output=None, inner=(), **shapes):
        super().__init__()
        self.step, self.state_size, self.output_size = step, list(states), output or states[0]
        self.inner = list(inner)
        for name, shape in shapes.items():
            setattr(self, name, self.add_weight(shape))

    def build(self, shape):
        pass

    def call(self, x, states, training=False):
        self_states = [*states, training] if "training" in self.step.__code__.co_varnames else states
        output, *new = self.step(self, x, *self_states)
        return output, new or [output]


def alone(cell, rows, initial, *, reverse=False):
    """The steps' outputs and the final states, by Keras's loop."""
    layer = keras.layers.RNN(
        cell, return_sequences=True, return_state=True, go_backwards=reverse, unroll=True
    )
    steps, finals = [], []
    for index, row in enumerate(rows):
        states = [own[index : index + 1] for own in initial]
        if len(row):
            output, *states = keras.tree.flatten(
                layer(
                    row[None], initial_state=keras.tree.pack_sequence_as(layer.get_initial_state(1), states)
                )
            )
            steps.append(output[0])
        finals.append(states)
    return [tf.concat(steps, 0), *(tf.concat(own, 0) for own in zip(*finals, strict=True))]


def check(
    cell, lengths=LENGTHS, *, traced=False, engine="native", features=FEATURES, tolerance=2e-5, **options
):
    """Values and all gradients."""
    layer = vs.layers.RNN(cell, return_sequences=True, return_state=True, engine=engine, **options)
    x = batch(draw(lengths, features), features)
    layer(x)
    weights = [own.value for own in randomize(layer).trainable_weights]
    sizes = keras.tree.flatten(cell.state_size)
    initial = [tf.constant(draw([len(lengths)], size, seed=index)[0]) for index, size in enumerate(sizes, 1)]

    def with_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch([x.values, initial])
            outputs = function()
            total = tf.add_n([tf.reduce_sum(tf.sin(own + index)) for index, own in enumerate(outputs)])
        return outputs, gradients_of(tape, total, [x.values, *initial, *weights])

    def together():
        output, *states = keras.tree.flatten(layer(x, initial_state=initial))
        return [output.values, *states]

    got = (tf.function(with_gradients, autograph=False) if traced else with_gradients)(together)
    expected = with_gradients(
        lambda: alone(cell, tf.split(x.values, lengths), initial, reverse=layer.go_backwards)
    )
    assert all(np.isfinite(own).all() for own in keras.tree.flatten(expected))
    all_close(got, expected, tolerance)
    return layer, x, initial, expected[0]
