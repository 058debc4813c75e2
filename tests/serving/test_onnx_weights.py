"""An int8 ONNX file rounds its weights, all its large ones, and nothing else."""

import keras
import numpy as np
import pytest
import runtimes
from helpers import close, draw

import varseq_tf as vs
from varseq_tf.serving import onnx_weights

K, L = keras.layers, vs.layers


def exact_in_8_bits(shape, channels=-1, seed=0):
    """Each channel has a scale of its own, which no other axis would fit."""
    random = np.random.default_rng(seed)
    shape = list(shape)
    count = shape.pop(channels)
    whole = random.integers(-127, 128, (*shape, count))
    whole[(0,) * len(shape)] = 127
    return np.moveaxis(whole / 2.0 ** random.integers(9, 13, count), -1, channels).astype("float32")


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "shapes", "channels"),
    [
        ("MatMul", "xw", {}, [(4, 32), (32, 32)], 1),
        ("MatMul", "wx", {}, [(32, 4), (32, 32)], 0),
        ("Gemm", "xw", {}, [(4, 32), (32, 32)], 1),
        ("Gemm", "xw", {"transB": 1}, [(4, 32), (32, 32)], 0),
        ("Conv", "xw", {}, [(1, 16, 9), (16, 16, 3)], 0),
    ],
)
def test_a_default_session_does_not_round_the_inputs(kind, inputs, attributes, shapes, channels):
    import onnx
    import onnxruntime

    x, weights = (
        1000 ** np.random.default_rng(0).random(shapes[0], "float32"),
        exact_in_8_bits(shapes[1], channels),
    )
    given, result = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    node = onnx.helper.make_node(kind, list(inputs), ["y"], **attributes)
    graph = onnx.helper.make_graph(
        [node], "one", [given], [result], [onnx.numpy_helper.from_array(weights, "w")]
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 18)])
    before = model.SerializeToString()
    onnx_weights.round_to_int8(model)
    after = model.SerializeToString()
    assert len(after) < 0.4 * len(before)
    close(*(onnxruntime.InferenceSession(file).run(None, {"x": x})[0] for file in (after, before)), 1e-6)


class Joined(keras.Layer):
    """A cell that works on its kernels at each step."""

    state_size = 32

    def build(self, shape):
        self.kernel, self.turned = self.add_weight((shape[-1], 32)), self.add_weight((32, 32))

    def call(self, inputs, states):
        state = keras.ops.tanh(inputs @ (2 * self.kernel) + states[0] @ keras.ops.transpose(self.turned))
        return state, [state]


@pytest.mark.slow
def test_weights_that_8_bits_hold_give_the_models_numbers(tmp_path):
    import onnx

    x = keras.Input((None, 32), ragged=True)
    h = L.RNN(joined := Joined(), return_sequences=True)(K.Conv1D(32, 2)(x))
    h = L.RNN(L.MinGRUCell(32), return_sequences=True)(K.GRU(32, "elu", return_sequences=True)(h))
    h = K.Dense(32)(K.LSTM(32, return_sequences=True)(L.MultiHeadAttention(1, 32)(h, h)))
    crf = L.CRF(32, allowed_transitions=np.tri(32, k=1, dtype=bool))
    model = vs.Model(x, {"steps": h, "tags": crf(h)})
    for seed, weight in enumerate(model.weights):
        if weight.ndim > 1:
            weight.assign(exact_in_8_bits(weight.shape, 0 if weight is joined.turned else -1, seed))
    vs.export(model, tmp_path / "model", format="onnx", quantize="int8")
    rows = vs.ragged([row * 1000 ** np.eye(32)[0] for row in draw([9, 0, 4], 32)])
    got, expected = runtimes.Served(tmp_path / "model", "onnx")(rows), model(rows)
    close(got["steps"], expected["steps"])
    close(got["tags"], expected["tags"])
    file = onnx.load(tmp_path / "model")
    onnx.checker.check_model(file)
    stored = sum(
        np.prod(own.dims) for own in file.graph.initializer if own.data_type == onnx.TensorProto.INT8
    )
    layers = [layer for layer in model.layers if layer is not crf]
    assert stored >= sum(
        np.prod(w.shape) for layer in layers for w in layer.weights if np.prod(w.shape) > 512
    )
