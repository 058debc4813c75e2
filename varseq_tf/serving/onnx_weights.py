"""Stores the large matrices of an ONNX graph in 8 bits. Nothing else is rounded.

A Cast and a Mul turn them back into floats. DequantizeLinear would not do: ONNX Runtime joins it with a
product into one operator that rounds the inputs too.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from varseq_tf.serving import onnx_graph
from varseq_tf.serving.refusals import needed

_LEAST_NUMBERS = 512  # In a smaller table the scales would take much of what is saved.
# For each operator that reads weights, the axis of their channels in each input. A channel has one scale.
_CHANNELS = {"MatMul": {0: -2, 1: -1}, "Gemm": {0: 0, 1: 1}, "Einsum": {0: -1, 1: -1}, "Gather": {0: 0}}
_CHANNELS |= {"Conv": {1: 0}, "ConvTranspose": {1: 1}} | {
    name: {1: 1, 2: 1} for name in ("LSTM", "GRU", "RNN")
}
_KEEP_AXES = ("Loop", "Identity", "Cast", "Slice", "Split")
_CHANGE_AXES = ("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile")
_COMBINE = ("Add", "Sub", "Mul", "Div", "Concat")  # as a cell may do to its kernels at each step
_Readers = dict[str, list[tuple[Any, int]]]  # for each name, the nodes that read it, and as which input


def round_to_int8(model: Any) -> None:
    onnx = needed("onnx", "onnx")
    bodies = [attribute.g for node in onnx_graph.nodes(model.graph) for attribute in node.attribute]
    # Inner graphs first: giving a graph new nodes copies the graphs inside them.
    for graph in [*(body for body in reversed(bodies) if body.initializer), model.graph]:
        _round_graph(onnx, graph)


def _round_graph(onnx: Any, graph: Any) -> None:
    readers: _Readers = collections.defaultdict(list)
    for node in onnx_graph.nodes(graph):
        for place, name in enumerate(node.input):
            readers[name].append((node, place))
    returned = {output.name for output in graph.output}
    nodes, tables = [], {}
    for tensor in list(graph.initializer):
        name, weights = tensor.name, onnx.numpy_helper.to_array(tensor)
        is_matrix = weights.dtype.kind == "f" and sum(size > 1 for size in weights.shape) > 1
        if not is_matrix or weights.size < _LEAST_NUMBERS or not np.isfinite(weights).all():
            continue
        if (axis := next(_channel_axes(name, readers, set()), None)) is None:
            continue
        whole, scales = _rounded(weights, axis % weights.ndim)
        if name not in returned and all(
            _is_look_up(*reader) and reader[0] in graph.node for reader in readers[name]
        ):
            tables[name] = tensor.data_type
        else:
            nodes += _as_floats(onnx, name, tensor.data_type)
        graph.initializer.remove(tensor)
        graph.initializer.append(onnx.numpy_helper.from_array(whole, f"{name}/int8"))
        graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}/scales"))
    for node in graph.node:
        if not node.input or node.input[0] not in tables:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
            continue
        # Only the rows of an embedding that are read become floats.
        (table, ids), (result,) = node.input, node.output
        for part in ("int8", "scales"):
            inputs, outputs = [f"{table}/{part}", ids], [f"{result}/{part}"]
            nodes.append(onnx.helper.make_node("Gather", inputs, outputs, f"{node.name}/{part}"))
        nodes += _as_floats(onnx, result, tables[table])
    graph.ClearField("node")
    graph.node.extend(nodes)


def _channel_axes(name: str, readers: _Readers, seen: set[str], is_combined: bool = False) -> Iterator[int]:
    """The tensor's axis of channels for each product or look-up that reads it, also inside a loop."""
    if name in seen:
        return
    seen.add(name)
    for node, place in readers[name]:
        kind, attributes = node.op_type, {attribute.name: attribute for attribute in node.attribute}
        names = [attributes["body"].g.input[place].name] if kind == "Loop" else node.output
        later = (
            axis
            for name in names
            for axis in _channel_axes(name, readers, seen, is_combined or kind in _COMBINE)
        )
        # What is added to the left side of a product is a bias or a mean, which should stay exact.
        if place in _CHANNELS.get(kind, ()) and (place or not is_combined):
            turned = attributes.get("transB" if place else "transA")
            yield 1 - place if turned and turned.i else _CHANNELS[kind][place]
        elif kind == "Transpose":
            yield from (attributes["perm"].ints[axis] for axis in later)
        elif kind in _KEEP_AXES + _CHANGE_AXES + _COMBINE:
            yield from (axis if kind in _KEEP_AXES else -1 for axis in later)


def _rounded(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.abs(weights).max(others, keepdims=True) / 127
    scales = np.maximum(scales, np.finfo(weights.dtype).tiny).astype(weights.dtype)
    return np.clip(np.round(weights / scales.astype(float)), -127, 127).astype("int8"), scales


def _is_look_up(node: Any, place: int) -> bool:
    return bool(node.op_type == "Gather" and not place and not any(axis.i for axis in node.attribute))


def _as_floats(onnx: Any, name: str, dtype: int) -> list[Any]:
    return [
        onnx.helper.make_node("Cast", [f"{name}/int8"], [f"{name}/whole"], to=dtype),
        onnx.helper.make_node("Mul", [f"{name}/whole", f"{name}/scales"], [name]),
    ]
