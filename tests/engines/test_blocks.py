"""Each path of the engine that runs an exported LSTM, against one row at a time."""

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
import torch
from helpers import all_close, batch, draw

from varseq_tf.engines.job import Cell, Job, Weights
from varseq_tf.engines.portable import blocks

FEATURES = 3
# No steps; few rows; many rows, with a half that is empty; and rows that end in different blocks.
LENGTHS = [[], [0, 0], [0] * 6, [7], [3, 0, 9, 0], [0, 0, 0, 4, 1, 2], [2, 40, 0, 9, 1, 17, 40, 5, 3]]


def alone(weights, rows, states, reverse):
    """One direction: the outputs at the places of their steps, then h and c."""
    units, weights = states[0].shape[1], [torch.tensor(own) for own in weights]
    parts = [[torch.zeros(0, units)] for _ in range(3)]
    for index, row in enumerate(rows):
        first = [torch.tensor(state[index]) for state in states]
        outputs, (h, c) = reference.run("lstm", weights, torch.tensor(row), first, reverse)
        for part, own in zip(parts, [outputs.flip(0) if reverse else outputs, h[None], c[None]], strict=True):
            part.append(own)
    return [torch.cat(part).numpy() for part in parts]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "directions", "reverse", "return_sequences"),
    [
        (4, 1, False, True),
        (4, 1, True, True),
        (4, 2, False, True),
        (4, 1, False, False),
        (110, 2, False, True),
    ],
)
def test_any_rows_give_what_they_would_alone(units, directions, reverse, return_sequences, monkeypatch):
    monkeypatch.setattr(blocks, "_TURN", 1)  # Small rows then take several blocks.
    shapes = [(FEATURES, 4 * units), (units, 4 * units), (4 * units,)]
    random = np.random.default_rng(0)
    weights = [[random.uniform(-0.2, 0.2, s).astype("float32") for s in shapes] for _ in range(directions)]
    state = tf.TensorSpec([None, directions * units])

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None, FEATURES], ragged_rank=1), state, state])
    def run(x, h, c):
        cell = Cell("lstm", units, keras.activations.tanh, keras.activations.sigmoid)
        tensors = [Weights(*map(tf.constant, own)) for own in weights]
        options = {"return_sequences": return_sequences, "exporting": True}
        result = blocks.run(Job(cell, x.values, x.row_splits, tensors, [h, c], reverse, **options))
        return [result.sequences, *result.states]

    for lengths in LENGTHS:
        rows, states = draw(lengths, FEATURES), draw([len(lengths)] * 2, directions * units, seed=1)
        each = [
            alone(own, rows, [np.split(s, directions, 1)[index] for s in states], reverse != (index == 1))
            for index, own in enumerate(weights)
        ]
        expected = [np.concatenate(parts, 1) for parts in zip(*each, strict=True)]
        skipped = int(not return_sequences)
        all_close(run(batch(rows, FEATURES), *states)[skipped:], expected[skipped:])
