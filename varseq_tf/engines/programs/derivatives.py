"""The backward step, derived from the forward one. Ties and kinks are treated as TensorFlow treats them."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator

from varseq_tf.engines.programs import vectors
from varseq_tf.engines.programs.vectors import Span, Step, Value, apply, view

_Pieces = list[tuple[Value, Span]]


def _choice(first: Value, g: Value) -> tuple[Value, Value]:
    return apply("select", first, g, 0), apply("select", first, 0, g)


def _unless_zero(g: Value, gradient: Value) -> Value:
    """0 where `g` is, even if the slope is not finite. So a `where` can guard a root, as in TensorFlow."""
    return apply("select", g, gradient, 0)


def _power(g: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    log = apply("select", apply("less", 0, a), apply("log", a), 0)
    return g * b * apply("power", a, b - 1), g * y * log


# From the gradient `g` of the result `y`, and the arguments: the gradient of each argument.
_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "copy": lambda g, y, a: (g,),
    "abs": lambda g, y, a: (g * (apply("less", 0, a) - apply("less", a, 0)),),
    "sqrt": lambda g, y, a: (_unless_zero(g, g * 0.5 / y),),
    "rsqrt": lambda g, y, a: (_unless_zero(g, g * y * y * y * -0.5),),
    "reciprocal": lambda g, y, a: (_unless_zero(g, -(g * y * y)),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * apply("exp", a),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "tanh": lambda g, y, a: (apply("tanh_gradient", y, g),),
    "sigmoid": lambda g, y, a: (apply("sigmoid_gradient", y, g),),
    "softplus": lambda g, y, a: (g * apply("sigmoid", a),),
    "erfc": lambda g, y, a: (g * apply("exp", -a * a) * (-2 / math.sqrt(math.pi)),),
    "sin": lambda g, y, a: (g * apply("cos", a),),
    "cos": lambda g, y, a: (-g * apply("sin", a),),
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b * y)),
    "maximum": lambda g, y, a, b: _choice(apply("less_equal", b, a), g),
    "minimum": lambda g, y, a, b: _choice(apply("less_equal", a, b), g),
    "power": _power,
    "modulo": lambda g, y, a, b: (g, -g * apply("floor", a / b)),
    "select": lambda g, y, c, a, b: (None, *_choice(c, g)),
    "sum": lambda g, y, a: (_along_lines(g, y),),
    "sum_lines": lambda g, y, a: (view(g, Span(0, y.detail[0], 0, y.detail[1])),),
    "max": lambda g, y, a: (_shared_among_ties(g, y, a),),
    "join": lambda g, y, *_: tuple(view(g, span) for span in vectors.spans_of(y)),
    "product": lambda g, y, a, matrix, *base: (
        Value("transposed_product", a.size, [vectors.dense(g), matrix]),
        None,
        *[g] * len(base),
    ),
}


def _along_lines(numbers: Value, reduction: Value) -> Value:
    return view(numbers, Span(0, reduction.detail[0], 1, reduction.detail[1], True))


def _shared_among_ties(g: Value, y: Value, a: Value) -> Value:
    is_greatest = apply("equal", a, _along_lines(y, y))
    return is_greatest * _along_lines(g / vectors.reduce("sum", is_greatest, *y.detail), y)


def gradients(step: Step, wanted: Collection[int]) -> dict[int, list[Value]]:
    """For the ports that are wanted and that the results depend on: terms that add up to their gradients.

    They start from "upstream", the gradient of the output, and "carry", that of each new state.
    """
    order, leaves = vectors.in_order(step.results), {step.ports[i].value(i): i for i in wanted}
    depends = set(leaves)
    for value in order:
        if not depends.isdisjoint(value.args) and (value.op in _RULES or value.op in ("view", "custom")):
            depends.add(value)
    pieces: dict[Value, _Pieces] = collections.defaultdict(list)
    found: dict[int, list[Value]] = collections.defaultdict(list)

    def give(value: Value, gradient: Value | None) -> None:
        if gradient is not None and value in depends:
            pieces[vectors.base_of(value)].append(_unviewed(gradient, vectors.span_of(value)))

    for index, state in enumerate(step.states, 1):
        give(state, Value("carry", state.size, detail=[index]))
    if step.output is not None:
        give(step.output, Value("upstream", step.output.size))
    for value in (own for own in reversed(order) if own in pieces):
        g = _total(value.size, pieces[value])
        if value in leaves:
            found[leaves[value]].append(g)
            continue
        for argument, gradient in _of_arguments(value, g):
            give(argument, gradient)
        if value.op == "product" and (matrix := value.args[1]) in leaves:
            factors = [value.args[0], vectors.dense(g)]
            found[leaves[matrix]].append(Value("matrix_gradient", 1, factors, matrix.detail))
    return found


def _of_arguments(value: Value, g: Value) -> Iterator[tuple[Value, Value | None]]:
    if value.op != "custom":
        return zip(value.args, _RULES[value.op](g, value, *value.args), strict=True)
    # Its arguments are its result, a stand-in for `g`, and then each input with its gradient.
    stand_in, inputs, given = value.args[1], value.args[2::2], value.args[3::2]
    return zip(inputs, vectors.rewrite(given, lambda old, new: g if old == stand_in else new), strict=True)


def _unviewed(g: Value, span: Span) -> tuple[Value, Span]:
    """A number that a view reads several times gets the sum of those gradients."""
    if span.repeated:
        g, span = vectors.reduce("sum", g, span.lines, span.width), span._replace(width=1, repeated=False)
    if span.lines > 1 and span.stride == 0:
        g, span = vectors.reduce("sum_lines", g, span.lines, span.width), span._replace(lines=1)
    return g, span.simplest()


def _total(size: int, pieces: _Pieces) -> Value:
    by_span: dict[Span, list[Value]] = collections.defaultdict(list)
    for gradient, span in pieces:
        by_span[span].append(gradient)
    layers: list[tuple[set[int], _Pieces]] = []  # of pieces that do not overlap
    for span, terms in by_span.items():
        positions = span.positions()
        layer = next((own for own in layers if own[0].isdisjoint(positions)), None)
        if layer is None:
            layers.append(layer := (set(), []))
        layer[0].update(positions)
        layer[1].append((functools.reduce(operator.add, terms), span))
    return functools.reduce(operator.add, (vectors.join(size, own) for _, own in layers))
