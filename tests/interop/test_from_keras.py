"""vs.from_keras. The reference is the same calls on each unpadded row."""

import keras
import numpy as np
import pytest
from helpers import close, draw, draw_ids, randomize

import varseq_tf as vs

K = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached")


def in_turn(layers, row):
    x = row[None]
    for layer in layers:
        x = layer(x)
    return x[0]


STACKS = {
    "recurrent": lambda: [
        K.Masking(),
        K.Bidirectional(K.LSTM(3, return_sequences=True)),
        K.Dropout(0.5),
        K.GRU(2),
    ],
    "convolutional": lambda: [
        *(K.Normalization(), K.Conv1D(4, 3, padding="same"), K.BatchNormalization(), K.MaxPooling1D(2)),
        *(K.SpatialDropout1D(0.2), K.SeparableConv1D(3, 2), K.GlobalAveragePooling1D(), K.Dense(2)),
    ],
    "each step": lambda: [
        K.RNN([K.GRUCell(2), K.LSTMCell(3)], return_sequences=True),
        K.TimeDistributed(K.Dense(2)),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 10])
@pytest.mark.parametrize("name", STACKS)
def test_a_sequential_model(name, steps, capsys, tmp_path):
    layers, rows = STACKS[name](), draw([5, 14, 8], 3)
    original = randomize(keras.Sequential([keras.Input((steps, 3)), *layers]))
    if name == "convolutional":
        layers[0].adapt(3 * rows[1][None] + 1)
    model = vs.from_keras(original)
    assert type(model) is vs.Sequential and ": now vs.layers." in capsys.readouterr().out
    assert not vs.explain(model).slow
    assert not set(map(id, model.weights)) & set(map(id, original.weights))
    model.save(tmp_path / "model.keras")
    for got, row in zip(
        keras.saving.load_model(tmp_path / "model.keras").predict(rows, verbose=0), rows, strict=True
    ):
        close(got, in_turn(layers, row))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 6])
def test_nested_models_shared_layers_and_several_inputs(steps):
    embed, read = K.Embedding(9, 4, mask_zero=True), K.LSTM(4, return_sequences=True)
    attend, last = K.MultiHeadAttention(2, 2), K.GRU(6)

    def head(a, b, static):
        return last(K.Add()([a, attend(a, b)]), initial_state=static)

    encoder = keras.Sequential([keras.Input((steps,)), embed, read])
    inputs = {"a": keras.Input((steps,)), "b": keras.Input((steps,)), "static": keras.Input((6,))}
    output = head(encoder(inputs["a"]), encoder(inputs["b"]), inputs["static"])
    original = randomize(keras.Model(inputs, {"y": output}))
    model = vs.from_keras(original)
    assert len(model.weights) == len(original.weights)
    a, b = ([row + 1 for row in draw_ids(own, 8)] for own in ([3, 9], [7, 1]))
    (static,) = draw([2], 6)
    expected = [
        head(read(embed(a[i][None])), read(embed(b[i][None])), static[i : i + 1])[0] for i in range(2)
    ]
    close(model.predict({"a": a, "b": b, "static": static}, verbose=0)["y"], np.array(expected))


def with_a_mask_input():
    x, mask = keras.Input((None, 3)), keras.Input((None,), dtype="bool", name="real")
    return keras.Model([x, mask], K.GRU(2)(x, mask=mask))


def stack(*layers):
    return keras.Sequential([keras.Input((8, 3)), K.GRU(2, return_sequences=True), *layers])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stack(K.Flatten(), K.Dense(2, name="head")), "'head'.* any length"),
        (
            lambda: stack(K.GRU(2), K.Lambda(lambda x: x - keras.ops.mean(x, 0), name="mix")),
            "'mix'.* other numbers",
        ),
        (lambda: keras.Sequential([keras.Input((4, 3)), K.Flatten(name="flat")]), r"layers \['flat'\]"),
        (with_a_mask_input, "'real'.* only a mask"),
        (lambda: keras.Sequential([K.GRU(2)]), "has no graph"),
    ],
)
def test_a_refusal_names_the_layer(make, message):
    with pytest.raises(ValueError, match=message):
        vs.from_keras(make())
