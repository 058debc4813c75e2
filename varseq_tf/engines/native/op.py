"""Calls the native op and its gradient."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.engines import portable
from varseq_tf.engines.job import Cell, Custom, Job, Result, Weights
from varseq_tf.engines.native import invoking, library, other_activations
from varseq_tf.flat import host

_Attributes = dict[str, Any]
_Inputs = dict[str, tf.Tensor | list[tf.Tensor]]

# The values of the C++ enum Cell.
_TANH, _SIGMOID = keras.activations.tanh, keras.activations.sigmoid
_CELLS = {
    ("lstm", _TANH, _SIGMOID, False): 0,
    ("gru", _TANH, _SIGMOID, True): 1,
    ("gru", _TANH, _SIGMOID, False): 2,
    ("simple", _TANH, None, False): 3,
    ("simple", keras.activations.relu, None, False): 4,
}
_SHARED_ATTRIBUTES = ("cell", "keep", "instruction_set", "threads", "reverse", "products")
# The op's inputs after `values` and `row_splits`: lists, each with the attribute that holds its size.
_LISTS = {
    "recurrent_kernels": "directions",
    "kernels": "directions",
    "biases": "directions",
    "initial_states": "given_states",
    "input_mask": "input_masks",
    "recurrent_mask": "recurrent_masks",
}


def _code(cell: Cell) -> int | None:
    key = (cell.kind, cell.activation, cell.recurrent_activation, cell.reset_after)
    return next((code for known, code in _CELLS.items() if known == key), None)


def obstacle(cell: Cell | Custom, dtype: str, *, warn: bool) -> str | None:
    """Why this engine cannot serve, or None if it can."""
    if dtype != "float32":
        return f"it computes in float32, and the layer is {dtype}"
    problem = library.load().problem
    if problem and warn:
        library.warn_once(problem)
    if problem or (isinstance(cell, Cell) and _code(cell) is not None):
        return problem
    found = cell.compile() if isinstance(cell, Custom) else other_activations.trial(cell)
    return str(found) if isinstance(found, Exception) else None


def can_serve(cell: Cell | Custom, dtype: str) -> bool:
    return obstacle(cell, dtype, warn=False) is None


@host.pinned
def run(job: Job) -> Result:
    if _code(job.cell) is None:
        return other_activations.run(job)
    options = {"reverse": job.reverse, "recompute": job.recompute, "training": job.training}
    attributes = invoking.attributes(job.differentiable, **options) | {"cell": _code(job.cell)}
    # The values of the C++ enum Products.
    attributes["products"] = 0 if not job.bfloat16 else 2 if os.environ.get("VARSEQ_AMX") == "0" else 1
    inputs, input_gradient = _inputs(job), tensorflow_names.is_watched([job.values])
    sequences, *states = invoking.recur(
        functools.partial(_forward, inputs, attributes, job.cell.states, job.return_sequences),
        functools.partial(_backward, inputs, attributes, job.return_sequences, input_gradient),
        tf.nest.flatten(list(inputs.values())),
        attributes,
    )
    width = len(job.weights) * job.cell.units
    for tensor in (sequences, *states):
        tensor.set_shape([None, width])
    return Result(sequences if job.return_sequences else None, list(states))


def _inputs(job: Job) -> _Inputs:
    kernels, recurrent_kernels, biases = map(list, zip(*job.weights, strict=True))
    masks = [[] if mask is None else [mask] for mask in (job.input_mask, job.recurrent_mask)]
    lists = [recurrent_kernels, kernels, biases, job.initial_states, *masks]
    return {"values": job.values, "row_splits": job.row_splits, **dict(zip(_LISTS, lists, strict=True))}


def _forward(inputs: _Inputs, attributes: _Attributes, states: int, sequences: bool) -> Any:
    ops, given = library.load().ops, {**inputs, **attributes, "states": states, "return_sequences": sequences}
    packed = invoking.hoisted(lambda: ops.varseq_rnn_pack(**given, packed=[]))
    return ops.varseq_rnn(**given, packed=[] if packed is None else [packed])


@host.pinned
def _backward(
    inputs: _Inputs,
    attributes: _Attributes,
    has_sequences: bool,
    input_gradient: bool,
    history: tf.Tensor,
    upstream: Sequence[tf.Tensor | None],
) -> list[tf.Tensor | None]:
    """The gradients of the op's inputs, in their order."""
    sequences, *states = upstream
    if attributes["keep"] == invoking.NOTHING:
        # A graph that was traced for inference is being differentiated after all.
        attributes = {**attributes, "keep": invoking.EVERYTHING}
        history = _forward(inputs, attributes, len(states), False).history
    values, *lists = library.load().ops.varseq_rnn_grad(
        **inputs,
        **attributes,
        history=history,
        sequences_gradient=[]
        if sequences is None or not has_sequences
        else [tf.convert_to_tensor(sequences)],
        state_gradients=[tf.convert_to_tensor(state) for state in states],
        input_gradient=input_gradient,
    )
    gradients = [values if input_gradient else None, None, *tf.nest.flatten(lists)]
    sources = tf.nest.flatten(list(inputs.values()))
    gradients += [None] * (len(sources) - len(gradients))
    for gradient, source in zip(gradients, sources, strict=True):
        if gradient is not None:
            gradient.set_shape(source.shape)
    return gradients


