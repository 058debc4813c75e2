"""vs.from_torch"""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import close, draw

import varseq_tf as vs

ROWS = draw([4, 1, 7], 3)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("GRU", {}), ("RNN", {"nonlinearity": "tanh"}), ("RNN", {"nonlinearity": "relu"})],
)
def test_equals_pytorch_on_packed_input(kind, options, bidirectional, bias):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(
        3, 5, 2, bias=bias, bidirectional=bidirectional, dropout=0.2, **options
    ).eval()
    with torch.no_grad():
        packed = module(
            torch.nn.utils.rnn.pack_sequence(list(map(torch.tensor, ROWS)), enforce_sorted=False)
        )[0]
    expected = vs.ragged([row.numpy() for row in torch.nn.utils.rnn.unpack_sequence(packed)])
    arrays = {f"encoder.{name}": value.numpy() for name, value in module.state_dict().items()}
    for layers in (vs.from_torch(module), vs.from_torch(arrays, **options)):
        close(vs.Sequential([keras.Input((None, 3), ragged=True), *layers])(vs.ragged(ROWS)), expected)


def test_a_nonlinearity_is_neither_guessed_nor_ignored():
    with pytest.raises(ValueError, match='Pass nonlinearity="tanh"'):
        vs.from_torch(torch.nn.RNN(3, 5).state_dict())
    with pytest.raises(ValueError, match="the module's nonlinearity, 'tanh'"):
        vs.from_torch(torch.nn.RNN(3, 5), nonlinearity="relu")


def without(name):
    return {
        key: value
        for key, value in torch.nn.GRU(3, 5, 2, bidirectional=True).state_dict().items()
        if key != name
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.nn.ModuleDict({"encoder": torch.nn.GRU(3, 5)}), r"one by one: \['encoder'\]"),
        (torch.nn.LSTMCell(3, 5), "got a LSTMCell"),
        (torch.nn.Linear(3, 5).state_dict(), "weight_ih_l0"),
        (torch.nn.Sequential(torch.nn.GRU(3, 5), torch.nn.GRU(5, 5)).state_dict(), "recurrent module alone"),
        (without("bias_hh_l0"), "Layer 0.*incomplete"),
        (without("weight_hh_l1_reverse"), "Layer 1.*incomplete"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ValueError, match=message):
        vs.from_torch(given)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"bidirectional": True, "dropout": 0.5}, {"bias": False}])
def test_a_projection_is_carried_over(options, tmp_path):
    module, rows = torch.nn.LSTM(3, 6, 2, proj_size=4, **options).eval(), draw([4, 1, 6], 3)
    model = vs.Sequential([keras.Input((None, 3), ragged=True), *vs.from_torch(module)])
    model.save(tmp_path / "model.keras")
    inputs = [torch.tensor(row, requires_grad=True) for row in rows]
    expected, x = torch.cat([module(row)[0] for row in inputs]), vs.ragged(rows)
    with tf.GradientTape() as tape:
        tape.watch(x.values)
        got = keras.saving.load_model(tmp_path / "model.keras")(x).values
    close(got, expected.detach())
    close(tape.gradient(got, x.values), torch.cat(torch.autograd.grad(expected.sum(), inputs)))
    assert np.allclose(model(x, training=True).values, got, atol=1e-6) == ("dropout" not in options)
