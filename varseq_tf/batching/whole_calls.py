"""Slow ways to run a call as a whole, where its trace is of no use."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.batching import calling, in_python, tracing, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.traces import NeedsSizes
from varseq_tf.batching.tracing import Spec, Trial
from varseq_tf.flat import by_length, sequences
from varseq_tf.flat.aliases import Batch, Function, Nested
from varseq_tf.flat.by_length import STEPS_REMEDY, Output, Recipe

_LENGTHS = (40, 7, 1, 256)  # Traces of a few lengths show which sizes of the outputs vary.


def by_groups(call: Call, function: Function, reason: str) -> Nested:
    """For one of Keras's layers that keeps rows apart. Rows of equal length run together."""
    calling.tell_slow(call, f"once for each length in the batch, because {reason}", "Bucketed batches help.")
    trial = tracing.run(function, _specs(call), call.operation)
    if isinstance(trial, Exception):
        raise trial
    return _run(call, function, _recipe(call, [trial], reason), reason)


def for_each_length(call: Call, function: Function, error: NeedsSizes) -> Nested:
    """For code that needs its number of steps as a Python number. A graph hands each row back to Python."""
    reason = "it needs `x.shape[1]` or the like as a Python number"
    tried = (tracing.run(function, [x.sized(1, n) for x in _specs(call)], call.operation) for n in _LENGTHS)
    trials = [trial for trial in tried if isinstance(trial, Trial)]
    if not trials:
        raise next(iter(error.args), None) or ValueError(f"{call.title} cannot be traced. {STEPS_REMEDY}")
    if targets.current().exporting:
        raise ValueError(f"{call.title} has no export, because {reason}. {STEPS_REMEDY}")
    calling.tell_slow(call, f"in Python, on each row alone, because {reason}", STEPS_REMEDY)
    recipe = _recipe(call, trials, reason)._replace(alone=True)
    if not tf.executing_eagerly():
        if any("Random" in op.type and op.op_def.is_stateful for op in trials[0].graph.get_operations()):
            reason = f"it calls `tf.random`, and {reason}"
            raise ValueError(f"{call.title} cannot run in a graph: {reason}. {STEPS_REMEDY}")
        variables = getattr(call.operation, "variables", [])
        function = functools.partial(in_python.run, function, variables, recipe)
    return _run(call, function, recipe, reason)


def _specs(call: Call) -> list[Spec]:
    return [Spec(tuple(value.shape()), value.dtype) for value in call.values]


def _recipe(call: Call, trials: Sequence[Trial], reason: str) -> Recipe:
    if trials[0].adds_loss or trials[0].changes_state or getattr(call.operation, "stateful", False):
        raise ValueError(
            f"{call.title} must run on a few rows at a time, because {reason}. But it adds a loss or keeps "
            "state, which would happen each time. Move that part into a layer of its own."
        )
    outputs, flat = [], [keras.tree.flatten(trial.outputs) for trial in trials]
    for place, results in enumerate(zip(*flat, strict=True)):
        shape = functools.reduce(tf.TensorShape.most_specific_compatible_shape, (x.shape for x in results))
        declared = tf.TensorShape(call.shapes[place]) if place < len(call.shapes) else tf.TensorShape(None)
        if not shape.rank or shape[0] not in (1, None):
            raise ValueError(f"Expected {call.title} to keep the rows on its first axis, got shape {shape}.")
        sizes = shape.as_list()[1:]
        if declared.rank == shape.rank:  # One trial cannot show what varies, and a loop hides what does not.
            pairs = zip(sizes, declared[1:], strict=True)
            sizes = [given if len(trials) == 1 or given is None else size for size, given in pairs]
        mask = keras_names.get_mask(results[0])
        mask_rank = mask.shape.rank if mask is not None and sequences.marks_padding(results[0]) else 0
        outputs.append(Output(tuple(sizes), results[0].dtype, mask_rank))
    return Recipe(call.operation.name, keras.tree.map_structure(lambda _: 0, trials[0].outputs), outputs)


def _run(call: Call, function: Function, recipe: Recipe, reason: str) -> Nested:
    given, stream = call.values, call.run.rows.stream
    if stream and any(value.is_chunk for value in given):
        stream.refuse(reason)
    batches = [values.to_batch(value) for value in given if not value.shared]
    if not any(value.lengths for value in given):
        return call.results(function(list(map(values.to_batch, given))))

    def on_rows(tensors: list[Batch]) -> Nested:
        remaining = iter(tensors)
        with keras_names.no_warning_of_lost_mask():
            return function([value.data if value.shared else next(remaining) for value in given])

    with_steps = [value for value in given if not value.shared]
    inputs = [by_length.with_lengths(b) if v.lengths else b for b, v in zip(batches, with_steps, strict=True)]
    widths = [shape[1] if len(shape) > 1 else None for shape in call.shapes]
    outputs = call.results(by_length.run(on_rows, inputs, recipe, widths))
    call.run.follow(given, values.leaves(outputs))
    return outputs
