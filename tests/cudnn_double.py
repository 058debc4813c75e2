"""A stand-in for CudnnRNNV3 that rejects what cuDNN rejects.

PyTorch does the maths: its weights have cuDNN's shapes and gate order, so no code of ours reads the layout.
"""

import numpy as np
import tensorflow as tf
import torch


class Op:
    def __init__(self):
        self.calls = []
        self.error = 0.0  # added to the outputs, to play a broken GPU

    def __call__(
        self, *, input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major
    ):
        assert time_major is False and sequence_lengths.dtype == tf.int32
        tensors = {"input": input, "input_h": input_h, "input_c": input_c, "params": params}
        self.calls.append({**tensors, "sequence_lengths": sequence_lengths, "is_training": is_training})
        dtype, backward_passes = input.dtype, []

        @tf.custom_gradient
        def apply(*inputs):
            arguments = [sequence_lengths, *inputs]
            outputs = tf.numpy_function(lambda *a: _run(rnn_mode, *a), arguments, [dtype] * 3)
            outputs[0].set_shape([None, None, input_h.shape[-1]])
            outputs[1].set_shape(input_h.shape)
            outputs[2].set_shape(input_h.shape)

            def gradient(*upstream):
                assert is_training, "there is no reserve space"
                assert not backward_passes, "the first backward pass has overwritten the reserve space"
                backward_passes.append(1)
                upstream = [tf.convert_to_tensor(u) for u in upstream]
                found = tf.numpy_function(lambda *a: _run(rnn_mode, *a), arguments + upstream, [dtype] * 4)
                return [tf.reshape(g, tf.shape(t)) for g, t in zip(found, inputs, strict=True)]

            return outputs, gradient

        output, h, c = apply(*(tf.convert_to_tensor(t, dtype) for t in tensors.values()))
        return output + self.error, h, c, None, None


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
    results = [
        output,
        *(state.transpose(0, 1) for state in (final if mode == "lstm" else (final, 0 * final))),
    ]
    if upstream:
        total = sum((r * torch.tensor(np.array(u))).sum() for r, u in zip(results, upstream, strict=True))
        results = torch.autograd.grad(total, inputs, materialize_grads=True)
    return [result.detach().numpy().astype(x.dtype) for result in results]
