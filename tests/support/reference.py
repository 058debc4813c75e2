"""The cells written out for one row at a time, in float64, with PyTorch for the gradients."""

import torch

import varseq_tf as vs

CELLS = {
    "lstm": (vs.layers.LSTM, {}),
    "gru": (vs.layers.GRU, {}),
    "gru_reset_before": (vs.layers.GRU, {"reset_after": False}),
    "tanh": (vs.layers.SimpleRNN, {}),
    "relu": (vs.layers.SimpleRNN, {"activation": "relu"}),
}


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def step(cell, weights, x, states, mask):
    kernel, recurrent, bias = weights
    h = states[0] * mask
    if cell == "lstm":
        i, f, g, o = (x @ kernel + h @ recurrent + bias).chunk(4)
        c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
        return [o.sigmoid() * c.tanh(), c]
    if cell in ("tanh", "relu"):
        return [getattr(torch, cell)(x @ kernel + h @ recurrent + bias)]
    x_z, x_r, x_n = (x @ kernel + (bias[0] if cell == "gru" else bias)).chunk(3)
    h_z, h_r, h_n = (h @ recurrent + (bias[1] if cell == "gru" else 0)).chunk(3)
    z, r = (x_z + h_z).sigmoid(), (x_r + h_r).sigmoid()
    n = (x_n + (r * h_n if cell == "gru" else (r * h) @ recurrent.chunk(3, 1)[2])).tanh()
    return [z * states[0] + (1 - z) * n]


def run(cell, weights, row, states, reverse=False, input_mask=1, recurrent_mask=1):
    """The outputs in the order of reading, and the final states."""
    outputs = [torch.zeros(0, len(states[0]))]
    for x in row.flip(0) if reverse else row:
        states = step(cell, weights, x * input_mask, states, recurrent_mask)
        outputs.append(states[0][None])
    return torch.cat(outputs), states


def gradients(outputs, directions, sources):
    total = sum((output * torch.tensor(d)).sum() for output, d in zip(outputs, directions, strict=True))
    total = total + sum(0 * source.sum() for source in sources)
    return [gradient.numpy() for gradient in torch.autograd.grad(total, sources)]
