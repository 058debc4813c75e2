"""Turns the TensorFlow operations of a traced step into values, by a rule for each."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.engines.programs import equations, formulas, fusion, replay, shaping, step_graph, vectors
from varseq_tf.engines.programs.step_graph import Level, NoProgram, StepGraph
from varseq_tf.engines.programs.vectors import Kind, Port, Value


class Feed(NamedTuple):
    """What a port is given: a tensor of the trace, or some rows of it if it is a matrix."""

    port: Port
    tensor: tf.Tensor
    rows: slice | None = None
    transposed: bool = False
    copies: int = 1  # of the matrix, along the diagonal of a larger one


class Lowering:
    def __init__(
        self, graph: StepGraph, kept_draws: Sequence[tf.Operation], dtypes: Sequence[tf.DType]
    ) -> None:
        """The draws are made once for each row. All the `dtypes` are computed in float32."""
        self.graph, self._kept_draws, self._dtypes = graph, kept_draws, (tf.bool, *dtypes)
        self.feeds: list[Feed] = []
        self._values: dict[str, Value] = {}

    def add_port(self, feed: Feed) -> Value:
        keys = [(own.tensor.name, *own[2:], own.port) for own in [*self.feeds, feed]]
        if (index := keys.index(keys[-1])) == len(self.feeds):
            self.feeds.append(feed)
        if feed.port.kind is not Kind.MATRIX:
            self._values[feed.tensor.name] = feed.port.value(index)
        return feed.port.value(index)

    def value(self, tensor: tf.Tensor) -> Value:
        if tensor.name not in self._values:
            self._values[tensor.name] = self._lowered(tensor)
        return self._values[tensor.name]

    def shape(self, tensor: tf.Tensor) -> list[int]:
        """That of one row. A tensor that has no rows must have a size of 1 in their place."""
        shape = tensor.shape
        lead = None if self.graph.level(tensor) is Level.ROWS else 1
        if not shape.rank or shape[0] != lead or not shape[1:].is_fully_defined() or 0 in shape.as_list():
            raise NoProgram(f"the cell's {tensor.op.type} has shape {shape}, where [rows, ...] was expected")
        return list(shape[1:])

    def _lowered(self, tensor: tf.Tensor) -> Value:
        op = tensor.op
        if self.graph.level(tensor) is not Level.ROWS:
            return self._shared(tensor)
        if op.type not in _RULES and op.type not in formulas.FORMULAS:
            raise step_graph.lacks(op)
        if tensor.dtype not in self._dtypes:
            raise NoProgram(f"the cell's {op.type} computes in {tensor.dtype.name}")
        if replay.OWN_GRADIENT in op.node_def.attr and op.type != "IdentityN":
            raise NoProgram(f"the cell replaces the gradient of {op.type}")
        size = math.prod(self.shape(tensor))
        if op.type in _RULES:
            result = _RULES[op.type](self, op, tensor)
        else:
            result = formulas.FORMULAS[op.type](op, *(self.broadcast(own, tensor) for own in op.inputs))
        if result.size != size:
            raise NoProgram(f"the cell's {op.type} moves numbers from one row to another")
        return result

    def _shared(self, tensor: tf.Tensor) -> Value:
        self.graph.require_computable(tensor)
        if not (size := tensor.shape.num_elements()):
            raise NoProgram(f"the cell reads a tensor of shape {tensor.shape} from outside")
        if (
            self.graph.level(tensor) is Level.CONSTANT
            and len(own := np.unique(self.graph.numbers(tensor))) == 1
        ):
            return vectors.constant(own[0], size)
        return self.add_port(Feed(Port(Kind.VECTOR, size), tensor))

    def broadcast(self, tensor: tf.Tensor, like: tf.Tensor) -> Value:
        value, has_rows = self.value(tensor), self.graph.level(tensor) is Level.ROWS
        if has_rows and tensor.shape.rank != like.shape.rank:
            raise NoProgram(f"the cell's {like.op.type} broadcasts the rows against features")
        shape = self.shape(tensor) if tensor.shape.rank == like.shape.rank else list(tensor.shape)
        return shaping.broadcast(value, shape, self.shape(like))

    def axes(self, given: tf.Tensor | int, like: tf.Tensor, op: tf.Operation) -> list[int]:
        """Among those of one row."""
        axes = np.ravel(given if isinstance(given, int) else self.graph.numbers(given)) % like.shape.rank
        if 0 in axes:
            raise NoProgram(f"the cell's {op.type} works across the rows")
        return [int(axis) - 1 for axis in axes]

    def draw(self, op: tf.Operation, tensor: tf.Tensor) -> Value:
        for own in op.inputs[1:]:
            self.graph.require_computable(own)
        if len(op.inputs) > 1 and max(map(self.graph.level, op.inputs[1:])) is Level.CONSTANT:
            raise NoProgram("the cell draws the same random numbers at each step")
        kind = Kind.ROWS if op in self._kept_draws else Kind.STEPS
        return self.add_port(Feed(Port(kind, math.prod(self.shape(tensor))), tensor))

    def custom_gradient(self, op: tf.Operation, tensor: tf.Tensor) -> Value:
        """Its gradient function is traced and lowered too."""
        result, *given = op.inputs
        if replay.OWN_GRADIENT not in op.node_def.attr:
            return self.value(op.inputs[tensor.value_index])
        inputs = [own for own in given if self.graph.level(own) is not Level.CONSTANT]
        if any(own.consumers() for own in op.outputs[1:]) or Level.WEIGHTS in map(self.graph.level, inputs):
            raise step_graph.lacks(op)
        upstream = self.graph.placeholder(self.shape(tensor), tensor.dtype)
        stand_in = Value("stand_in", math.prod(self.shape(tensor)), detail=[op.name])
        self._values[upstream.name] = stand_in
        inputs = list({own.name: own for own in inputs}.values())
        with self.graph.graph.as_default():
            gradients = tf.gradients(tensor, inputs, upstream, stop_gradients=inputs)
        pairs = [(own, g) for own, g in zip(inputs, gradients, strict=True) if g is not None]
        parts = [part for own, g in pairs for part in (self.value(own), self.broadcast(g, own))]
        return Value("custom", stand_in.size, [self.value(result), stand_in, *parts])


def _same(lowering: Lowering, op: tf.Operation, _: tf.Tensor) -> Value:
    return _in_lines(lowering, op.inputs[0]) if op.type == "Reshape" else lowering.value(op.inputs[0])


def _in_lines(lowering: Lowering, tensor: tf.Tensor) -> Value:
    """As `value`, but the first axis may hold several lines of each row, as it does inside a `tensordot`."""
    op = tensor.op
    if lowering.graph.level(tensor) is Level.ROWS and replay.OWN_GRADIENT not in op.node_def.attr:
        if op.type == "Reshape":
            return _in_lines(lowering, op.inputs[0])
        if op.type == "MatMul" and not op.get_attr("transpose_a"):
            return _times_matrix(lowering, op.inputs[0], op.inputs[1], op.get_attr("transpose_b"))
    return lowering.value(tensor)


def _bias_add(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    (source, bias), shape = op.inputs, lowering.shape(tensor)
    lowering.graph.require_computable(bias)
    after = [1] * (len(shape) - 1) if op.get_attr("data_format") == b"NCHW" else []
    return lowering.value(source) + shaping.broadcast(lowering.value(bias), [*bias.shape, *after], shape)


def _transpose(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    order = lowering.graph.numbers(op.inputs[1]) % tensor.shape.rank
    moved = [axis for axis in order if op.inputs[0].shape[axis] != 1]
    if moved != sorted(moved):
        raise step_graph.lacks(op)
    return lowering.value(op.inputs[0])


def _tile(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    old, new = lowering.shape(op.inputs[0]), lowering.shape(tensor)
    pairs = [((1, a), (b // a, a)) for a, b in zip(old, new, strict=True)]
    before, after = ([size for pair in pairs for size in pair[side]] for side in (0, 1))
    return shaping.broadcast(lowering.value(op.inputs[0]), before, after)


def _product(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    (left, matrix), (turns_left, transposed) = op.inputs, map(op.get_attr, names)
    if lowering.graph.level(matrix) is Level.ROWS and left.shape.rank == matrix.shape.rank == 3:
        (a, b), (c, d) = (["ij", "ji"][turns_left], ["jk", "kj"][transposed])
        return _contracted(lowering, op, [f"r{a}{b}", f"r{c}{d}"], "rik")
    is_column = matrix.shape.rank > 2 and matrix.shape[-2 if transposed else -1] == 1
    if lowering.graph.level(left) < Level.ROWS and is_column:
        return _times_matrix(lowering, matrix, left, not turns_left)
    if turns_left:
        raise NoProgram(f"the cell's {op.type} works across the rows")
    return _times_matrix(lowering, left, matrix, transposed)


def _times_matrix(lowering: Lowering, left: tf.Tensor, matrix: tf.Tensor, transposed: bool) -> Value:
    lowering.graph.require_computable(matrix)
    if matrix.shape.rank != 2 or not matrix.shape.num_elements():
        raise NoProgram(
            f"the cell multiplies by a tensor of shape {matrix.shape}, where a matrix was expected"
        )
    depth, columns = matrix.shape[:: -1 if transposed else 1]

    def times(piece: Value, start: int) -> Value:
        rows = None if piece.size == depth else slice(start, start + piece.size)
        port = lowering.add_port(Feed(Port(Kind.MATRIX, piece.size, columns), matrix, rows, transposed))
        return Value("product", columns, [vectors.dense(piece), port])

    def of_vector(value: Value) -> Value:
        # `concat([x, h]) @ w` is split, so that the input's share is computed for many steps at once.
        spans, late = vectors.spans_of(value) if value.op == "join" else [], fusion.carried([value])
        if spans and all(own.lines == 1 for own in spans) and not late.issuperset(value.args) and late:
            return functools.reduce(operator.add, map(times, value.args, (own.offset for own in spans)))
        return times(value, 0)

    def of_lines(lines: range) -> Value:
        piece = shaping.sliced(value, [count, depth], 0, lines)
        port = Port(Kind.MATRIX, piece.size, len(lines) * columns)
        feed = Feed(port, matrix, None, transposed, len(lines))
        return Value("product", port.columns, [vectors.dense(piece), lowering.add_port(feed)])

    value = _in_lines(lowering, left)
    count, rest = divmod(value.size, depth)
    if rest:
        raise NoProgram("the cell's Reshape moves numbers from one row to another")
    if count <= shaping.MOST_PIECES:
        return shaping.piecewise(value, count, of_vector)
    each = math.ceil(count / shaping.MOST_PIECES)
    return vectors.side_by_side([of_lines(range(count)[i : i + each]) for i in range(0, count, each)])


def _einsum(lowering: Lowering, op: tf.Operation, _: tf.Tensor) -> Value:
    *terms, result = equations.spelled_out(op.get_attr("equation").decode(), [own.shape for own in op.inputs])
    if len(terms) == 2 and len(terms[1]) == 2 and lowering.graph.level(op.inputs[1]) < Level.ROWS:
        for transposed, (depth, columns) in enumerate([list(terms[1]), list(terms[1][::-1])]):
            if (terms[0], result) == (result[:-1] + depth, result[:-1] + columns) and depth not in result:
                return _times_matrix(lowering, op.inputs[0], op.inputs[1], bool(transposed))
    if len(terms) == 2 and lowering.graph.level(op.inputs[1]) < Level.ROWS and len(set(terms[1])) == 3:
        head, depth, columns = list(terms[1])
        if (terms[0], result) == (result[0] + head + depth, result[0] + head + columns):
            return _times_blocks(lowering, *op.inputs)
    return _contracted(lowering, op, terms, result)


def _times_blocks(lowering: Lowering, left: tf.Tensor, blocks: tf.Tensor) -> Value:
    """A matrix of its own for each head."""
    lowering.graph.require_computable(blocks)
    (heads, depth, columns), products = blocks.shape, []
    for head in range(heads):
        rows = slice(head * depth, (head + 1) * depth)
        piece = shaping.sliced(lowering.value(left), [heads, depth], 0, range(head, head + 1))
        port = lowering.add_port(Feed(Port(Kind.MATRIX, depth, columns), blocks, rows))
        products.append(Value("product", columns, [vectors.dense(piece), port]))
    return vectors.side_by_side(products)


def _contracted(lowering: Lowering, op: tf.Operation, terms: list[str], result: str) -> Value:
    """A product of each row's own tensors, as a multiplication and a sum. No axes may change places."""
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, op.inputs, strict=True):
        if term[:1] != result[:1] or len(set(term)) != tensor.shape.rank:
            raise step_graph.lacks(op)
        sizes |= zip(term[1:], lowering.shape(tensor), strict=True)
    orders = [[letter for letter in own[1:] if sizes[letter] > 1] for own in (*terms, result)]
    letters = [letter for letter in sizes if sizes[letter] > 1]
    for order in itertools.permutations(letters) if len(letters) < 5 else ():
        if all([letter for letter in order if letter in own] == own for own in orders):
            shape = [sizes[letter] for letter in order]
            factors = (
                shaping.broadcast(
                    lowering.value(tensor), [sizes[a] if a in term else 1 for a in order], shape
                )
                for term, tensor in zip(terms, op.inputs, strict=True)
            )
            summed = [axis for axis, letter in enumerate(order) if letter not in result]
            return shaping.reduce("sum", functools.reduce(operator.mul, factors), shape, summed)
    raise step_graph.lacks(op)


