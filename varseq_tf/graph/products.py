"""Products of sequences with each other or with a tensor for each row: `einsum`, `matmul` and `Dot`."""

import math
import string

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.graph.calls import Call, Forms
from varseq_tf.ops import row_maths, sequences, stepwise
from varseq_tf.ops.aliases import Batch
from varseq_tf.ops.stepwise import Role
from varseq_tf.ops.tracing import Function

# Each step gets a product of its own. If that is this much larger than a step, the lengths route is quicker.
_MOST_GROWTH = 8


def function_for(call: Call, forms: Forms, moved: bool) -> Function | None:
    """For a product such as "bt,btf->bf" or "btf,bf->bt": one at each step, and then perhaps their sum."""
    if not call.outputs or not (equation := _equation(call)) or "." in equation or "->" not in equation:
        return None
    *terms, result = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != len(call.inputs) or any(form and form.depth > 1 for form in forms):
        return None
    leading = next(term[:2] for term, form in zip(terms, forms, strict=True) if form)
    has_steps = [*map(bool, forms), leading[1] in result]
    sizes = []
    for term, tensor, flag in zip([*terms, result], [*call.inputs, *call.outputs], has_steps, strict=True):
        features = tensor.shape[1 + flag :]
        if (
            term[: 1 + flag] != leading[: 1 + flag]
            or set(term[1 + flag :]) & set(leading)
            or None in features
        ):
            return None
        sizes.append(math.prod(features))
    widest = max(size for size, form in zip(sizes, forms, strict=False) if form)
    if max(sizes) > _MOST_GROWTH * widest or len({own.shape[0] for own in call.inputs}) > 1:
        return None
    flat, dtype = equation.replace(leading[1], ""), call.outputs[0].dtype
    roles = [Role.STEPS if form else Role.ROWS for form in forms]

    def at_each_step(values: list[tf.Tensor]) -> tf.Tensor:
        return tf.einsum(flat, *(tf.cast(own, dtype) for own in values))

    def run(values: list[Batch]) -> Batch:
        products = stepwise.run(at_each_step, values, roles, name=call.operation.name, moved=moved)
        if has_steps[-1]:
            return products
        steps = sequences.from_input(products)
        return row_maths.total(steps.values, steps.row_splits)

    return run


def _equation(call: Call) -> str | None:
    operation, ranks = call.operation, [len(tensor.shape) for tensor in call.inputs]
    name = type(operation).__name__ if keras_names.is_builtin(type(operation)) else None
    if name == "Einsum" and len(call.args) == len(ranks):
        return str(operation.subscripts)
    if name == "Matmul" and ranks == [3, 3]:
        return "abc,acd->abd"
    if name != "Dot" or not isinstance(operation, keras.Layer) or len(ranks) != 2 or ranks == [2, 2]:
        return None
    if operation.normalize or operation.activity_regularizer:
        return None
    axes = [axis % rank for axis, rank in zip(keras.tree.flatten(operation.axes) * 2, ranks, strict=False)]
    first, second = (
        list(string.ascii_lowercase[: ranks[0]]),
        ["a", *string.ascii_lowercase[-1 : -ranks[1] : -1]],
    )
    shared = second[axes[1]] = first[axes[0]]
    result = [letter for letter in first + second[1:] if letter != shared]
    return "{},{}->{}".format(*map("".join, (first, second, result)))
