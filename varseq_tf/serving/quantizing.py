"""`quantize="int8"`: an ONNX file's weights in 8 bits, and the measure of what that costs in any format."""

import collections
import difflib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from varseq_tf.serving import onnx_graph, verification
from varseq_tf.serving.refusals import needed
from varseq_tf.serving.signatures import Signature, Signatures

_LEAST_NUMBERS = 512  # In a smaller table the scales would take much of what is saved.
# For each operator that reads weights, the axis of their channels in each input. A channel has one scale.
_CHANNELS = {"MatMul": {1: -1}, "Gather": {0: 0}, "Einsum": {0: -1, 1: -1}}
_CHANNELS |= {name: {1: 1, 2: 1} for name in ("LSTM", "GRU", "RNN")}
_BROKEN = 0.3  # Rounding to 8 bits usually gives a thirtieth of this.


def round_weights(model: Any) -> None:
    """Stores each large matrix as int8 behind DequantizeLinear. Nothing else is rounded."""
    onnx, graph = needed("onnx", "onnx"), model.graph
    nodes = list(onnx_graph.nodes(graph))
    graphs = [
        graph,
        *(attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")),
    ]
    readers = collections.defaultdict(list)
    for node in nodes:
        for place, name in enumerate(node.input):
            readers[name].append((node, _CHANNELS.get(node.op_type, {}).get(place)))
    added, looked_up, taken = [], {}, {own.name for own in graph.initializer}
    for owner in graphs:
        for tensor in list(owner.initializer):
            name, weights = tensor.name, onnx.numpy_helper.to_array(tensor)
            axis = next((own for _, own in readers[name] if own is not None), None)
            if axis is None or not _is_worth_rounding(weights) or (owner is not graph and name in taken):
                continue
            others = tuple(own for own in range(weights.ndim) if own != axis % weights.ndim)
            scales = np.maximum(np.abs(weights).max(others, keepdims=True) / 127, np.finfo("float32").tiny)
            stored = {"int8": np.round(weights / scales).astype("int8")}
            if all(node in graph.node and _is_look_up(node) and own == 0 for node, own in readers[name]):
                stored |= {"scales": scales, "one": np.float32(1)}
                looked_up[name] = True
            else:
                stored["scales"] = scales.ravel()
                inputs = [f"{name}/{part}" for part in stored]
                added.append(
                    onnx.helper.make_node("DequantizeLinear", inputs, [name], axis=axis % weights.ndim)
                )
            taken.add(name)
            owner.initializer.remove(tensor)
            graph.initializer.extend(
                onnx.numpy_helper.from_array(np.asarray(own), f"{name}/{part}")
                for part, own in stored.items()
            )
    for node in graph.node:
        added += _look_up(onnx, node) if node.input and node.input[0] in looked_up else [node]
    added = [onnx.NodeProto.FromString(own.SerializeToString()) for own in added]
    graph.ClearField("node")
    graph.node.extend(added)


def _is_worth_rounding(weights: np.ndarray) -> bool:
    is_table = weights.dtype == np.float32 and weights.ndim > 1 and weights.size >= _LEAST_NUMBERS
    return bool(is_table and np.isfinite(weights).all())


def _is_look_up(node: Any) -> bool:
    return bool(node.op_type == "Gather" and not any(own.i for own in node.attribute))


def _look_up(onnx: Any, node: Any) -> list[Any]:
    """Only the rows of an embedding that are read become floats."""
    (table, ids), (result,), make = node.input, node.output, onnx.helper.make_node
    return [
        make("Gather", [f"{table}/int8", ids], [f"{result}/int8"], node.name),
        make("Gather", [f"{table}/scales", ids], [f"{result}/scales"]),
        make("DequantizeLinear", [f"{result}/int8", f"{table}/one"], [f"{result}/whole"]),
        make("Mul", [f"{result}/whole", f"{result}/scales"], [result]),
    ]


def judge(
    signatures: Signatures,
    served: tuple[Signature, verification.Runtime],
    trials: Sequence[verification.Trial],
    sizes: tuple[int, int],
) -> None:
    """Reports the error on the tamest rows, and raises if it is plainly too great. `sizes` are in bytes."""
    pairs = collections.defaultdict(list)
    for trial in trials[:1]:
        for reply, expect in verification.replies(signatures, *served, trial):
            for name, expected in expect(trial.outputs).items():
                if name.endswith("outputs"):
                    pairs[name].append((np.ravel(reply[name]), np.ravel(expected)))
    errors = {name: _error(*map(np.concatenate, zip(*own, strict=True))) for name, own in pairs.items()}
    measured = (
        ", ".join(f"`{name}` is off by {own:.2%}" for name, own in errors.items()) or "nothing was measured"
    )
    if not all(own <= _BROKEN for own in errors.values()):
        raise verification.Failure(
            f"With weights in 8 bits the model is broken: on made-up rows {measured}. A few weights may be "
            "far larger than the others. Leave `quantize` out."
        )
    sys.stdout.write(
        f"With weights in 8 bits the file has {sizes[1] / sizes[0]:.0%} of its size. The error on made-up "
        f"rows: {measured}. Check its accuracy on your own data.\n"
    )


def _error(got: np.ndarray, expected: np.ndarray) -> float:
    """For labels, the share that differ. For other numbers, the error's root mean square over theirs."""
    if np.array_equal(expected, np.round(expected.astype(float))) and np.array_equal(
        got, np.round(got.astype(float))
    ):
        if got.shape == expected.shape:
            return float(np.sum(got != expected) / max(np.count_nonzero(got) + np.count_nonzero(expected), 1))
        return 1 - difflib.SequenceMatcher(None, got.tolist(), expected.tolist(), autojunk=False).ratio()
    if got.shape != expected.shape:
        return 1.0
    return float(np.linalg.norm(got - expected.astype(float)) / max(float(np.linalg.norm(expected)), 1e-30))