def _reduction(lowering: Lowering, op: tf.Operation, _: tf.Tensor) -> Value:
    source, value = op.inputs[0], lowering.value(op.inputs[0])
    shape, axes = lowering.shape(source), lowering.axes(op.inputs[1], source, op)
    if op.type == "Min":
        return -shaping.reduce("max", -value, shape, axes)
    result = shaping.reduce("max" if op.type == "Max" else "sum", value, shape, axes)
    return result * (result.size / value.size) if op.type == "Mean" else result


def _softmax(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    value, (axis,) = lowering.value(op.inputs[0]), lowering.axes(-1, tensor, op)
    shape = lowering.shape(tensor)

    def spread(reduction: str, own: Value, function: Callable[[Value], Value]) -> Value:
        return shaping.broadcast(
            function(shaping.reduce(reduction, own, shape, [axis])), [*shape[:-1], 1], shape
        )

    lowered = value - spread("max", value, lambda own: vectors.apply("stop", own))
    weights = vectors.apply("exp", lowered)
    if op.type == "Softmax":
        return weights * spread("sum", weights, lambda own: 1 / own)
    return lowered - spread("sum", weights, lambda own: vectors.apply("log", own))


def _concatenation(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    pieces, given = (op.inputs, op.get_attr("axis")) if op.type == "Pack" else (op.inputs[:-1], op.inputs[-1])
    (axis,) = lowering.axes(given, tensor, op)
    return vectors.side_by_side(list(map(lowering.value, pieces)), math.prod(lowering.shape(tensor)[:axis]))


def _split(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    source = op.inputs[op.type == "Split"]
    given = op.get_attr("axis") if op.type == "Unpack" else op.inputs[0 if op.type == "Split" else 2]
    (axis,) = lowering.axes(given, source, op)
    sizes = [
        1 if op.type == "Unpack" else own.shape[axis + 1] for own in op.outputs[: tensor.value_index + 1]
    ]
    part = range(sum(sizes[:-1]), sum(sizes))
    return shaping.sliced(lowering.value(source), lowering.shape(source), axis, part)


def _slice(lowering: Lowering, op: tf.Operation, _: tf.Tensor) -> Value:
    source = op.inputs[0]
    value, shape = lowering.value(source), lowering.shape(source)
    first, *parts = replay.slices(op, *(lowering.graph.numbers(own).tolist() for own in op.inputs[1:]))
    if first not in (slice(None, None, 1), slice(0, None, 1)):
        raise NoProgram(f"the cell's {op.type} works across the rows")
    for axis, part in enumerate(parts):
        chosen = range(shape[axis])[part]
        value = shaping.sliced(value, shape, axis, chosen)
        shape[axis] = len(chosen)
    return value


def _pad(lowering: Lowering, op: tf.Operation, tensor: tf.Tensor) -> Value:
    (rows, *widths), value = lowering.graph.numbers(op.inputs[1]).tolist(), lowering.value(op.inputs[0])
    shape = lowering.shape(op.inputs[0])
    filler = float(lowering.graph.numbers(op.inputs[2])) if op.type == "PadV2" else 0
    if any(rows):
        raise NoProgram("the cell's Pad works across the rows")
    for axis, (before, after) in enumerate(widths):
        each = value.size // shape[axis]
        pieces = [*[vectors.constant(filler, before * each)] * bool(before), value]
        pieces += [vectors.constant(filler, after * each)] * bool(after)
        value = vectors.side_by_side(pieces, math.prod(shape[:axis]))
        shape[axis] += before + after
    return value


_RULES: dict[str, Callable[[Lowering, tf.Operation, tf.Tensor], Value]] = {
    **dict.fromkeys(("Identity", "EnsureShape", "Reshape", "ExpandDims", "Squeeze"), _same),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("ConcatV2", "Pack"), _concatenation),
    **dict.fromkeys(("Split", "SplitV", "Unpack"), _split),
    **dict.fromkeys(("StridedSlice", "Slice"), _slice),
    **dict.fromkeys(step_graph.DRAWS, Lowering.draw),
    "BiasAdd": _bias_add,
    "BroadcastTo": lambda lowering, op, tensor: lowering.broadcast(op.inputs[0], tensor),
    "Fill": lambda lowering, op, tensor: lowering.broadcast(op.inputs[1], tensor),
    "Einsum": _einsum,
    "IdentityN": Lowering.custom_gradient,
    "Pad": _pad,
    "PadV2": _pad,
    "Tile": _tile,
    "Transpose": _transpose,
}
