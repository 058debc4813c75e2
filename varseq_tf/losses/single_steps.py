"""Shows from its traces that a loss or metric cannot tell where a row ends.

Such a function gives the same on any grouping of the steps, so each step may be a row of its own, and any may
be left out. It is traced on a few long rows and on as many steps in short rows. Whatever differs between the
two traces depends on the grouping, and may go only to operations that keep the steps apart.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import calling, tracing
from varseq_tf.batching.copying import Node
from varseq_tf.batching.rules import RULES, elementwise, reductions
from varseq_tf.data.alignment import Flat
from varseq_tf.flat.aliases import Batch, Function, Nested

ROWS, STEPS = 7919, 7907  # unlike any other size in a trace
_MOST_FOLDED = 64
# If their outputs still have the rows and the steps in front, these have not touched them.
_KEEPING = """
    Identity IdentityN EnsureShape ZerosLike OnesLike ExpandDims Squeeze Transpose OneHot Pack Unpack ConcatV2
    Split SplitV Pad PadV2 Tile Slice Fill BroadcastTo Bitcast
"""
_SIZED = ("Reshape", "Fill", "BroadcastTo", "Slice", "StridedSlice")
_ON_LAST = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2"), 1),
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3", "MatrixBandPart", "Cholesky", "MatrixInverse"), 2),
}
_ON_AXIS = ("Cumsum", "Cumprod", "ReverseV2", "Roll", "ArgMax", "ArgMin")  # Their last input says which.


class Shown(NamedTuple):
    rank: int  # of its first result


def trial(function: Function, like: Sequence[Batch], lead: Sequence[int], owner: Any) -> Any:
    """A trace, or the error, on tensors like these whose first axes have the sizes `lead`."""
    shapes = [(*lead, *tensor.shape[len(lead) :]) for tensor in like]
    specs = [tracing.Spec(shape, tensor.dtype) for shape, tensor in zip(shapes, like, strict=True)]
    return tracing.run(function, specs, owner)


def show(function: Function, like: Sequence[Batch], depth: int, owner: Any) -> Shown | None:
    """None if it may work along the steps. `like` is the labels, the output and any others.

    They have `depth` axes of steps.
    """
    if any(tensor.shape.rank <= depth for tensor in like):
        return None
    leads = (2, *[3] * (depth - 1), STEPS), (STEPS, 2, *[3] * (depth - 1))
    # Keras takes an axis of size 1 off, if only one of the two has it.
    is_squeezed = sorted(list(tensor.shape[depth + 1 :]) == [1] for tensor in like[:2]) == [False, True]

    def make() -> Shown | None:
        with functions_inlined():
            trials = [trial(function, like, lead, owner) for lead in leads]
        if any(isinstance(found, Exception) for found in trials):
            return None
        results = [[x for x in keras.tree.flatten(found.outputs) if tf.is_tensor(x)] for found in trials]
        pair = _Pair(leads, is_squeezed)
        first, second = (found.graph.get_operations() for found in trials)
        if len(first) != len(second) or not all(map(pair.keeps_steps_apart, first, second)):
            return None
        if any(pair.is_size(x) or x.name in pair.totals for x in results[0]):
            return None
        return Shown((results[0][0].shape.rank or 0) if results[0] else 0)

    key = "single steps", depth, *((tuple(tensor.shape[depth + 1 :]), tensor.dtype) for tensor in like)
    shown: Shown | None = calling.memory_of(owner).get(key, [owner], make)
    return shown


def as_rows(flat: Flat, *ranks: int) -> Flat:
    """`[steps, ...]` as rows of one step, `[steps, 1, ...]`. The ranks are for labels, output and weights."""

    def widened(steps: tf.Tensor | None, rank: int) -> tf.Tensor | None:
        if steps is None or not 0 < steps.shape.rank < rank:
            return steps
        return keras_names.rearranged(lambda x: x[:, *[None] * (rank - steps.shape.rank)], steps)

    y_true, y_pred, weight = map(widened, flat[:3], ranks)
    return Flat(y_true, y_pred, weight, flat.has_steps)


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """A `tf.function` would hide its operations."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