def _named(op: tf.Operation, tensors: Iterator[tf.Tensor]) -> dict[str, Any]:
    inputs = {"values": next(tensors), "row_splits": next(tensors)}
    return inputs | {name: [next(tensors) for _ in range(op.get_attr(size))] for name, size in _LISTS.items()}


@tf.RegisterGradient("VarseqRnn")
@host.pinned
def _gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    inputs, attributes = _named(op, iter(op.inputs)), invoking.attributes_of(op, _SHARED_ATTRIBUTES)
    flags = op.get_attr("return_sequences"), tensorflow_names.wants_gradient(op, 0)
    gradients = _backward(inputs, attributes, *flags, op.outputs[-1], invoking.upstream_of(op, upstream))
    return gradients + [None] * (len(op.inputs) - len(gradients))


@tf.RegisterGradient("VarseqRnnGrad")
def _second_gradient(op: tf.Operation, *upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
    inputs = _named(op, tensors := iter(op.inputs))
    _, *output_gradients = tensors
    given = {name: inputs[name] for name in ("values", *list(_LISTS)[:4])}
    flat = tf.nest.flatten(list(given.values()))

    def outputs(copies: list[tf.Tensor]) -> list[tf.Tensor]:
        job = _job(
            op, inputs | dict(zip(given, tf.nest.pack_sequence_as(list(given.values()), copies), strict=True))
        )
        sequences, states = portable.run(job)
        return [sequences, *states] if job.return_sequences else states

    values, *second = invoking.second_gradients(outputs, flat, output_gradients, upstream)
    masks = [None] * (len(inputs["input_mask"]) + len(inputs["recurrent_mask"]))
    return [values, None, *second[: len(flat) - 1], *masks, None, *second[len(flat) - 1 :]]


def _job(op: tf.Operation, inputs: dict[str, Any]) -> Job:
    kind, *options = next(key for key, code in _CELLS.items() if code == op.get_attr("cell"))
    masks = {name: next(iter(inputs[name]), None) for name in ("input_mask", "recurrent_mask")}
    return Job(
        Cell(kind, inputs["recurrent_kernels"][0].shape[0], *options),  # type: ignore[arg-type]
        inputs["values"],
        inputs["row_splits"],
        list(map(Weights, inputs["kernels"], inputs["recurrent_kernels"], inputs["biases"])),
        inputs["initial_states"],
        op.get_attr("reverse"),
        masks["input_mask"],
        masks["recurrent_mask"],
        return_sequences=bool(op.get_attr("sequence_gradients")),
        exporting=False,
    )
