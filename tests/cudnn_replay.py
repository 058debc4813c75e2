"""Checks the cuDNN engine's calls against the real library, on a GPU machine that has no TensorFlow.

    python tests/cudnn_replay.py record calls.npz    # anywhere, with the test dependencies
    python tests/cudnn_replay.py replay calls.npz    # on an NVIDIA GPU, with NumPy and PyTorch

`record` keeps the arguments that the engine gives to CudnnRNNV3, and what `reference.py` makes of each row
alone, from weights in Keras's layout. `replay` gives them to cuDNN with the descriptors that TensorFlow uses.
"""

import collections
import ctypes
import itertools
import sys
from pathlib import Path

import numpy as np

INPUTS = ("input", "input_h", "input_c", "params")
# TensorFlow computes float32 products in TF32 unless that is switched off.
TOLERANCES = {"float16": 3e-2, "tf32": 2e-2, "float32": 1e-5, "float64": 1e-10}
COLUMNS = ("values", "row alone", "gradients", "on copies", "used twice")
# name: (lengths, features, units, whether states are given, what is added to the forget gate's bias)
BATCHES = {
    "unsorted": ([4, 0, 9, 1, 6], 3, 5, True, 0),
    "self-check": ([2, 0, 3, 1], 2, 3, True, 0),
    "one step": ([1], 3, 5, False, 0),
    "no steps": ([0, 0], 3, 5, True, 0),
    "no padding": ([7, 7, 7], 16, 8, False, 0),
    "wide": ([40, 13, 27, 5, 33, 21, 8, 17], 32, 64, False, 0),
    "long row": ([2] * 40 + [1000, 0], 4, 8, True, 0),
    "1000 steps": ([1000, 700], 8, 32, False, 1),
    "long memory": ([1000, 700], 4, 8, False, 6),
}


def record(path):
    import cudnn_stand_in
    import tensorflow as tf

    op = cudnn_stand_in.Op()
    tf.raw_ops.CudnnRNNV3 = op.forward
    arrays = {}
    for kind, dtype, name in itertools.product(("lstm", "gru"), ("float16", "float32", "float64"), BATCHES):
        for index, call in enumerate(recorded_calls(op, kind, dtype, *BATCHES[name])):
            arrays |= {f"{kind},{dtype},{name},{index},{key}": value for key, value in call.items()}
    np.savez_compressed(path, **arrays)


