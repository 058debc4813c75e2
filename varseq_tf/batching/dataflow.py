"""Reads a trace before it is run: what is needed, what must not see other rows, and where the padding is."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import attributes, traces, tracing
from varseq_tf.batching.copying import OWN_GRADIENT, Node
from varseq_tf.batching.traces import Inner, Loss, Read, Step, Trace, Update
from varseq_tf.flat import sequences


class Backward(NamedTuple):
    """The trace of a custom gradient."""

    upstream: list[tf.Tensor]
    nodes: list[Node]
    gradients: list[tf.Tensor | None] | Exception
    reads: list[tf.Tensor]  # of the forward pass


def prepare(trace: Trace, *, is_alone: bool) -> bool:
    """Marks the nodes, and drops those that lead nowhere. Returns whether the trace will do as it is."""
    steps = list(traces.walk(trace.steps))
    nodes = [step for step in steps if isinstance(step, Node)]
    weights = {id(step.tensor) for step in steps if isinstance(step, Read)}
    for node in nodes:
        if node.type == "IdentityN" and OWN_GRADIENT in node.op.node_def.attr:
            node.backward = _backward(trace, node)
            if any(id(tensor) in weights for tensor in _hidden_sources(node)):
                return False  # Such a gradient must know that they are variables.
    calls = [step for step in steps if isinstance(step, Inner)]
    results = returned(trace) + traces.tensors([[note[2] for note in trace.notes], trace.checks])
    for_outputs = _sources(steps, results)
    of_calls = [tensor for call in calls for tensor in (*call.reads, *traces.tensors(call.outputs))]
    acts = [tensor for node in nodes if _acts(node) for tensor in node.reads]
    acts += [step.tensor for step in steps if isinstance(step, Update)]
    for_more = _sources(steps, [*results, *acts, *of_calls])
    for_losses = _sources(steps, [step.tensor for step in steps if isinstance(step, Loss)])
    feeding = _feeding_steps(trace, steps)

    def keep(steps: list[Step], is_alone: bool, is_strict: bool) -> list[Step]:
        kept = []
        for step in steps:
            if isinstance(step, Node):
                outputs = set(map(id, step.outputs))
                step.is_effect = outputs.isdisjoint(for_outputs)
                step.is_for_loss = outputs.isdisjoint(for_more) and not _acts(step)
                step.is_alone = (is_strict and not step.is_effect) or not outputs.isdisjoint(feeding)
                if step.is_for_loss and outputs.isdisjoint(for_losses):
                    continue
            elif isinstance(step, Inner) and step.steps is not None:
                # A model may mix rows on purpose, as a graph of layers could. In a layer that is a slip.
                is_users = attributes.runs_users_code(step.layer)
                is_layer = is_users and not isinstance(step.layer, keras.Model)
                is_apart = is_alone or (is_layer and any(map(_has_steps, step.reads)))
                step.steps = keep(step.steps, is_apart, trace.is_ragged or (is_users and is_apart))
            kept.append(step)
        return kept

    trace.steps = keep(trace.steps, is_alone, is_alone or trace.is_ragged)
    read = [*results, *of_calls, *(step.tensor for step in steps if isinstance(step, Update | Loss))]
    trace.kept = set(map(id, read + [t for node in nodes if node.backward for t in node.backward.reads]))
    return True


def returned(trace: Trace) -> list[tf.Tensor]:
    """The outputs, and what Keras looks for on them."""
    outputs = traces.tensors(trace.outputs)
    masks = [keras_names.get_mask(output) for output in outputs if sequences.marks_padding(output)]
    return [*outputs, *masks, *traces.tensors(list(map(keras_names.logits, outputs)))]


def _acts(node: Node) -> bool:
    return node.is_stateful and (not node.outputs or node.has_functions or "Func" in node.type)


def _sources(steps: Sequence[Step], results: Sequence[tf.Tensor]) -> set[int]:
    wanted = set(map(id, results))
    for step in reversed(steps):
        if isinstance(step, Node) and not wanted.isdisjoint(map(id, step.outputs)):
            wanted.update(map(id, step.reads))
        elif isinstance(step, Inner) and step.steps is None:
            made = [*traces.tensors(step.outputs), step.mask]
            if not wanted.isdisjoint(map(id, made)):
                wanted.update(map(id, step.reads))
    return wanted


def _has_steps(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank is None or None in tensor.shape.as_list()[1:]


def _feeding_steps(trace: Trace, steps: Sequence[Step]) -> set[int]:
    """The tensors that are joined to steps later, as the indices of each row's last step are."""
    stepped, joined = {id(tensor) for tensor in trace.inputs if _has_steps(tensor)}, []
    for step in steps:
        if isinstance(step, Node) or (isinstance(step, Inner) and step.steps is None):
            given = [tensor for tensor in step.reads if id(tensor) in stepped]
            is_flat = isinstance(step, Node) and (step.type == "Reshape" or not any(map(_has_steps, given)))
            for output in traces.tensors(step.outputs) if given or isinstance(step, Inner) else ():
                if _has_steps(output) or (is_flat and not output.shape.is_fully_defined()):
                    stepped.add(id(output))
            joined += step.reads if given else []
    return _sources(steps, joined)


