"""TensorFlow's operations on each number by itself, in terms of a program's few. True is 1 and false is 0."""

import functools
import operator
from collections.abc import Callable

import tensorflow as tf

from varseq_tf.engines.programs import vectors
from varseq_tf.engines.programs.vectors import Value, apply

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_MOST_FACTORS = 4
_SAME_NAME = (
    "Abs Floor Round Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Tanh Sigmoid Softplus Erfc Sin Cos Maximum "
    "Minimum Less Equal"
)
_RENAMED = {"Add": "add", "AddV2": "add", "Sub": "subtract", "Mul": "multiply"}
_RENAMED |= {
    "RealDiv": "divide",
    "Div": "divide",
    "FloorMod": "modulo",
    "LessEqual": "less_equal",
    "Rint": "round",
}
_RENAMED |= {
    "LogicalAnd": "multiply",
    "LogicalOr": "maximum",
    "Select": "select",
    "SelectV2": "select",
    "StopGradient": "stop",
}


def _instruction(name: str) -> Callable[..., Value]:
    return lambda _, *args: apply(name, *args)


def _power(_: tf.Operation, a: Value, b: Value) -> Value:
    exponent = vectors.number_of(b)
    if exponent and exponent in range(1, _MOST_FACTORS + 1):
        return functools.reduce(operator.mul, [a] * int(exponent))
    return apply("sqrt", a) if exponent == 0.5 else apply("power", a, b)


def _elu(a: Value, alpha: float) -> Value:
    return apply("select", apply("less", a, 0), apply("expm1", apply("minimum", a, 0)) * alpha, a)


def _sign(_: tf.Operation, a: Value) -> Value:
    """A NaN passes through."""
    return apply("select", apply("equal", a, a), apply("less", 0, a) - apply("less", a, 0), apply("stop", a))


def _without_nan(_: tf.Operation, a: Value, b: Value) -> Value:
    return apply("select", b, a / apply("select", b, b, 1), 0)


# Each gets the operation, and its inputs at the size of its result.
FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _instruction(name.lower()) for name in _SAME_NAME.split()},
    **{name: _instruction(own) for name, own in _RENAMED.items()},
    "AddN": lambda _, *terms: functools.reduce(operator.add, terms),
    "Cast": lambda op, a: 1 - apply("equal", a, 0) if op.outputs[0].dtype == tf.bool else a,
    "Ceil": lambda _, a: -apply("floor", -a),
    "DivNoNan": _without_nan,
    "Elu": lambda _, a: _elu(a, 1),
    "Erf": lambda _, a: 1 - apply("erfc", a),
    "FloorDiv": lambda _, a, b: apply("floor", a / b),
    "Greater": lambda _, a, b: apply("less", b, a),
    "GreaterEqual": lambda _, a, b: apply("less_equal", b, a),
    "IsFinite": lambda _, a: apply("less", apply("abs", a), float("inf")),
    "IsInf": lambda _, a: apply("equal", apply("abs", a), float("inf")),
    "IsNan": lambda _, a: 1 - apply("equal", a, a),
    "LeakyRelu": lambda op, a: apply("select", apply("less", 0, a), a, a * op.get_attr("alpha")),
    "LogicalNot": lambda _, a: 1 - a,
    "Neg": lambda _, a: -a,
    "NotEqual": lambda _, a, b: 1 - apply("equal", a, b),
    "OnesLike": lambda _, a: vectors.constant(1, a.size),
    "Pow": _power,
    # At a tie the gradient goes to the first argument, so these have none at their kinks.
    "Relu": lambda _, a: apply("maximum", 0, a),
    "Relu6": lambda _, a: apply("minimum", 6, apply("maximum", 0, a)),
    "Selu": lambda _, a: _elu(a, _SELU_ALPHA) * _SELU_SCALE,
    "Sign": _sign,
    "Softsign": lambda _, a: a / (apply("abs", a) + 1),
    "Square": lambda _, a: a * a,
    "SquaredDifference": lambda _, a, b: (a - b) * (a - b),
    "ZerosLike": lambda _, a: vectors.constant(0, a.size),
}
