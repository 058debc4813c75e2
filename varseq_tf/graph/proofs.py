"""Proves from its TensorFlow operations that a call keeps its rows apart, or its steps.

The call is traced twice, with two sizes of the axis in question, and the two graphs are read side by side.
That shows where the axis is in each tensor, and which numbers were worked out from its size. No numbers are
made up. What `operation_rules` does not list is not proved.
"""

import enum
import math
import re
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import attributes, tracing
from varseq_tf.batching.tracing import Function, Spec, Trial
from varseq_tf.engines.programs import replay
from varseq_tf.flat.aliases import Nested
from varseq_tf.graph import operation_rules as rules
from varseq_tf.graph.operation_rules import Axis, Unproved
from varseq_tf.layers.recurrent.layer import Recurring

# Far apart, so that code which tests a size is seen to go two ways.
SIZES = (2, 4099)
# For the axes that stay as they are. A table of positions may need few steps, and a spectrogram many.
OTHER_SIZES = (61, 7, 4099)
_ROWS = tuple([size] for size in SIZES)
_FLOATS = (tf.float16, tf.float32, tf.float64)


class Kind(enum.Enum):
    """What a tensor is that does not have the axis."""

    SAME = enum.auto()  # in both traces, as a weight is
    SIZE = enum.auto()  # worked out from the size of the axis


def keeps_steps_apart(
    function: Function, specs: Sequence[Spec], operation: keras.Operation, leading: int
) -> bool:
    """Each spec has an unknown size on its `leading` axes, those of rows and steps, or else on none."""

    def shape(spec: Spec, axis: int, size: int) -> tuple[int | None, ...]:
        sizes = (size if index == axis else 3 if index else 1 for index in range(len(spec.shape)))
        return tuple(new if old is None else old for old, new in zip(spec.shape, sizes, strict=True))

    for axis in range(1, leading):
        trials = traces(
            function, [[s._replace(shape=shape(s, axis, n)) for s in specs] for n in SIZES], operation
        )
        if trials is None or obstacle(trials, Walk(trials, axis)):
            return False
        expected = shape(Spec((None,) * leading, tf.bool), axis, SIZES[0])
        if any(output.shape[:leading] != expected for output in trials[0].outputs[0]):
            return False
    return True


def why_rows_may_mix(function: Function, specs: Sequence[Spec], operation: keras.Operation) -> str | None:
    """None if they cannot. Each spec has the rows on its first axis."""
    for other in OTHER_SIZES:
        trials = traces(function, [[spec.sized(rows, other) for spec in specs] for rows in SIZES], operation)
        if trials is not None:
            return obstacle(trials, Walk(trials, 0, _RowWise(operation)))
    return "it does not run on several rows at once"


def loses_its_row(
    function: Function, specs: Sequence[Spec], operation: keras.Operation
) -> tuple[int, ...] | None:
    """The shape of an output for one row, if that has something other than the row on its first axis."""
    for other in OTHER_SIZES:
        trial = tracing.run(function, [spec.sized(1, other) for spec in specs], operation)
        if not isinstance(trial, Exception):
            shapes = (tuple(own.shape) for own in keras.tree.flatten(trial.outputs) if own.shape.rank)
            return next((shape for shape in shapes if shape[0] not in (1, None)), None)
    return None


def traces(function: Function, specs: list[list[Spec]], operation: keras.Operation) -> list[Trial] | None:
    """Their outputs are the call's, with their masks, and the custom gradients. None if a trace fails."""

    def with_gradients(values: list[tf.Tensor]) -> Nested:
        outputs = keras.tree.flatten(function(values))
        masks = [mask for output in outputs if (mask := keras_names.get_mask(output)) is not None]
        return outputs + masks, [] if targets.is_inference() else _custom_gradients()

    trials = []
    for own in specs:
        trial = tracing.run(with_gradients, own, operation)
        if isinstance(trial, Exception) or not all(map(_is_usable, trial.outputs[0])):
            return None
        trials.append(trial)
    return trials


def _is_usable(output: object) -> bool:
    return isinstance(output, tf.Tensor) and output.shape.num_elements() != 0


