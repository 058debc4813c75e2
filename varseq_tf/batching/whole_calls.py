"""Slow ways to run a call as a whole, where its trace is of no use."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import calling, in_python, reading_sizes, tracing, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.refusing import HiddenShape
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


def for_each_length(call: Call, function: Function, error: NeedsSizes | HiddenShape) -> Nested:
    """For code whose shapes are known only for a given length. A graph hands each row back to Python."""
    reason, remedy = "it needs `x.shape[1]` or the like as a Python number", STEPS_REMEDY
    if isinstance(error, HiddenShape):
        reason, remedy = str(error), "Give its shape with tf.ensure_shape."
    trials = [trial for steps in _LENGTHS if isinstance(trial := _sized(call, function, steps), Trial)]
    if not trials:
        cause = error.args[0] if isinstance(error, NeedsSizes) and error.args else None
        raise cause or ValueError(f"{call.title} cannot be traced, and {reason}. {remedy}")
    if targets.current().exporting:
        raise ValueError(f"{call.title} has no export, because {reason}. {remedy}")
    calling.tell_slow(call, f"in Python, on each row alone, because {reason}", remedy)
    recipe = _recipe(call, trials, reason)._replace(alone=True)
    if not tf.executing_eagerly():
        if any("Random" in op.type and op.op_def.is_stateful for op in trials[0].graph.get_operations()):
            raise ValueError(
                f"{call.title} cannot run in a graph: it calls `tf.random`, and {reason}. {remedy}"
            )
        variables = getattr(call.operation, "variables", [])
        function = functools.partial(in_python.run, function, variables, recipe)
    return _run(call, function, recipe, reason)


def _sized(call: Call, function: Function, steps: int) -> Trial | Exception:
    graph = tensorflow_names.capturing_graph({}, [], reading_sizes.watch)  # so that `len(x)` works
    graph.reader = None
    return tracing.run(function, [spec.sized(1, steps) for spec in _specs(call)], call.operation, graph)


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
        if (shape := declared if shape.rank is None else shape).rank is None:
            raise ValueError(f"{call.title} gives a tensor of unknown rank. Set it with tf.ensure_shape.")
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
    given = call.values
    if any(value.is_chunk for value in given):
        call.run.rows.refuse(reason)
    if not (call.run.is_alone or any(value.lengths for value in given)):
        return call.results(function(list(map(values.to_batch, given))))

    def on_rows(tensors: list[Batch]) -> Nested:
        remaining = iter(tensors)
        with keras_names.no_warning_of_lost_mask():
            return function([value.data if value.shared else next(remaining) for value in given])

    batches = [(values.to_batch(value), value.lengths) for value in given if not value.shared]
    inputs = [by_length.with_lengths(batch) if lengths else batch for batch, lengths in batches]
    widths = [shape[1] if len(shape) > 1 else None for shape in call.shapes]
    outputs = call.results(by_length.run(on_rows, inputs, recipe, widths))
    call.run.follow(given, values.leaves(outputs))
    return outputs