class _Pair:
    """Reads the two traces side by side. Tensors are those of the first."""

    def __init__(self, leads: Sequence[tuple[int, ...]], is_squeezed: bool) -> None:
        self._leads, self._axes, self._is_squeezed = leads, len(leads[0]), is_squeezed
        self._numbers: dict[str, Nested] = {}  # of small constants, in both traces
        self._stepped: set[str] = set()  # those that have the rows and the steps in front
        self._means: set[str] = set()  # Keras's mean over the last axis, where it took the features off
        self.totals: set[str] = set()  # sums of those over the rows, which must be divided by their number

    def is_size(self, tensor: tf.Tensor) -> bool:
        return tensor.name in self._numbers and not _same(*self._numbers[tensor.name])

    def keeps_steps_apart(self, op: tf.Operation, other: tf.Operation) -> bool:
        if op.type != other.type or [x.name for x in op.inputs] != [x.name for x in other.inputs]:
            return False
        if self._fold(op, other) or "Assert" in op.name:
            return True
        if self._is_mean(op):
            if op.type == "Sum" or op.outputs[0].shape.rank:
                (self.totals if op.type == "Sum" else self._means).add(op.outputs[0].name)
            return True
        if any(x.name in self.totals for x in op.inputs):
            rows = [lead[0] for lead in self._leads]
            return op.type in ("RealDiv", "DivNoNan") and np.array_equal(
                self._numbers.get(op.inputs[1].name, 0), rows
            )
        for tensor, twin in zip(op.outputs, other.outputs, strict=True):
            shapes = [tuple(x.shape) if x.shape.rank else () for x in (tensor, twin)]
            if shapes[0] != shapes[1]:
                if tuple(shape[: self._axes] for shape in shapes) != self._leads:
                    return False
                if shapes[0][self._axes :] != shapes[1][self._axes :]:
                    return False
                self._stepped.add(tensor.name)
        given, made = ([x.name in self._stepped for x in tensors] for tensors in (op.inputs, op.outputs))
        is_random = "Random" in op.type
        if any(x.name in self._means for x in op.inputs):
            return False
        if any(map(self.is_size, op.inputs)):
            is_filled = op.type == "Fill" and self.is_size(op.inputs[1])
            if is_filled or not (all(made) and (op.type in _SIZED or is_random)):
                return False
        if op.type == "Const":
            first, second = Node(op).constant, Node(other).constant
            return (
                np.unique([first, second.reshape(first.shape)]).size == 1 if made[0] else _same(first, second)
            )
        if not any(given + made) or op.type in ("Placeholder", "Reshape", "Shape", "Size") or is_random:
            return op.type != "Shape" or not given[0]
        if RULES.get(op.type) is reductions.reduce:
            return self._named(op, op.inputs[1]) in (set(), set(range(self._axes)))
        if op.type in ("If", "StatelessIf"):  # as in Keras's hinge losses
            return all(made) and not given[0] and _has_plain_branches(op, other)
        return all(made) and self._is_on_features(op, given)

    def _is_on_features(self, op: tf.Operation, given: list[bool]) -> bool:
        if op.type in _ON_LAST:
            ranks = [x.shape.rank for x, has_steps in zip(op.inputs, given, strict=True) if has_steps]
            is_by_matrix = op.type.startswith("BatchMatMul") and not given[1] and not op.get_attr("adj_x")
            return all(rank - (1 if is_by_matrix else _ON_LAST[op.type]) >= self._axes for rank in ranks)
        if op.type in _ON_AXIS:
            return self._named(op, op.inputs[-1]) == set()
        if op.type in ("GatherV2", "ResourceGather"):
            is_aligned = not given[1] or op.get_attr("batch_dims") >= self._axes
            return not given[0] or (is_aligned and self._named(op, op.inputs[2]) == set())
        if op.type == "StridedSlice":
            strides = np.ravel(self._numbers.get(op.inputs[3].name, [-1])[0])
            reaches_last = len(strides) > self._axes or op.get_attr("ellipsis_mask") == 1
            ends_in_features = reaches_last and op.inputs[0].shape.rank > self._axes
            return bool(np.all(strides[: -1 if ends_in_features else None] == 1))
        if op.type == "Einsum":
            terms = op.get_attr("equation").decode().replace("->", ",").split(",")
            fronts = {
                term.replace("...", "." * (x.shape.rank - len(term) + 3))[: self._axes]
                for term, x in zip(terms, [*op.inputs, *op.outputs], strict=True)
                if x.name in self._stepped
            }
            return len(fronts) == 1
        return op.type in _KEEPING.split() or RULES.get(op.type) is elementwise.elementwise

    def _named(self, op: tf.Operation, axes: tf.Tensor) -> set[int] | None:
        """Which of the axes of rows and steps are among these."""
        if axes.name not in self._numbers:
            return None
        found = np.ravel(self._numbers[axes.name][0]) % op.inputs[0].shape.rank
        return set(found.tolist()) & set(range(self._axes))

    def _is_mean(self, op: tf.Operation) -> bool:
        """Whether it makes such a mean, or keeps it one."""
        held = [x.name in self._means for x in op.inputs]
        if op.type == "Mean" and not held[0]:
            x, axis = op.inputs
            is_last = np.ravel(self._numbers.get(axis.name, [0])[0]).tolist() == [-1]
            return self._is_squeezed and x.name in self._stepped and x.shape.rank == self._axes and is_last
        others = [x for x, is_held in zip(op.inputs, held, strict=True) if not is_held]
        if not any(held) or any(x.name in self._stepped or self.is_size(x) for x in others):
            return False
        is_scaled = (op.type == "Mul" and not all(held)) or (op.type == "RealDiv" and not held[1])
        return is_scaled or op.type in ("Identity", "Cast", "Neg", "AddV2", "Sub", "Mean", "Sum")

    def _fold(self, op: tf.Operation, other: tf.Operation) -> bool:
        """Works out what depends only on constants and shapes."""
        nodes = Node(op), Node(other)
        counts = [x.shape.num_elements() for node in nodes for x in node.outputs]
        if None in counts or not 0 <= max(counts, default=math.inf) <= _MOST_FOLDED:
            return False
        if op.type == "Const":
            found = [[node.constant] for node in nodes]
        elif op.type == "Shape" and op.inputs[0].shape.is_fully_defined():
            found = [[np.array(node.inputs[0].shape.as_list(), np.int64)] for node in nodes]
        elif nodes[0].is_stateful or nodes[0].has_functions or not op.inputs:
            return False
        elif all(x.name in self._numbers for x in op.inputs):
            with tf.init_scope():
                given = (
                    [tf.constant(self._numbers[x.name][side], x.dtype) for x in op.inputs] for side in (0, 1)
                )
                found = [[x.numpy() for x in node.again(next(given))] for node in nodes]
        else:
            return False
        self._numbers.update(zip((x.name for x in op.outputs), zip(*found, strict=True), strict=True))
        return True


def _has_plain_branches(*twins: tf.Operation) -> bool:
    """Whether they hold only operations on single entries, with the same constants in both traces."""
    found = []
    for op in twins:
        functions = {
            function.signature.name: function for function in op.graph.as_graph_def().library.function
        }
        names = (op.get_attr(branch).name for branch in ("then_branch", "else_branch"))
        nodes = [node for name in names for node in functions[name].node_def]
        if any(
            RULES.get(x.op) is not elementwise.elementwise and x.op not in ("Const", "Identity")
            for x in nodes
        ):
            return False
        found.append([node.attr["value"] for node in nodes if node.op == "Const"])
    return found[0] == found[1]


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
