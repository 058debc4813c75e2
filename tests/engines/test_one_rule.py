"""A sequence gives the result that it would give alone: values and all gradients, on every engine."""

import numpy as np
import pytest
import reference
import tensorflow as tf
import torch
from helpers import all_close, batch, draw, randomize, scatter, slow
from hypothesis import example, given, settings
from hypothesis import strategies as st

import varseq_tf as vs

LENGTHS = st.lists(st.integers(0, 7), max_size=5)


def check(cell, direction, engine, form, lengths, features, units, *, traced=False, **options):
    kind, own = reference.CELLS[cell]
    layer = kind(
        units,
        return_sequences=True,
        return_state=True,
        go_backwards=direction == "backward",
        engine=engine,
        **own,
        **options,
    )
    layer = vs.layers.Bidirectional(layer) if direction == "both" else layer
    layer.build((None, None, features))
    randomize(layer, scale=min(0.5, 2 / np.sqrt(features + units)))
    rows, count = draw(lengths, features), 2 if cell == "lstm" else 1
    reverses = {"forward": [False], "backward": [True], "both": [False, True]}[direction]
    initial = draw([len(rows)] * count * len(reverses), units, seed=1)
    directions = draw([sum(lengths)], units * len(reverses), seed=2) + draw(
        [len(rows)] * len(initial), units, seed=3
    )

    flat = batch(rows, features).values
    sources = [reference.leaf(a) for a in [flat.numpy(), *initial, *layer.get_weights()]]
    states, weights = sources[1 : 1 + len(initial)], sources[1 + len(initial) :]
    steps, finals = [], []
    for d, reverse in enumerate(reverses):
        mine = states[d * count : (d + 1) * count]
        alone = [
            reference.run(cell, weights[3 * d : 3 * d + 3], row, [s[i] for s in mine], reverse)
            for i, row in enumerate(sources[0].split(lengths) if lengths else [])
        ]
        steps.append(torch.cat([torch.zeros(0, units), *(o.flip(0) if d else o for o, _ in alone)]))
        finals += [torch.cat([torch.zeros(0, units), *(s[k][None] for _, s in alone)]) for k in range(count)]
    expected = [torch.cat(steps, 1), *finals]

    def run(x, mask, initial):
        with tf.GradientTape() as tape:
            values = x.values if mask is None else x
            tape.watch([values, initial])
            output, *final = layer(x, mask=mask, initial_state=initial)
            outputs = [output.values if mask is None else tf.boolean_mask(output, mask), *final]
            total = tf.add_n([tf.reduce_sum(o * d) for o, d in zip(outputs, directions, strict=True)])
        return output, outputs, tape.gradient(total, [values, *initial, *layer.trainable_weights])

    x, mask = (batch(rows, features), None) if form == "ragged" else scatter(rows, features, form)
    output, outputs, gradients = (tf.function(run, autograph=False) if traced else run)(
        x, mask, list(map(tf.constant, initial))
    )
    if mask is None:
        assert output.row_lengths().numpy().tolist() == lengths
    else:
        assert not output.numpy()[~mask].any() and not gradients[0].numpy()[~mask].any()
        gradients[0] = tf.boolean_mask(gradients[0], mask)
    all_close(outputs, [e.detach().numpy() for e in expected])
    all_close(gradients, reference.gradients(expected, directions, sources))


def serves(engine, cell):
    return engine != "cudnn" or cell in ("lstm", "gru")


@pytest.mark.parametrize(
    ("form", "direction"),
    [
        *(("ragged", direction) for direction in ("forward", "backward", "both")),
        ("holes", "both"),
        *(slow("holes", direction) for direction in ("forward", "backward")),
        *(slow(form, "both") for form in ("right", "left")),
    ],
)
@pytest.mark.parametrize("cell", reference.CELLS)
@settings(max_examples=4)
@given(lengths=LENGTHS, features=st.integers(1, 9), units=st.integers(1, 19), recompute=st.booleans())
@example(lengths=[0, 0], features=2, units=3, recompute=False)
@example(lengths=[3, 0, 5, 1], features=3, units=5, recompute=False)
def test_eager(cell, direction, engine, form, lengths, features, units, recompute):
    if serves(engine, cell):
        check(cell, direction, engine, form, lengths, features, units, recompute=recompute)
    else:
        with pytest.raises(ValueError, match="only LSTM, and GRU with reset_after"):
            check(cell, direction, engine, form, lengths, features, units)


@pytest.mark.parametrize(
    ("cell", "direction", "form", "lengths", "recompute"),
    [
        ("lstm", "both", "ragged", [3, 0, 30, 1, 2], False),
        ("lstm", "forward", "ragged", [], False),
        ("lstm", "backward", "right", [0, 0], False),
        ("gru", "both", "holes", [4, 2, 0], True),
    ],
)
def test_traced(cell, direction, engine, form, lengths, recompute):
    check(cell, direction, engine, form, lengths, 3, 5, traced=True, recompute=recompute)


@pytest.mark.parametrize("cell", reference.CELLS)
@settings(max_examples=6)
@given(
    lengths=st.lists(st.integers(0, 20), max_size=9),
    features=st.integers(1, 70),
    units=st.integers(1, 70),
    recompute=st.booleans(),
)
def test_each_instruction_set(instruction_set, cell, lengths, features, units, recompute):
    check(cell, "both", "native", "ragged", lengths, features, units, recompute=recompute)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("cell", "lengths", "features", "units"),
    [
        ("lstm", [*range(7)] * 20, 40, 33),  # several groups in each lane
        ("gru_reset_before", [450, 3, 200], 5, 17),  # several chunks
        ("lstm", [9, 12, 1, 7, 7, 7, 7, 7, 7, 7], 20, 270),  # threads share each product
        ("gru", [30], 300, 301),
    ],
)
def test_each_way_of_sharing_the_work(cell, lengths, features, units, recompute):
    check(cell, "forward", "native", "ragged", lengths, features, units, recompute=recompute)
