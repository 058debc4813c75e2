"""One loop over the steps of all rows, in which a step touches only the rows still running."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import segments
from varseq_tf.flat.aliases import Shape

# (inputs [n, ...], states [n, ...] each) -> (outputs [n, ...], new states)
Step = Callable[[tf.Tensor, list[tf.Tensor]], tuple[tf.Tensor, list[tf.Tensor]]]


class Loop(NamedTuple):
    step: Step
    output_shape: Shape | None  # of one step of one row. With None, no outputs are collected.
    reverse: bool = False
    project: Callable[[tf.Tensor], tf.Tensor] = lambda values: values  # for all the values, before the loop


class Scanned(NamedTuple):
    outputs: tf.Tensor | None  # [N, ...], each at the position of its input step
    states: list[tf.Tensor]  # [B, ...] each, after each row's last step


@targets.primitive
def scan(loop: Loop, values: tf.Tensor, row_splits: tf.Tensor, states: list[tf.Tensor]) -> Scanned:
    """Applies a step along each row, in time and memory linear in the real steps, backward too.

    The outputs have the dtype of the first state.
    """
    # Shortest first: at each step the rows that have ended split off the front of the states.
    lengths = segments.lengths_of(row_splits)
    order = tf.argsort(lengths, stable=True)
    lengths = tf.gather(lengths, order)
    firsts = tf.gather(row_splits[1:] - 1 if loop.reverse else row_splits, order)
    rows = tf.size(lengths, tf.int64)
    # One iteration of a graph's loop costs more than a small cell. With a gradient, unrolling gains nothing.
    per_turn = 4 if targets.current().exporting else 1
    # Extra steps with no rows fill the last iteration, and give an all-empty batch's results their shapes.
    times = tf.range(((tf.maximum(tf.reduce_max(lengths), 1) - 1) // per_turn + 1) * per_turn)
    ended = tf.searchsorted(lengths, times, side="right", out_type=tf.int64)
    sizes = tf.stack([segments.lengths_of(tf.pad(ended, [[1, 0]])), rows - ended], axis=1)

    def positions(times: tf.Tensor) -> tf.Tensor:
        """Where the live rows' steps lie in `values`, one time after another."""
        slots, splits = segments.ranges(tf.gather(ended, times), rows)
        time = tf.gather(times, segments.row_ids(splits))
        return tf.gather(firsts, slots) + (-time if loop.reverse else time)

    # The loop pops its steps off the end, so they are laid out last first.
    inputs = loop.project(segments.take(values, positions(tf.reverse(times, [0]))))
    run = _eager_loop if tf.executing_eagerly() else functools.partial(_graph_loop, per_turn=per_turn)
    outputs, states = run(loop, inputs, [segments.take(state, order) for state in states], sizes)
    if outputs is not None:
        outputs = segments.take(outputs, tf.math.invert_permutation(positions(times)))
    rank = tf.math.invert_permutation(order)
    return Scanned(outputs, [segments.take(state, rank) for state in states])


def _advance(
    step: Step, inputs: tf.Tensor, states: list[tf.Tensor], size: tf.Tensor
) -> tuple[tf.Tensor, list[tf.Tensor], tuple[tf.Tensor, ...]]:
    ended, live = zip(*(tf.split(state, size, num=2) for state in states), strict=True)
    outputs, states = step(inputs, list(live))
    return outputs, list(states), ended


def _eager_loop(
    loop: Loop, inputs: tf.Tensor, states: list[tf.Tensor], sizes: tf.Tensor
) -> tuple[tf.Tensor | None, list[tf.Tensor]]:
    """Python lists, since an eager tensor list is copied whole at each change."""
    outputs, finals = [], []
    sizes = sizes.numpy()
    for step_inputs, size in zip(tf.split(inputs, sizes[::-1, 1])[::-1], sizes, strict=True):
        output, states, ended = _advance(loop.step, step_inputs, states, size)
        finals.append(ended)
        if loop.output_shape is not None:
            outputs.append(output)
    states = [tf.concat(pieces, 0) for pieces in zip(*finals, states, strict=True)]
    return (tf.concat(outputs, 0) if outputs else None), states


def _graph_loop(
    loop: Loop, inputs: tf.Tensor, states: list[tf.Tensor], sizes: tf.Tensor, per_turn: int
) -> tuple[tf.Tensor | None, list[tf.Tensor]]:
    """Pops and pushes only: reading a tensor list by index has a gradient as long as the list."""
    specs = [tf.TensorSpec([None, *state.shape[1:]], state.dtype) for state in states]
    if loop.output_shape is not None:
        specs.append(tf.TensorSpec([None, *loop.output_shape], states[0].dtype))
    input_spec = tf.TensorSpec([None, *inputs.shape[1:]], inputs.dtype)

    def body(
        turn: tf.Tensor, pending: tf.Tensor, states: list[tf.Tensor], lists: list[tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], list[tf.Tensor]]:
        for size in tf.unstack(tf.gather(turns, turn)):
            pending, step_inputs = tf.raw_ops.TensorListPopBack(
                input_handle=pending, element_shape=_shape(input_spec), element_dtype=inputs.dtype
            )
            step_inputs.set_shape(input_spec.shape)
            outputs, states, ended = _advance(loop.step, step_inputs, states, size)
            lists = list(map(_push, lists, [*ended, outputs]))
        return turn + 1, pending, states, lists

    turns = tf.reshape(sizes, [-1, per_turn, 2])
    pending = tf.raw_ops.TensorListSplit(
        tensor=inputs, element_shape=_shape(input_spec), lengths=tf.reverse(sizes[:, 1], [0])
    )
    lists = [
        tf.raw_ops.EmptyTensorList(element_shape=_shape(spec), max_num_elements=-1, element_dtype=spec.dtype)
        for spec in specs
    ]
    scalar, count = tf.TensorShape([]), tf.shape(turns)[0]
    _, _, states, lists = tf.while_loop(
        lambda turn, *_: turn < count,
        body,
        (tf.constant(0), pending, states, lists),
        (scalar, scalar, [spec.shape for spec in specs[: len(states)]], [scalar] * len(lists)),
        parallel_iterations=1,
    )
    lists[: len(states)] = map(_push, lists, states)
    results = list(map(_concat, lists, specs))
    return (None if loop.output_shape is None else results.pop()), results


def _shape(spec: tf.TensorSpec) -> list[int]:
    return [-1 if size is None else size for size in spec.shape]


def _push(handle: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=tensor)


def _concat(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    tensor, _ = tf.raw_ops.TensorListConcatV2(
        input_handle=handle,
        element_shape=_shape(spec),
        leading_dims=tf.zeros([0], tf.int64),
        element_dtype=spec.dtype,
    )
    tensor.set_shape(spec.shape)
    return tensor
