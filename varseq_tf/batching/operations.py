"""One lookup for each operation: as it is if nothing is batched, and otherwise by its rule."""

from collections.abc import Sequence

import tensorflow as tf

from varseq_tf.batching import aligning, patterns, sizes, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.refusing import NeedsWidth, NoRule, need
from varseq_tf.batching.rules import RULES, SIZE_INPUTS, elementwise
from varseq_tf.batching.values import Value
from varseq_tf.flat import checks

_LINEAR = ("Identity", "Cast", "Neg", "RealDiv", "DivNoNan")  # in their first input
_SCANS = ("Cumsum", "Cumprod")  # They read a step's position, which may cost no new state.


def apply(call: Call, node: Node, inputs: list[Value]) -> list[Value]:
    """Raises NoRule."""
    if call.run.last_steps and node.type not in _SCANS and not any(value.scores for value in inputs):
        key = call.path, node.op.name
        return call.run.last_steps.run(key, lambda *given: _applied(call, node, given), inputs)
    return _applied(call, node, inputs)


def _applied(call: Call, node: Node, inputs: Sequence[Value]) -> list[Value]:
    rows = call.run.rows
    if node.type == "Const":
        return [_constant(call, node)]
    if node.type in ("Shape", "Size") and None not in inputs[0].dims:
        entries = sizes.of_shape(inputs[0], node.inputs[0].shape)
        found = entries if node.type == "Shape" else [sizes.product(entries)]
        return [sizes.symbolic(rows, found, [len(found)] * (node.type == "Shape"), node.outputs[0].dtype)]
    if folded := sizes.fold(node, inputs):
        return folded
    places = SIZE_INPUTS.get(node.type, ())
    as_keras = not node.is_alone and all(value.is_dense for value in inputs)
    whole_batch = as_keras or (node.is_effect and not node.is_alone)
    given = [
        sizes.as_numbers(value, whole_batch=whole_batch) if as_keras or place not in places else value
        for place, value in enumerate(inputs)
    ]
    is_shared = all(value.shared and not sizes.is_symbolic(value) for value in given)
    if (is_shared or as_keras) and not elementwise.needs_rule(node, given):
        has_rows = as_keras and not (is_shared and given == list(inputs))
        outputs = _copied(call, node, given, has_rows=has_rows)
    else:
        outputs = _by_rule(call, node, given)
    if rows.stream:
        call.run.follow([value for value in given if not sizes.is_symbolic(value)], outputs)
        _follow_penalties(node, given, outputs)
    return outputs


def _constant(call: Call, node: Node) -> Value:
    output, rows = node.outputs[0], call.run.rows
    array = node.constant
    if output.dtype in (tf.int32, tf.int64) and array.size <= sizes.MOST_ENTRIES:
        return sizes.symbolic(rows, array.ravel().tolist(), array.shape, output.dtype)
    value = Value(rows, array.shape, output.dtype, lambda: tf.constant(array, output.dtype), shared=True)
    if array.size and output.dtype != tf.string and array.size <= 2**12 and (array == array.flat[0]).all():
        value.cases = patterns.constant(array.flat[0])
    return value


def _copied(call: Call, node: Node, inputs: Sequence[Value], *, has_rows: bool) -> list[Value]:
    rows, data = call.run.rows, [value.data for value in inputs]
    if call.run.row is not None:  # in the loop
        if node.type.startswith("Assign"):
            raise ValueError(f"{call.title} would change a variable for each row. Make it a keras.Variable.")
        if "FFT" in node.type:  # With no numbers it would end the process.
            has_numbers = tf.reduce_all(data[1] > 0) if "RFFT" in node.type else tf.size(data[0]) > 0
            data[0] = checks.require(data[0], has_numbers, f"{call.title} takes an FFT of length 0.")
        for place, definition in enumerate(node.op.op_def.input_arg if "Stateless" in node.type else ()):
            if definition.name in ("seed", "key"):  # Each row must draw other numbers.
                data[place] = tf.cast(tf.cast(data[place], tf.int64) + call.run.row * 7919, data[place].dtype)
    found = []
    for result, output in zip(node.again(data), node.outputs, strict=True):
        if tf.is_symbolic_tensor(result) and result.shape.is_compatible_with(output.shape):
            result.set_shape(output.shape)
        shape = output.shape.as_list() if output.shape.rank else [0]
        is_rows = has_rows and shape[0] is None and None not in shape[1:]
        found.append(values.from_batch(rows, result, shape) if is_rows else values.shared(rows, result))
    return found


def _by_rule(call: Call, node: Node, inputs: list[Value]) -> list[Value]:
    try:
        need(node.type in RULES)
        outputs = RULES[node.type](call, node, *inputs)
    except NeedsWidth:
        need(any(value.lengths for value in inputs))
        return _by_rule(call, node, list(map(aligning.at_full_width, inputs)))
    except NoRule:
        need(all(value.shared for value in inputs))
        return _copied(call, node, inputs, has_rows=False)
    return outputs if isinstance(outputs, list) else [outputs]


def _follow_penalties(node: Node, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Training in chunks must know whether a loss is a sum or a mean over the steps."""
    if not (kinds := [value.penalty for value in inputs if value.penalty]):
        return
    others = [value for value in inputs if not value.penalty]
    if node.type == "AddV2":
        is_linear = len(set(kinds)) == 1 and all(value.constant == 0 for value in others)
    else:
        is_first = inputs[0].penalty is not None
        is_linear = len(kinds) == 1 and (node.type == "Mul" or (node.type in _LINEAR and is_first))
    for output in outputs:
        output.penalty = kinds[0] if is_linear and not any(x.is_late for x in others) else ("other", None)
