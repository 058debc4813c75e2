"""Calls the op that runs a cell's program, and its gradient."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines.native import invoking, library
from varseq_tf.engines.programs import assembly, compiler, evaluation
from varseq_tf.engines.programs.vectors import Kind, Step
from varseq_tf.flat import host

_SHARED_ATTRIBUTES = ("source", "keep", "instruction_set", "threads", "reverse")


class Ran(NamedTuple):
    outputs: tf.Tensor  # [N, ...] for all the steps, or [B, ...] for each row's last
    states: list[tf.Tensor]


@host.pinned
def run(
    compiled: compiler.Compiled,
    values: tf.Tensor,
    row_splits: tf.Tensor,
    states: Sequence[tf.Tensor],
    constants: Sequence[tf.Tensor] = (),
    *,
    sequences: bool,
    **options: bool,
) -> Ran:
    """The options are `reverse`, `recompute` and `training`."""
    step, rows = compiled.step, tf.size(row_splits) - 1
    inputs = [
        _flat(own, port.width) for own, port in zip([values, *states, *constants], step.ports, strict=False)
    ]
    inputs += compiled.inputs(tf.shape(values)[0], rows)
    if not sequences:
        step, last = compiler.with_output_as_state(step)
        if last == len(states):
            inputs.insert(1 + last, tf.zeros([rows, step.states[last].size]))
    attributes = invoking.attributes(inputs, **options) | {"source": step.to_text()}
    is_wanted = [tensorflow_names.is_watched(inputs[:1]), *[True] * (len(inputs) - 1)]
    outputs, *finals = invoking.recur(
        functools.partial(_forward, row_splits, inputs, attributes, len(step.states)),
        functools.partial(_backward, row_splits, inputs, attributes, is_wanted),
        inputs,
        attributes,
    )
    return Ran(
        _shaped(outputs if sequences else finals[last], compiled.output_shape),
        [_shaped(new, old.shape[1:]) for new, old in zip(finals, states, strict=False)],
    )


def _flat(tensor: tf.Tensor, width: int) -> tf.Tensor:
    tensor = tf.cast(tensor, tf.float32)
    return tensor if tensor.shape.rank == 2 else tf.reshape(tensor, [-1, width])


def _shaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    if len(shape) != 1:
        return tf.reshape(tensor, [-1, *shape])
    tensor.set_shape([None, *shape])
    return tensor


def _forward(
    row_splits: tf.Tensor, inputs: Sequence[tf.Tensor], attributes: dict[str, Any], states: int
) -> Any:
    program = assembly.program(attributes["source"], keeps=attributes["keep"] != invoking.NOTHING)
    return library.load().ops.varseq_cell(program, row_splits, inputs, **attributes, states=states)


@host.pinned
def _backward(
    row_splits: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    attributes: dict[str, Any],
    is_wanted: Sequence[bool],
    history: tf.Tensor,
    upstream: Sequence[tf.Tensor | None],
) -> list[tf.Tensor | None]:
    """`upstream` has the gradients of the sequences, or None, and then those of the final states."""
    step, (sequences, *states) = Step.from_text(attributes["source"]), upstream
    if attributes["keep"] == invoking.NOTHING:
        # A graph that was traced for inference is being differentiated after all.
        attributes = {**attributes, "keep": invoking.EVERYTHING}
        history = _forward(row_splits, inputs, attributes, len(states)).history
    # Random numbers and masks have none.
    wanted = frozenset(
        i for i, port in enumerate(step.ports) if is_wanted[i] and (port.kind > Kind.ROWS or not i)
    )
    gradients = library.load().ops.varseq_cell_grad(
        assembly.program(attributes["source"], keeps=True, wanted=wanted),
        row_splits,
        inputs,
        history,
        [] if sequences is None or step.output is None else [tf.convert_to_tensor(sequences)],
        list(map(tf.convert_to_tensor, states)),
        **attributes,
    )
    for index in wanted:
        gradients[index].set_shape(inputs[index].shape)
    return [own if index in wanted else None for index, own in enumerate(gradients)]


def _attributes(op: tf.Operation) -> dict[str, Any]:
    attributes = invoking.attributes_of(op, _SHARED_ATTRIBUTES)
    return attributes | {"source": tf.compat.as_text(attributes["source"])}


@tf.RegisterGradient("VarseqCell")
@host.pinned
def _gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    (_, row_splits, *inputs), given = op.inputs, invoking.upstream_of(op, upstream)
    is_wanted = [tensorflow_names.wants_gradient(op, 2 + index) for index in range(len(inputs))]
    return [None, None, *_backward(row_splits, inputs, _attributes(op), is_wanted, op.outputs[-1], given)]


@tf.RegisterGradient("VarseqCellGrad")
def _second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    step = Step.from_text(_attributes(op)["source"])
    (_, row_splits, *rest), count = op.inputs, len(step.ports)

    def outputs(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        sequences, states = evaluation.run(step, inputs, row_splits, reverse=op.get_attr("reverse"))
        return [sequences, *states] if op.get_attr("sequence_gradients") else states

    second = invoking.second_gradients(outputs, rest[:count], rest[count + 1 :], upstream)
    return [None, None, *second[:count], None, *second[count:]]
