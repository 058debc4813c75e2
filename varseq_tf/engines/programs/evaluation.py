"""A step as TensorFlow's own operations. Second derivatives are taken through this form."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from varseq_tf.engines.programs import vectors
from varseq_tf.engines.programs.vectors import Kind, Step, Value
from varseq_tf.flat import segments
from varseq_tf.flat.scan import Loop, Scanned, scan


def _flag(compare: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda a, b: tf.cast(compare(a, b), tf.float32)


_FUNCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "copy": tf.identity,
    "stop": tf.stop_gradient,
    "power": tf.pow,
    "modulo": tf.math.floormod,
    "select": lambda condition, a, b: tf.where(condition != 0, a, b),
    "product": lambda left, matrix, base=0.0: left @ matrix + base,
    **{name: _flag(getattr(tf, name)) for name in ("less", "less_equal", "equal")},
}
_REDUCTIONS = {"sum": (tf.reduce_sum, 2), "max": (tf.reduce_max, 2), "sum_lines": (tf.reduce_sum, 1)}


def run(step: Step, inputs: Sequence[tf.Tensor], row_splits: tf.Tensor, *, reverse: bool) -> Scanned:
    """`inputs` has a tensor for each port."""
    ports, rows = list(enumerate(step.ports)), segments.row_ids(row_splits)
    stepped = [(i, port) for i, port in ports if port.kind <= Kind.ROWS]
    joined = [inputs[i] if port.kind is Kind.STEPS else segments.take(inputs[i], rows) for i, port in stepped]

    def one_step(given: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        pieces = tf.split(given, [port.width for _, port in stepped], 1)
        known = {port.value(i): own for (i, port), own in zip(stepped, pieces, strict=True)}
        known |= {step.ports[i].value(i): own for i, own in enumerate(states, 1)}
        for index, port in ports:
            if port.kind is Kind.VECTOR:
                known[port.value(index)] = tf.reshape(inputs[index], [1, -1]) + _zeros(given)
            elif port.kind is Kind.MATRIX:
                known[port.value(index)] = inputs[index]
        results = [_evaluate(own, known, given) for own in step.results]
        return results[-1], results[: len(states)]

    shape, states = step.output and [step.output.size], list(inputs[1 : 1 + len(step.states)])
    return scan(Loop(one_step, shape, reverse), tf.concat(joined, 1), row_splits, states)


def _zeros(rows: tf.Tensor) -> tf.Tensor:
    return tf.zeros([tf.shape(rows)[0], 1])


def _evaluate(root: Value, known: dict[Value, tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    for value in vectors.in_order([root], lambda own: own in known or own.op == "custom"):
        if value not in known:
            known[value] = _custom(value, known, rows) if value.op == "custom" else _one(value, known, rows)
    return known[root]


def _one(value: Value, known: dict[Value, tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    op, args = value.op, [known[own] for own in value.args]
    if op == "constant":
        return _zeros(rows) + value.detail[0]
    if op == "view":
        return tf.gather(args[0], vectors.span_of(value).positions(), axis=1)
    if op == "join":
        filled = [position for span in vectors.spans_of(value) for position in span.positions()]
        sources = np.full(value.size, len(filled))
        sources[filled] = np.arange(len(filled))
        return tf.gather(tf.concat([*args, _zeros(rows)], 1), sources, axis=1)
    if op in _REDUCTIONS:
        reduce, axis = _REDUCTIONS[op]
        return reduce(tf.reshape(args[0], [-1, *value.detail]), axis)
    return (_FUNCTIONS.get(op) or getattr(tf.math, op))(*args)


def _custom(value: Value, known: dict[Value, tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    result, *inputs = (_evaluate(own, known, rows) for own in (value.args[0], *value.args[2::2]))

    @tf.custom_gradient
    def marked(*_: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        def gradient(g: tf.Tensor) -> list[tf.Tensor]:
            given = known | {value.args[1]: g}
            return [_evaluate(own, given, g) for own in value.args[3::2]]

        return tf.identity(result), gradient

    return marked(*inputs)