def _custom_gradients() -> list[tuple[tf.Tensor, tf.Tensor | None]]:
    """Each input of an operation that has its own gradient function, with what that function gives it."""
    found: list[tuple[tf.Tensor, tf.Tensor | None]] = []
    for op in tf.compat.v1.get_default_graph().get_operations():
        if replay.OWN_GRADIENT in op.node_def.attr:
            outputs, inputs = ([t for t in own if t.dtype.is_floating] for own in (op.outputs, op.inputs))
            gradients = zip(inputs, tf.gradients(outputs, inputs, outputs), strict=True)
            found += [(tensor, tf.convert_to_tensor(own)) for tensor, own in gradients if own is not None]
            found += [(tensor, None) for tensor in op.inputs if tensor.dtype == tf.resource]
    return found


def obstacle(trials: list[Trial], walk: "Walk") -> str | None:
    (outputs, gradients), (other_outputs, other_gradients) = (trial.outputs for trial in trials)
    try:
        for a, b in zip(outputs, other_outputs, strict=True):
            if not walk.is_result(a, b):
                raise Unproved("its output does not have an entry for each row on its first axis")
        for (a, gradient), (b, other) in zip(gradients, other_gradients, strict=True):
            if tf.get_static_value(a) is None and (
                not isinstance(state := walk.state(a, b), Axis) or walk.state(gradient, other) != state
            ):
                raise Unproved("it has a custom gradient that may mix them")
    except Unproved as problem:
        return str(problem)
    except (ValueError, RecursionError):
        return "its two traces could not be compared"
    return None


class _RowWise:
    """Recurrent layers keep rows apart, though their loops cannot be read."""

    def __init__(self, operation: keras.Operation) -> None:
        inner = keras_names.all_layers(operation)[1:]
        known = [own for own in inner if _is_row_wise(own)]
        self._names = {own.name for own in known}
        self._others = {own.name for own in [operation, *inner] if own not in known}

    def scope(self, tensor: tf.Tensor) -> str | None:
        """That of the call which made the tensor, if it was a call of such a layer."""
        parts = tensor.op.name.split("/")[:-1]
        for index, part in enumerate(parts):
            names = {part, re.sub(r"_\d+$", "", part)}  # TensorFlow numbers the later calls of a layer.
            if names & self._names and not names & self._others:
                return "/".join(parts[: index + 1]) + "/"
        return None


def _is_row_wise(layer: keras.Layer) -> bool:
    is_library = not attributes.is_users_class(type(layer))
    return is_library and isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional | Recurring)


def sources(tensor: tf.Tensor, scope: str = "") -> list[tf.Tensor]:
    """The tensor and all that it is made from. Only the operations in the scope are followed."""
    pending, seen = [tensor], {tensor.name}
    for own in pending:
        for source in own.op.inputs if own.op.name.startswith(scope) else ():
            if source.name not in seen:
                seen.add(source.name)
                pending.append(source)
    return pending


def _entries(tensor: tf.Tensor, scope: str) -> list[tf.Tensor]:
    """What the scope reads from outside, on the way to the tensor. Constants are left out."""
    outside = (own for own in sources(tensor, scope) if not own.op.name.startswith(scope))
    values = (own for own in outside if own.dtype != tf.resource and own.op.type != "Const")
    return sorted(values, key=lambda own: own.name)