def _backward(trace: Trace, node: Node) -> Backward:
    """The gradient function holds tensors of the trace, so it is traced there too."""
    upstream, _ = trace.aside(lambda: [tf.compat.v1.placeholder(x.dtype, x.shape) for x in node.outputs])

    def gradients() -> list[tf.Tensor | None]:
        found = tensorflow_names.gradient_function(node.op)(node.op, *upstream)
        return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in found]

    found, steps = trace.aside(lambda: tracing.attempt(gradients))
    nodes = [step for step in steps if isinstance(step, Node)] if isinstance(found, list) else []
    made = {id(tensor) for tensor in upstream} | {id(tensor) for step in nodes for tensor in step.outputs}
    read = [*(tensor for step in nodes for tensor in step.inputs), *traces.tensors(found)]
    for step in nodes:
        step.is_alone = True
    return Backward(upstream, nodes, found, list({id(t): t for t in read if id(t) not in made}.values()))


def _hidden_sources(node: Node) -> Iterator[tf.Tensor]:
    """What the function of a custom gradient reads besides its arguments."""
    results = [given for given, output in zip(node.inputs, node.outputs, strict=True) if output.consumers()]
    seen, pending = set(map(id, node.inputs)), [source for result in results for source in result.op.inputs]
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            yield tensor
            pending += tensor.op.inputs


def through_casts(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor


def layers_before(trace: Trace, tensors: Sequence[tf.Tensor]) -> list[keras.Layer]:
    """The known layers from which the tensors come."""
    wanted = _sources(steps := list(traces.walk(trace.steps)), tensors)
    calls = (step for step in steps if isinstance(step, Inner) and step.steps is None)
    return [call.layer for call in calls if not wanted.isdisjoint(map(id, traces.tensors(call.outputs)))]


def first_readers(trace: Trace, place: int) -> list[keras.Layer]:
    """The layers that get this input as it came."""
    calls = (step for step in traces.walk(trace.steps) if isinstance(step, Inner) and step.reads)
    return [call.layer for call in calls if through_casts(call.reads[0]) is trace.inputs[place]]


def padding_finders(trace: Trace) -> dict[int, Callable[[tf.Tensor], tf.Tensor]]:
    """For each input in which the code itself looks for padding: the function that gives its mask."""
    finders: dict[int, Callable[[tf.Tensor], tf.Tensor]] = {}
    masks = [keras_names.get_mask(x) for x in traces.tensors(trace.outputs) if sequences.marks_padding(x)]
    steps = list(traces.walk(trace.steps))
    for call in (step for step in steps if isinstance(step, Inner)):
        named = tracing.attempt(lambda x: inspect.signature(x.layer.call).bind(*x.args, **x.kwargs), call)
        given: Any = {} if isinstance(named, Exception) else named.arguments | named.kwargs
        masks += traces.tensors([value for name, value in given.items() if name.endswith("mask")])
    nodes = [step for step in steps if isinstance(step, Node)]
    making = _sources(nodes, masks)
    tests = [node for node in nodes if _tests_for_zero(node) and id(node.outputs[0]) in making]
    for place, tensor in enumerate(trace.inputs):
        kinds = {node.type for node in tests if through_casts(node.inputs[0]) is tensor}
        if masker := next(filter(traces.makes_mask, first_readers(trace, place)), None):
            finders[place] = masker.compute_mask
        elif tensor.shape.rank == 2 and (kinds if tensor.dtype.is_integer else "NotEqual" in kinds):
            finders[place] = lambda ids: ids != 0
    return finders


def _tests_for_zero(node: Node) -> bool:
    other = tf.get_static_value(node.inputs[1]) if node.type in ("NotEqual", "Equal", "Greater") else None
    return other is not None and not np.any(other)
