"""From a Python function for one step, to the source of a program and the tensors that it is given."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import tracing
from varseq_tf.engines.programs import fusion, vectors
from varseq_tf.engines.programs.lowering import Feed, Lowering
from varseq_tf.engines.programs.step_graph import NoProgram, StepGraph
from varseq_tf.engines.programs.vectors import Kind, Port, Step
from varseq_tf.flat.aliases import Shape


class Traced(NamedTuple):
    output: tf.Tensor
    states: list[tf.Tensor]
    masks: Sequence[tf.Tensor] = ()  # random tensors that stay the same for all the steps of a row


# (inputs, states, tensors that are the same for each step of a row) -> one step's results
Function = Callable[[tf.Tensor, list[tf.Tensor], list[tf.Tensor]], Traced]


class Compiled(NamedTuple):
    step: Step
    output_shape: tuple[int, ...]
    graph: StepGraph
    feeds: list[Feed]  # for the ports after those of the function's arguments
    seeds: list[tuple[keras.Variable, tf.Tensor]]

    def inputs(self, steps: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
        """For those ports, in a batch of so many steps and rows. It draws the random numbers."""

        def fed(feed: Feed) -> tf.Tensor:
            if feed.port.kind < Kind.VECTOR:
                drawn = self.graph.draw(feed.tensor, steps if feed.port.kind is Kind.STEPS else rows)
                return tf.cast(tf.reshape(drawn, [-1, feed.port.width]), tf.float32)
            tensor = tf.cast(self.graph.compute(feed.tensor), tf.float32)
            tensor = tf.transpose(tensor) if feed.transposed else tensor
            if feed.copies > 1:
                blocks = tf.eye(feed.copies)[:, None, :, None] * tensor[:, None]
                return tf.reshape(blocks, [feed.port.width, feed.port.columns])
            if feed.rows is None:
                return tensor
            return tf.reshape(tensor, [-1, feed.port.columns])[feed.rows]

        found, seeds = list(map(fed, self.feeds)), [(own, self.graph.compute(new)) for own, new in self.seeds]
        for variable, value in seeds:
            variable.assign(value)
        return found


def compile_step(
    function: Function,
    inputs: Shape,
    states: Sequence[Shape],
    constants: Sequence[Shape] = (),
    *,
    compute_dtype: str = "float32",
) -> Compiled | NoProgram:
    """The shapes are those of one row. It is traced anew each time, since the code may read any variable."""
    result = tracing.attempt(_compiled, function, [inputs, *states, *constants], len(states), compute_dtype)
    if isinstance(result, Exception) and not isinstance(result, NoProgram):
        return NoProgram(f"the cell cannot be traced for any number of rows ({tracing.summary(result)})")
    return result


def _compiled(function: Function, shapes: list[Shape], count: int, compute_dtype: str) -> Compiled:
    graph = StepGraph()
    given = list(map(graph.placeholder, shapes))
    with tracing.Effects() as effects, graph.graph.as_default(), keras_names.own_call_context():
        traced = function(given[0], given[1 : 1 + count], given[1 + count :])
    if effects.losses:
        raise NoProgram("the cell calls add_loss")
    if len(effects.updates) > len(effects.seeds):
        raise NoProgram("the cell assigns to a variable")
    graph.require_no_effects()
    graph.complete_shapes()
    lowering = Lowering(graph, graph.sources(traced.masks), [tf.float32, tf.as_dtype(compute_dtype)])
    kinds = [Kind.STEPS, *[Kind.STATE] * count, *[Kind.ROWS] * (len(given) - count - 1)]
    for kind, tensor in zip(kinds, given, strict=True):
        lowering.add_port(Feed(Port(kind, math.prod(lowering.shape(tensor))), tensor))
    if [lowering.shape(own) for own in traced.states] != [list(own) for own in shapes[1 : 1 + count]]:
        raise NoProgram("the cell changes the shapes of its states")
    output_shape = tuple(lowering.shape(traced.output))
    *results, output = fusion.with_sums_in_products(
        [lowering.value(t) for t in (*traced.states, traced.output)]
    )
    step = Step([feed.port for feed in lowering.feeds], output, results)
    return Compiled(step, output_shape, graph, lowering.feeds[len(given) :], effects.updates)


def with_output_as_state(step: Step) -> tuple[Step, int]:
    """For when only the last output is wanted. The number says which state holds it; it may be a new one."""
    assert step.output is not None
    if step.output in step.states:
        return step._replace(output=None), step.states.index(step.output)
    count = len(step.states)

    def moved(old: vectors.Value, new: vectors.Value) -> vectors.Value:
        is_port = old.op.upper() in Kind.__members__
        return step.ports[i].value(i + 1) if is_port and (i := old.detail[0]) > count else new

    ports = [*step.ports[: 1 + count], Port(Kind.STATE, step.output.size), *step.ports[1 + count :]]
    return Step(ports, None, vectors.rewrite(step.results, moved)), count