class Walk:
    """Says of each tensor, given as it is in both traces, where it has the axis."""

    def __init__(self, trials: list[Trial], axis: int, row_wise: _RowWise | None = None) -> None:
        self._axis, self._row_wise = axis, row_wise
        self._states: dict[tuple[str, str], Axis | Kind] = {}
        inputs = ([own for t in trial.inputs for own in (t, keras_names.get_mask(t))] for trial in trials)
        for a, b in zip(*inputs, strict=True):
            if a is not None and a.shape != b.shape:
                self._states[a.name, b.name] = Axis(axis, 1)

    def state(self, a: tf.Tensor, b: tf.Tensor) -> Axis | Kind:
        if (key := (a.name, b.name)) not in self._states:
            self._states[key] = self.read(a, b)
        return self._states[key]

    def is_result(self, a: tf.Tensor, b: tf.Tensor) -> bool:
        """Whether the call may return this tensor."""
        state = self.state(a, b)
        # Position vectors and the like are made once, for all the rows.
        is_shared = self._axis == 0 and state is Kind.SAME and a.shape[:1] == [1]
        return bool(is_shared or (state == Axis(self._axis, 1) and a.shape[self._axis] == SIZES[0]))

    def follow(self, a: tf.Tensor, b: tf.Tensor, axes: dict[int, Axis]) -> Axis | Kind:
        return rules.follow((a, b), axes, lambda inner: _place(a, b, inner))

    def read(self, a: tf.Tensor, b: tf.Tensor) -> Axis | Kind:
        kind = a.op.type
        if self._row_wise and (scope := self._row_wise.scope(a)) and (a.shape[:1], b.shape[:1]) == _ROWS:
            entries = zip(_entries(a, scope), _entries(b, scope), strict=True)
            if all(self.state(*pair) in (Axis(0, 1), Kind.SAME) for pair in entries):
                return Axis(0, 1)
        if not (a.shape.is_fully_defined() and b.shape.is_fully_defined() and a.shape.rank == b.shape.rank):
            raise Unproved(f"the shape of its {kind} is not known beforehand")
        is_fixed = a.shape == b.shape
        if not is_fixed and (filling := _filling(a)) is not None and filling == _filling(b):
            return _place(a, b)
        if "Const" in (kind, b.op.type) or kind in ("Shape", "Size"):
            return Kind.SAME if is_fixed and _are_equal(a, b) else Kind.SIZE
        is_alike = _attributes(a.op) == _attributes(b.op)
        if not is_alike and any(own.HasField("func") for own in a.op.node_def.attr.values()):
            raise Unproved(f"it uses TensorFlow's {kind}, whose body cannot be read")
        if kind != b.op.type or a.value_index != b.value_index or not is_alike:
            raise Unproved("it does other things for another number of rows")
        pairs = list(zip(a.op.inputs, b.op.inputs, strict=True))
        if kind == "IdentityN":
            return self.state(*pairs[a.value_index])
        states = [self.state(*pair) for pair in pairs]
        axes = {index: state for index, state in enumerate(states) if isinstance(state, Axis)}
        shaping = rules.SHAPE_INPUTS.get(kind, (0,) if "Random" in kind else ())
        counts = any(state is Kind.SIZE and index not in shaping for index, state in enumerate(states))
        if axes:
            if counts or axes.keys() & set(shaping):
                raise Unproved(f"its {kind} depends on the number of rows")
            return self.follow(a, b, axes)
        if counts or (kind in rules.SELECTIONS and Kind.SIZE in states):
            return Kind.SAME if kind in rules.SELECTIONS and is_fixed and _are_equal(a, b) else Kind.SIZE
        if not is_fixed:
            return _place(a, b) if kind in rules.REPEATS or "Random" in kind else Kind.SIZE
        if self._axis and "Random" in kind and a.dtype.is_floating:
            raise Unproved("the steps route would draw once for all the rows")
        return Kind.SAME


def _place(a: tf.Tensor, b: tf.Tensor, inner: Callable[[int], float] | None = None) -> Axis:
    """Where the axis is: in the one dimension that differs, in proportion. `inner` is given its index."""
    differing = [index for index, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]
    if len(differing) == 1:
        (index,) = differing
        share = a.shape[index] / SIZES[0]
        found = share if inner is None else inner(index)
        if share == b.shape[index] / SIZES[1] and found >= 1 and found % 1 == share % found == 0:
            return Axis(index, math.floor(found))
    raise Unproved(f"its {a.op.type} works across the rows")


def _filling(tensor: tf.Tensor) -> object:
    """The one value that fills a constant, or None. TensorFlow makes large constants by another operation."""
    if tensor.op.type not in ("Const", "Fill"):
        return None
    value = tf.get_static_value(tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor)
    return None if value is None or len(distinct := np.unique(value)) != 1 else distinct[0]


def _are_equal(a: tf.Tensor, b: tf.Tensor) -> bool:
    first, second = map(tensorflow_names.constant_value, (a, b))
    return first is not None and np.array_equal(first, second, equal_nan=a.dtype in _FLOATS)


def _attributes(op: tf.Operation) -> dict[str, object]:
    ignored = (replay.OWN_GRADIENT, "shape", "seed", "seed2")
    return {name: value for name, value in op.node_def.attr.items() if name not in ignored}
