"""Stands in for CudnnRNNV3 and its gradient op, and rejects what cuDNN rejects.

PyTorch does the maths: its weights have cuDNN's shapes and gate order, so no code of ours reads the layout.
"""

import numpy as np
import tensorflow as tf
import torch


class Op:
    def __init__(self):
        self.calls = []  # the arguments of each forward call that has run, as arrays
        self.error = lambda call: 0.0  # added to the outputs, to play a broken GPU

    def forward(
        self, *, input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major
    ):
        assert time_major is False and sequence_lengths.dtype == tf.int32
        named = {"input": input, "input_h": input_h, "input_c": input_c, "params": params}
        named = {name: tf.convert_to_tensor(tensor, input.dtype) for name, tensor in named.items()}

        def run(lengths, *arrays):
            call = dict(zip(named, map(np.array, arrays), strict=True))
            call |= {"sequence_lengths": np.array(lengths), "rnn_mode": rnn_mode, "is_training": is_training}
            self.calls.append(call)
            output, h, c = _run(rnn_mode, lengths, *arrays)
            reserve = np.full([1], is_training, output.dtype)
            return output + output.dtype.type(self.error(call)), h, c, reserve

        results = tf.numpy_function(run, [sequence_lengths, *named.values()], [input.dtype] * 4)
        shapes = ([None, None, input_h.shape[-1]], input_h.shape, named["input_c"].shape, [None])
        return (*map(tf.ensure_shape, results, shapes), tf.zeros([], tf.int8))

    def backward(self, *, sequence_lengths, reserve_space, rnn_mode, time_major, **tensors):
        assert time_major is False
        inputs = [tensors[name] for name in ("input", "input_h", "input_c", "params")]
        upstream = [tensors[f"{name}_backprop"] for name in ("output", "output_h", "output_c")]

        def run(reserve, *arrays):
            assert reserve[0] > 0, "there is no reserve space"
            assert reserve[0] == 2, "an earlier backward pass has overwritten the reserve space"
            return _run(rnn_mode, *arrays)

        # This op writes into the memory of its input, as cuDNN does.
        reserve = tf.raw_ops.InplaceAdd(x=reserve_space, i=[0], v=tf.ones([1], reserve_space.dtype))
        found = tf.numpy_function(run, [reserve, sequence_lengths, *inputs, *upstream], [reserve.dtype] * 4)
        return [tf.ensure_shape(own, tensor.shape) for own, tensor in zip(found, inputs, strict=True)]


def _run(mode, lengths, x, h, c, params, *upstream):
    rows, width, features = x.shape
    units, gates = h.shape[2], 4 if mode == "lstm" else 3
    assert rows > 0 and width > 0 and lengths.shape == (rows,)
    assert lengths.min() >= 1 and lengths.max() <= width
    assert h.shape == (rows, 1, units) and (mode == "gru" or c.shape == h.shape)
    assert params.shape == (gates * units * (features + units + 2),)
    inputs = [torch.tensor(np.array(a), dtype=torch.float64, requires_grad=True) for a in (x, h, c, params)]
    parts = inputs[3].split([gates * units * n for n in (features, units, 1, 1)])
    weights = {
        "weight_ih_l0": parts[0].reshape(-1, features),
        "weight_hh_l0": parts[1].reshape(-1, units),
        "bias_ih_l0": parts[2],
        "bias_hh_l0": parts[3],
    }
    module = (torch.nn.LSTM if mode == "lstm" else torch.nn.GRU)(features, units, batch_first=True).double()
    packed = torch.nn.utils.rnn.pack_padded_sequence(inputs[0], lengths.tolist(), True, enforce_sorted=False)
    states = [state.transpose(0, 1) for state in inputs[1 : 3 if mode == "lstm" else 2]]
    output, final = torch.func.functional_call(
        module, weights, (packed, states if mode == "lstm" else states[0])
    )
    output = torch.nn.utils.rnn.pad_packed_sequence(output, batch_first=True, total_length=width)[0]
    finals = [state.transpose(0, 1) for state in (final if mode == "lstm" else [final])]
    results = [output, *finals, inputs[2]][:3]
    if upstream:
        assert [u.shape for u in upstream] == [tuple(r.shape) for r in results]
        total = sum((r * torch.tensor(np.array(u))).sum() for r, u in zip(results, upstream, strict=True))
        results = torch.autograd.grad(total, inputs, materialize_grads=True)
    results = [result.detach().numpy().astype(x.dtype) for result in results]
    results[0][np.arange(width) >= lengths[:, None]] = np.nan  # Nothing may count on the padding.
    return results
