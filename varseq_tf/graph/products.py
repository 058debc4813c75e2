"""Products of sequences with each other or with a tensor for each row: `einsum`, `matmul` and `Dot`."""

import math
import string

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import evidence
from varseq_tf.batching.tracing import Function
from varseq_tf.flat import row_maths, sequences, stepwise
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.flat.stepwise import Role
from varseq_tf.graph.calls import Call, Forms, OwnOperation

# Each step gets a product of its own. If that is this much larger than a step, the lengths route is quicker.
_MOST_GROWTH = 8
_NEW_SECOND_AXIS = (evidence.frozen(np.s_[:, None]), evidence.frozen(np.s_[:, None, :]))


class WeightedSum(OwnOperation):
    """`matmul(transpose(weights), values)`, where the weights may be one number for each step."""

    subscripts = "btk,btf->bkf"

    def call(self, weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return keras.ops.einsum(self.subscripts, weights, values)


class LastAxis(OwnOperation):
    def call(self, weights: tf.Tensor) -> tf.Tensor:
        return tf.expand_dims(weights, -1)


def without_transposes(made: list[Call], outputs: Nested) -> list[Call]:
    """Weighted sums are often written with the steps moved to the last axis, where flat values have none."""
    reads = [*keras.tree.flatten(outputs), *(tensor for call in made for tensor in call.inputs)]
    movers = {id(call.outputs[0]): call for call in made if _moves_steps_last(call)}
    replaced: dict[Call, list[Call]] = {}
    for call in made:
        if _name(call) != "Matmul" or [len(own.shape) for own in call.inputs] != [3, 3]:
            continue
        moved, values = call.inputs
        if id(moved) in movers and sum(own is moved for own in reads) == 1:
            (weights,), before = movers[id(moved)].inputs, []
            if len(weights.shape) == 2:
                column = keras.KerasTensor((*weights.shape, 1), weights.dtype)
                before, weights = [Call(LastAxis(name="expand_dims"), [weights], {}, [column])], column
            product = Call(WeightedSum(name=call.operation.name), [weights, values], {}, call.outputs)
            replaced |= {movers[id(moved)]: before, call: [product]}
    return [own for call in made for own in replaced.get(call, [call])]


def _moves_steps_last(call: Call) -> bool:
    operation, name, ranks = call.operation, _name(call), [len(own.shape) for own in call.inputs]
    if ranks == [3] and name in ("Transpose", "Swapaxes"):
        if name == "Swapaxes":
            return {operation.axis1 % 3, operation.axis2 % 3} == {1, 2}
        return [axis % 3 for axis in operation.axes or ()] == [0, 2, 1]
    if ranks == [2] and name == "GetItem":
        key = call.named_arguments()["key"]
        return evidence.frozen(key) in _NEW_SECOND_AXIS
    return ranks == [2] and name == "ExpandDims" and operation.axis in (1, -2)


def _name(call: Call) -> str | None:
    return type(call.operation).__name__ if keras_names.is_builtin(type(call.operation)) else None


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
    name = _name(call)
    if isinstance(operation, WeightedSum):
        return operation.subscripts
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
