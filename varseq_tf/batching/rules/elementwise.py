"""Operations on single entries."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from varseq_tf.batching import aligning, patterns, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.patterns import Cases, Ramp
from varseq_tf.batching.refusing import NeedsWidth, need
from varseq_tf.batching.rules import attention_tables
from varseq_tf.batching.rules.table import RULES, rule
from varseq_tf.batching.values import Dim, Value
from varseq_tf.flat import checks, segments

_TYPES = """
    Abs Acos Acosh Activation Add AddN AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e
    BesselI1 BesselI1e BiasAdd BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue
    Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod Greater GreaterEqual Igamma Imag Inv Invert IsFinite IsInf
    IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    LookupTableFindV2 Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual Pow PreventGradient Real
    RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Square SquaredDifference StaticRegexReplace StopGradient StringLength StringLower
    StringToHashBucketFast StringToHashBucketStrong Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
"""
_ONE_SHAPE = ("AddN", "Select", "ClipByValue")  # They do not broadcast.
# Each with the input that must not be 0, as the sum of an empty row is.
_SINGULAR = {"RealDiv": 1, "Div": 1, **dict.fromkeys(("Reciprocal", "Inv", "Rsqrt", "Sqrt", "Log", "Pow"), 0)}


def needs_rule(node: Node, inputs: Sequence[Value]) -> bool:
    """Whether the rule adds something, where the operation could also run as it is."""
    if node.type in ("Identity", "EnsureShape"):
        return None not in inputs[0].dims
    if RULES.get(node.type) is not elementwise:
        return node.type == "IdentityN"
    if all(value.shared for value in inputs):
        return all(value.cases for value in inputs)
    ranks = {len(value.dims) for value in inputs if not value.shared}
    fits = all(len(value.dims) < max(ranks) and None not in value.dims for value in inputs if value.shared)
    return fits and len(ranks) == 1 and node.type in _SINGULAR and bool(inputs[0].rows.pooled)


@rule("Identity IdentityN")
def identity(call: Call, node: Node, *inputs: Value) -> list[Value]:
    return list(inputs)


@rule("EnsureShape")
def ensure_shape(call: Call, node: Node, x: Value) -> Value:
    pairs = zip(node.outputs[0].shape, x.dims, strict=True)
    need(all(size is None or size == (1 if dim is values.ROW else dim) for size, dim in pairs))
    return x


@rule("ZerosLike OnesLike")
def filled_like(call: Call, node: Node, x: Value) -> Value:
    need(None not in x.dims and x.dtype != tf.string)
    return values.filled(x.rows, x.dims, node.type == "OnesLike", x.dtype)


@rule(_TYPES)
def elementwise(call: Call, node: Node, *inputs: Value) -> Value:
    need(node.type != "BiasAdd" or node.attribute("data_format") == b"NHWC")
    need(node.type != "Select" or len({len(value.dims) for value in inputs}) == 1)
    try:
        given, dims = aligning.aligned(inputs)
    except NeedsWidth:
        source = next(value for value in inputs if value.lengths)
        result = elementwise(call, node, *map(aligning.at_full_width, inputs))
        axis = source.step_axes[0] + len(result.dims) - len(source.dims)
        return aligning.on_steps_again(result, axis, source.lengths[0])
    rows, dtype = call.run.rows, node.outputs[0].dtype
    if node.type.startswith("Select") and given[0].constant is not None:
        return aligning.broadcast(given[1 if given[0].constant else 2], dims)
    cases, ramp = _patterns(node, given, dims)
    if cases and not cases.questions:
        return values.filled(rows, dims, cases.table, dtype)

    def data() -> tf.Tensor:
        operands = given
        if node.type in _ONE_SHAPE:
            operands = values.all_or_none_shared([aligning.broadcast(value, dims) for value in given])
        tensors = [aligning.spread(value, dims) for value in operands]
        place = _SINGULAR.get(node.type)
        is_pooled = rows.pooled and dtype.is_floating and not any(value.lengths for value in given)
        if place is not None and is_pooled and not given[place].shared:
            is_void = segments.where_rows(rows.empty(), tensors[place] == 0, False)
            tensors[place] = tf.where(is_void, tf.ones([], dtype), tensors[place])
            return tf.where(is_void, tf.zeros([], dtype), node.again(tensors)[0])
        if (found := _computed(node, tensors)).shape.rank is None:  # as that of a lookup
            found.set_shape(tensors[1].shape)
        return found

    is_lazy = cases or ramp or values.is_table(values.lengths_in(dims))
    result = Value(rows, dims, dtype, data if is_lazy else data(), shared=all(x.shared for x in given))
    result.cases, result.ramp, result.scores = cases, ramp, attention_tables.after(node, given, dims)
    if node.type in ("Add", "AddV2") and rows.stream and values.is_table(result.lengths):
        result.terms = tuple(term for value in given for term in value.terms or [value])
    return result


def _computed(node: Node, tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.add(*tensors) if node.type == "BiasAdd" else node.again(tensors)[0]


def _patterns(node: Node, given: Sequence[Value], dims: Sequence[Dim]) -> tuple[Cases | None, Ramp | None]:
    dtype = node.outputs[0].dtype
    if node.is_stateful or dtype == tf.string:
        return None, None
    cases = [(found := x.cases or x.flag()) and found.moved(aligning.sides(x, dims)) for x in given]
    if node.type == "Minimum" and dtype.is_integer and cases.count(None) == 1:
        place = cases.index(None)
        cases[place] = _as_flag(given[place], cases[1 - place], dims)
    if all(cases):

        def evaluate(*tables: np.ndarray) -> np.ndarray:
            with tf.init_scope():
                tensors = map(tf.constant, np.broadcast_arrays(*tables), (value.dtype for value in given))
                return np.asarray(_computed(node, list(tensors)))

        return patterns.combined(evaluate, cases), None
    ramps = [
        value.ramp.moved(aligning.sides(value, dims)) if value.ramp else Ramp((0, 0), float(value.constant))
        for value in given
        if value.ramp or value.constant is not None
    ]
    # Half precision cannot count the steps.
    if len(ramps) < len(given) or any(value.dtype.size < 4 for value in given):
        return None, None
    if node.type == "Cast":
        is_whole = all(number == int(number) for number in (*ramps[0].slopes, ramps[0].offset))
        return None, ramps[0] if dtype.size >= 4 and is_whole else None
    result = patterns.of_ramps(node.type, ramps)
    return (result, None) if isinstance(result, Cases) else (None, result)


def _as_flag(mask: Value, other: Cases | None, dims: Sequence[Dim]) -> Cases | None:
    """`minimum(padding_mask, causal_mask)` joins two masks of whole numbers."""
    if not (other and other.questions and set(other.table.flat) <= {0, 1} and len(mask.lengths) == 1):
        return None
    if set(mask.fixed) - {1}:
        return None

    @functools.cache
    def is_set() -> tf.Tensor:
        message = f"Expected a mask of zeros and ones in '{mask.rows.name}', got a negative number."
        return checks.require(mask.data, tf.reduce_all(mask.data >= 0), message) > 0

    flag = patterns.Flag(mask.like(is_set, dtype=tf.bool), aligning.sides(mask, dims)[0])
    return Cases((flag,), np.array([0, 1], mask.dtype.as_numpy_dtype))


@rule("Assert If StatelessIf")
def check(call: Call, node: Node, condition: Value, *others: Value) -> list[Value]:
    """An assertion must hold for every row that has steps. `tf.debugging` puts each inside a branch."""
    need(node.type == "Assert" or node.op.name.rpartition("/")[2].startswith("AssertGuard"))
    need(not condition.dims)
    holds, name = values.for_each_row(condition).data, node.op.name.rpartition("/Assert")[0]
    message = f"The assertion '{name}' in '{call.operation.name}' fails for row {{}}."
    call.run.rows.require(holds, holds, message)
    return [condition] * len(node.outputs)
