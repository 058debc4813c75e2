"""Puts one of ONNX's own operators into a TensorFlow trace, for `serving/onnx_graph` to fill in.

In the trace it is a call of a Python function that does not exist: that op takes any inputs and a string.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from varseq_tf import targets

CARRIER = "PyFuncStateless"
_MARK = "onnx:"


class Operator(NamedTuple):
    kind: str
    attributes: dict[str, Any]
    shapes: list[list[int | None]]  # of its outputs


@targets.primitive
def node(
    kind: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.TensorSpec], **attributes: object
) -> list[tf.Tensor]:
    token = _MARK + json.dumps(Operator(kind, attributes, [own.shape.as_list() for own in outputs]))
    results = tf.raw_ops.PyFuncStateless(input=list(inputs), token=token, Tout=[own.dtype for own in outputs])
    for result, spec in zip(results, outputs, strict=True):
        result.set_shape(spec.shape)
    return list(results)


def read(token: str) -> Operator | None:
    """None for a real Python function."""
    return Operator(*json.loads(token.removeprefix(_MARK))) if token.startswith(_MARK) else None


def declare_shapes(graph: tf.compat.v1.GraphDef) -> None:
    """Writes the output shapes into these nodes: freezing a graph loses them, and they cannot be inferred."""
    for own in graph.node:
        if own.op == CARRIER and (found := read(own.attr["token"].s.decode())):
            shapes = own.attr["_output_shapes"].list.shape
            del shapes[:]
            shapes.extend(tf.TensorShape(shape).as_proto() for shape in found.shapes)


def offer_grid(values: tf.Tensor, row_splits: tf.Tensor, grid: tf.Tensor) -> None:
    """Records that `values` also exist padded, as `grid`: `[time, rows, ...]`, with any numbers as padding.

    The grid has at least one step and one row. ONNX's recurrent nodes take that form, so reading the grid
    saves two copies. The form that is not read is dropped from the graph.
    """
    values._varseq_grid = (row_splits, grid)


def offered_grid(values: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor | None:
    splits, grid = getattr(values, "_varseq_grid", (None, None))
    return grid if splits is row_splits else None
