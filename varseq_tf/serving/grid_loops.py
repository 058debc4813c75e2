"""The loops over steps and over groups of rows, for formats whose loops cannot change their shapes."""

from collections.abc import Callable

import tensorflow as tf

from varseq_tf.engines import grouped_attention
from varseq_tf.engines.grouped_attention import Group, Rules, Side
from varseq_tf.flat import grid, request_limits, segments
from varseq_tf.flat.aliases import Shape
from varseq_tf.flat.scan import Loop, Scanned

# (steps done, states, the array that collects the outputs if they are wanted)
_LoopVariables = tuple[tf.Tensor, list[tf.Tensor], list[tf.TensorArray]]


def scan(loop: Loop, values: tf.Tensor, row_splits: tf.Tensor, states: list[tf.Tensor]) -> Scanned:
    """For ONNX, whose loops collect outputs of one shape only: every row takes every step."""
    if grid.is_one_row(row_splits):
        return _one_row(loop, values, states)
    lengths, width = segments.lengths_of(row_splits), grid.width(row_splits)
    padded = grid.pad(loop.project(values), row_splits, width, time_major=True)
    count = tf.cast(width, tf.int32)

    def body(done: tf.Tensor, states: list[tf.Tensor], arrays: list[tf.TensorArray]) -> _LoopVariables:
        time = tf.cast(count - 1 - done if loop.reverse else done, tf.int64)
        outputs, new = loop.step(tf.gather(padded, time), states)
        states = [segments.where_rows(time < lengths, *pair) for pair in zip(new, states, strict=True)]
        return done + 1, states, [array.write(done, outputs) for array in arrays]

    shape = None if loop.output_shape is None else [None, *loop.output_shape]
    outputs, states = _counted(body, count, states, shape)
    if outputs is None:
        return Scanned(None, states)
    # ONNX Runtime turns a gather of a plain range into a slice, and wrongly so if the range counts down.
    outputs = tf.gather(outputs, count - 1 - tf.range(count)) if loop.reverse else outputs
    return Scanned(grid.unpad(outputs, row_splits, time_major=True), states)


def scan_in_turn(loop: Loop, values: tf.Tensor, row_splits: tf.Tensor, states: list[tf.Tensor]) -> Scanned:
    """For LiteRT, where `reset` may cut the one row into many. Those run one after another."""
    if grid.is_one_row(row_splits):
        return _one_row(loop, values, states)
    step, output_shape, reverse, project = loop
    inputs, rows, dtype = project(values), segments.row_ids(row_splits), states[0].dtype
    starts = tf.gather(row_splits[1:] - 1 if reverse else row_splits[:-1], rows) == tf.range(row_splits[-1])
    given = [inputs, starts[:, None], *(tf.gather(own, rows) for own in states)]
    results = [*states, *([] if output_shape is None else [tf.TensorSpec([None, *output_shape], dtype)])]

    def joined(tensors: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat(
            [tf.reshape(tf.cast(t, dtype), [-1, t.shape[1:].num_elements()]) for t in tensors], 1
        )

    def apart(tensor: tf.Tensor, like: list[tf.Tensor]) -> list[tf.Tensor]:
        pieces = zip(tf.split(tensor, [own.shape[1:].num_elements() for own in like], 1), like, strict=True)
        return [tf.cast(tf.reshape(piece, [-1, *own.shape[1:]]), own.dtype) for piece, own in pieces]

    def restarting(both: tf.Tensor, carried: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        own, is_start, *fresh = apart(both, given)
        output, new = step(
            own, [segments.where_rows(is_start, *pair) for pair in zip(fresh, carried, strict=True)]
        )
        return joined([*new, output][: len(results)]), new

    width = sum(own.shape[1:].num_elements() for own in results)
    zeros = [tf.zeros([1, *own.shape[1:]], own.dtype) for own in states]
    found = apart(_one_row(Loop(restarting, [width], reverse), joined(given), zeros).outputs, results)
    has_steps = segments.lengths_of(row_splits) > 0
    finals = [
        segments.where_rows(has_steps, segments.edge_steps(steps, row_splits, last=not reverse), state)
        for steps, state in zip(found, states, strict=False)
    ]
    return Scanned(None if output_shape is None else found[-1], finals)


def _one_row(loop: Loop, values: tf.Tensor, states: list[tf.Tensor]) -> Scanned:
    """For an export of exactly one row: LiteRT converts a loop only if all its shapes are fixed."""
    inputs = loop.project(values)
    count = tf.shape(inputs)[0]

    def body(done: tf.Tensor, states: list[tf.Tensor], arrays: list[tf.TensorArray]) -> _LoopVariables:
        time = count - 1 - done if loop.reverse else done
        outputs, states = loop.step(tf.gather(inputs, [time]), states)
        return done + 1, list(states), [array.write(time, outputs[0]) for array in arrays]

    return _counted(body, count, [tf.reshape(own, [1, *own.shape[1:]]) for own in states], loop.output_shape)


def _counted(
    body: Callable[..., _LoopVariables], count: tf.Tensor, states: list[tf.Tensor], shape: Shape | None
) -> Scanned:
    arrays = [] if shape is None else [tf.TensorArray(states[0].dtype, count, element_shape=shape)]
    _, states, arrays = tf.while_loop(lambda done, *_: done < count, body, (tf.constant(0), states, arrays))
    return Scanned(arrays[0].stack() if arrays else None, states)


def attend(
    queries: Side, keys: Side, rules: Rules, *, with_weights: bool
) -> tuple[tf.Tensor, tf.RaggedTensor | None]:
    """All the rows as one group."""

    def together(tensors: list[tf.Tensor], row_splits: tf.Tensor) -> list[tf.Tensor]:
        """The tensors as `[rows, heads, steps, features]`, and then which steps are real."""
        width = grid.width(row_splits)
        joined = tf.transpose(grid.pad(tf.concat(tensors, 2), row_splits, width), [0, 2, 1, 3])
        return [*tf.split(joined, [own.shape[2] for own in tensors], 3), grid.is_real(row_splits, width)]

    sides = (queries, keys)
    if queries.row_splits is keys.row_splits:
        query, key, value, is_key = together(queries.tensors + keys.tensors, keys.row_splits)
        is_query = is_key
    else:
        (query, is_query), (key, value, is_key) = (together(*side) for side in sides)
    rows = tf.range(tf.size(queries.row_splits, tf.int64) - 1)
    # LiteRT converts a loop only if all its shapes are fixed.
    in_blocks = not with_weights and not grid.is_one_row(queries.row_splits)
    cost = grouped_attention.cost_of_a_pair(queries, keys, rules)
    pairs = tf.cast(tf.size(is_query), tf.float32) * tf.cast(tf.shape(is_key)[1], tf.float32)
    query, key = request_limits.attention([query, key], pairs * cost, in_blocks=in_blocks)
    group = Group(query, key, value, grouped_attention.visible_keys(is_key, rows, keys, rules), rows)
    if in_blocks:
        contexts, weights = grouped_attention.by_blocks(group, rules, cost), None
    else:
        contexts, weights = grouped_attention.at_once(group, rules)
    contexts = grid.unpad(tf.transpose(contexts, [0, 2, 1, 3]), queries.row_splits)
    if not with_weights:
        return contexts, None
    lengths = [segments.lengths_of(side.row_splits) for side in sides]
    return contexts, grouped_attention.tables(
        grouped_attention.real_weights(weights, is_query, is_key), value.shape[1], lengths, rows
    )