def recorded_calls(op, kind, dtype, lengths, features, units, has_states, forget):
    import keras
    import tensorflow as tf

    from varseq_tf.engines import Cell, Job, Weights, cudnn

    random = np.random.default_rng(0)

    def draw(*shape, scale=1.0, plus=0.0):
        return tf.constant((random.uniform(-scale, scale, shape) + plus).astype(dtype))

    cell = Cell(kind, units, keras.activations.tanh, keras.activations.sigmoid, kind == "gru")
    columns, scale = cell.gates * units, (3 / (features + units)) ** 0.5
    is_forget_gate = np.arange(columns) // units == (1 if kind == "lstm" else 0)
    weights = [
        Weights(
            draw(features, columns, scale=scale),
            draw(units, columns, scale=scale),
            draw(columns, scale=0.5, plus=forget * is_forget_gate)
            if kind == "lstm"
            else draw(2, columns, scale=0.5, plus=forget / 2 * is_forget_gate),
        )
        for _ in range(2)
    ]
    states = [draw(len(lengths), 2 * units) for _ in range(cell.states * has_states)]
    row_splits = tf.constant(np.cumsum([0, *lengths]), tf.int64)
    op.calls.clear()
    cudnn.run(Job(cell, draw(sum(lengths), features), row_splits, weights, states, return_sequences=True))
    for index, call in enumerate(op.calls):
        own = weights[2 * index // len(op.calls)]
        yield {name: call[name] for name in (*INPUTS, "sequence_lengths")} | _expected(cell, own, call, draw)


def _expected(cell, weights, call, draw):
    """In float64, and padded like the call."""
    import reference
    import torch

    from varseq_tf.engines import Weights, cudnn_op

    lengths = call["sequence_lengths"]
    real = np.arange(call["input"].shape[1]) < lengths[:, None]
    states = [call[name][:, 0] for name in INPUTS[1 : 1 + cell.states]]
    sources = [reference.leaf(np.array(own)) for own in (call["input"][real], *weights, *states)]
    alone = [
        reference.run(cell.kind, sources[1:4], row, [state[index] for state in sources[4:]])
        for index, row in enumerate(sources[0].split(lengths.tolist()))
    ]
    steps, finals = zip(*alone, strict=True)
    outputs = [torch.cat(steps), *map(torch.stack, zip(*finals, strict=True))]
    upstream = [draw(*output.shape).numpy() for output in outputs]
    values, *rest = reference.gradients(outputs, upstream, sources)
    outputs = [output.detach().numpy() for output in outputs]
    params = cudnn_op.pack_weights(cell.kind, Weights(*rest[:3])).numpy()
    if cell.kind == "lstm":  # cuDNN has two biases, which get the same gradient.
        params[-8 * cell.units : -4 * cell.units] = rest[2]

    def laid_out(prefix, steps, states):
        padded = np.zeros([*real.shape, steps.shape[1]], steps.dtype)
        padded[real] = steps
        named = zip(("_h", "_c"), states, strict=False)
        return {prefix: padded} | {prefix + name: state[:, None] for name, state in named}

    return {
        **laid_out("output", outputs[0], outputs[1:]),
        **laid_out("upstream", upstream[0], upstream[1:]),
        **laid_out("gradient", values, rest[3:]),
        "gradient_params": params,
    }


class Cudnn:
    """One call, described as TensorFlow describes it. PyTorch only loads the library and holds memory."""

    def __init__(self, kind, call, tf32):
        import torch

        version = torch.backends.cudnn.version()
        self._torch, self._library = torch, ctypes.CDLL(f"libcudnn.so.{version // 10000}")
        self._tensors = {name: torch.tensor(array).cuda() for name, array in call.items()}
        self._is_lstm, self._lengths = kind == "lstm", np.ascontiguousarray(call["sequence_lengths"])
        (rows, width, features), units = call["input"].shape, call["input_h"].shape[2]
        self._dtype = dtype = {"float32": 0, "float64": 1, "float16": 2}[call["input"].dtype.name]
        self._handle, self._rnn, self._state = map(self._create, ("", "RNNDescriptor", "TensorDescriptor"))
        dropout = self._create("DropoutDescriptor")
        self._call("SetDropoutDescriptor", dropout, self._handle, ctypes.c_float(0), None, _size(0), _size(0))
        # The standard algorithm, two biases, one direction and layer, padded I/O. float16 has tensor
        # cores, and its sums are made in float32.
        mode, precision, math = 2 if self._is_lstm else 3, dtype % 2, 1 if dtype == 2 or tf32 else 3
        sizes = (features, units, units, 1)
        self._call(
            "SetRNNDescriptor_v8", self._rnn, 0, mode, 2, 0, 0, dtype, precision, math, *sizes, dropout, 1
        )
        dimensions, strides = np.int32([1, rows, units]), np.int32([rows * units, units, 1])
        self._call("SetTensorNdDescriptor", self._state, dtype, 3, dimensions, strides)
        self._x, self._y = self._create("RNNDataDescriptor"), self._create("RNNDataDescriptor")
        for data, size in ((self._x, features), (self._y, units)):  # 2 is batch-major and padded.
            self._call("SetRNNDataDescriptor", data, dtype, 2, width, rows, size, self._lengths, np.zeros(1))
        self._check_params(features, units)

    def _check_params(self, features, units):
        """cuDNN's own size and offsets must be those of a vector with no gaps, in our order."""
        params, size, gates = self._tensors["params"], _size(0), 4 if self._is_lstm else 3
        self._call("GetRNNWeightSpaceSize", self._handle, self._rnn, ctypes.byref(size))
        assert size.value == params.nbytes, f"cuDNN expects {size.value} bytes, not {params.nbytes}"
        matrices, biases, scratch = [], [], self._create("TensorDescriptor")
        for index in range(2 * gates):
            matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
            places = (scratch, ctypes.byref(matrix), scratch, ctypes.byref(bias))
            self._call("GetRNNWeightParams", self._handle, self._rnn, 0, size, params, index, *places)
            matrices.append(matrix.value)
            biases.append(bias.value)
        sizes = np.repeat([units * features, units * units, units, units], gates) * params.element_size()
        starts = params.data_ptr() + np.cumsum(sizes) - sizes
        assert matrices + biases == starts.tolist(), "cuDNN keeps the weights at other offsets"

    def forward(self, training):
        """The outputs by name, and the reserve space."""
        given, sizes = self._tensors, (_size(0), _size(0))
        self._call(
            "GetRNNTempSpaceSizes", self._handle, self._rnn, training, self._x, *map(ctypes.byref, sizes)
        )
        self._work, reserve = (self._torch.empty(s.value, dtype=self._torch.uint8).cuda() for s in sizes)
        self._outputs = found = self._blank("output", "upstream")
        self._call(
            "RNNForward",
            *(self._handle, self._rnn, training, given["sequence_lengths"]),
            *(self._x, given["input"], self._y, found["output"]),
            *(self._state, given["input_h"], found["output_h"]),
            *(self._state, given["input_c"] if self._is_lstm else None, found.get("output_c")),
            *_spaces(given["params"], self._work, reserve),
        )
        return found, reserve

    def backward(self, reserve):
        given, found = self._tensors, self._blank("gradient", "input")
        found["gradient_params"] = self._torch.zeros_like(given["params"])
        self._call(
            "RNNBackwardData_v8",
            *(self._handle, self._rnn, given["sequence_lengths"]),
            *(self._y, self._outputs["output"], given["upstream"], self._x, found["gradient"]),
            *(self._state, given["input_h"], given["upstream_h"], found["gradient_h"]),
            *(self._state, given["input_c"] if self._is_lstm else None),
            *(given.get("upstream_c"), found.get("gradient_c")),
            *_spaces(given["params"], self._work, reserve),
        )
        self._call(
            "RNNBackwardWeights_v8",
            *(self._handle, self._rnn, 0, given["sequence_lengths"]),
            *(self._x, given["input"], self._state, given["input_h"], self._y, self._outputs["output"]),
            *_spaces(found["gradient_params"], self._work, reserve),
        )
        return found

    def _blank(self, prefix, like):
        names = ("", "_h", "_c")[: 2 + self._is_lstm]
        return {prefix + name: self._torch.full_like(self._tensors[like + name], np.nan) for name in names}

    def _create(self, name):
        pointer = ctypes.c_void_p()
        self._call(f"Create{name}", ctypes.byref(pointer))
        return pointer

    def _call(self, name, *arguments):
        def plain(argument):
            if isinstance(argument, np.ndarray):
                return argument.ctypes
            return ctypes.c_void_p(argument.data_ptr()) if self._torch.is_tensor(argument) else argument

        status = getattr(self._library, f"cudnn{name}")(*map(plain, arguments))
        assert status == 0, f"cudnn{name} gave status {status}"


_size = ctypes.c_size_t


def _spaces(*tensors):
    return [argument for tensor in tensors for argument in (_size(tensor.nbytes), tensor)]


def _error(found, call):
    """The largest over the real steps, as a share of each tensor's largest number or of 1."""
    real, errors = np.arange(call["input"].shape[1]) < call["sequence_lengths"][:, None], []
    for name, tensor in found.items():
        wrong = np.abs(tensor.cpu().numpy() - call[name])
        errors.append((wrong if "_" in name else wrong[real]).max() / max(1, np.abs(call[name]).max()))
    return np.max(errors)


def _error_of_rows_alone(kind, call, tf32, outputs):
    """The one rule: the first rows, each in a call of its own, against what they gave in the batch."""
    errors = []
    for row, length in enumerate(call["sequence_lengths"][:4]):

        def cut(name, array, row=row, length=length):
            if name.endswith("params") or not array.ndim:
                return array
            return array[row : row + 1, :length] if "_" not in name else array[row : row + 1]

        in_batch = call | {name: tensor.cpu().numpy().astype(float) for name, tensor in outputs.items()}
        alone = {name: cut(name, array) for name, array in in_batch.items()}
        errors.append(_error(Cudnn(kind, alone, tf32).forward(0)[0], alone))
    return np.max(errors)


def _errors(kind, call, tf32):
    cudnn = Cudnn(kind, call, tf32)
    inference, (outputs, reserve) = cudnn.forward(0)[0], cudnn.forward(1)
    copies = [reserve.clone() for _ in range(2)]
    first, second = cudnn.backward(reserve), cudnn.backward(reserve)
    reserve.fill_(255)  # A copy must not depend on the memory that it was made from.
    return {
        "values": np.max([_error(inference, call), _error(outputs, call)]),
        "row alone": _error_of_rows_alone(kind, call, tf32, inference),
        "gradients": _error(first, call),
        "on copies": np.max([_error(cudnn.backward(copy), call) for copy in copies]),
        "used twice": _error(second, call),  # The engine never does this.
    }


def replay(path):
    import torch

    cases = collections.defaultdict(lambda: collections.defaultdict(dict))
    for key, array in np.load(path).items():
        kind, dtype, name, index, field = key.split(",")
        for own in ("float32", "tf32") if dtype == "float32" else (dtype,):
            cases[own, kind, name][index][field] = array
    print(f"cuDNN {torch.backends.cudnn.version()} on {torch.cuda.get_device_name()}")
    print(" " * 26, *(f"{column:>10}" for column in COLUMNS))
    failed = False
    for (dtype, kind, name), calls in sorted(cases.items()):
        try:
            errors = [_errors(kind, call, dtype == "tf32") for call in calls.values()]
            worst = {column: np.max([own[column] for own in errors]) for column in COLUMNS}
            holds = all(
                error < TOLERANCES[dtype] for column, error in worst.items() if column != "used twice"
            )
            results = [*(f"{error:10.1e}" for error in worst.values()), "" if holds else "too large"]
        except AssertionError as error:
            holds, results = False, [error]
        failed |= not holds
        print(f"{dtype:<8}{kind:<5}{name:<13}", *results)
    sys.exit(int(failed))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent / "support"))
    {"record": record, "replay": replay}[sys.argv[1]](sys.argv[2])
