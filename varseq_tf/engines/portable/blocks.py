"""An exported LSTM on `BlockLSTMV2`, one of TensorFlow's own ops, which takes many steps in a call.

It avoids a loop's cost for each step, but multiplies the inputs step by step, and takes no lengths. So:

- A few rows are padded, and take one call.
- Many rows of a narrow layer are sorted longest first, and time is cut into blocks. Each block holds only the
  rows that are still running at its start.
- Many rows of a wide layer take the ordinary loop.
"""

import dataclasses

import keras
import tensorflow as tf

from varseq_tf.engines.job import Cell, Engine, Job, Result, side_by_side
from varseq_tf.engines.portable import cells
from varseq_tf.flat import by_length, segments

_FEW_ROWS = 4
_NARROW = 40_000  # weights, for one direction
# One iteration costs about as much as this many multiplications, so less padding is not worth another.
_TURN = 4_000_000
# The op keeps seven tensors of [steps, rows, units]. This many entries in each bounds its memory.
_MOST_ENTRIES = 2**17


def can_serve(cell: Cell, dtype: str) -> bool:
    usual = (keras.activations.tanh, keras.activations.sigmoid)
    return (
        cell.kind == "lstm" and (cell.activation, cell.recurrent_activation) == usual and dtype == "float32"
    )


def run(job: Job) -> Result:
    def each_direction(function: Engine) -> Result:
        return side_by_side([function(direction) for direction in job.directions()])

    def narrow() -> Result:
        return each_direction(_in_blocks if len(job.weights) == 2 else _in_two_halves)

    is_narrow = (job.values.shape[1] + job.cell.units) * 4 * job.cell.units <= _NARROW
    return tf.cond(
        (tf.size(job.row_splits) <= _FEW_ROWS + 1) & (job.row_splits[-1] > 0),
        lambda: each_direction(_in_one_call),
        narrow if is_narrow else lambda: cells.run(job),
    )


def _block(job: Job, kernel: tf.Tensor, positions: tf.Tensor, states: list[tf.Tensor]) -> list[tf.Tensor]:
    """h and c, `[steps, rows, units]`, after the steps at `positions`."""
    no_peephole = tf.zeros([job.cell.units])
    block = tf.raw_ops.BlockLSTMV2(
        seq_len_max=tf.shape(positions, tf.int64)[0],
        x=tf.gather(job.values, positions),
        h_prev=states[0],
        cs_prev=states[1],
        w=kernel,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=job.weights[0].bias,
    )
    return [block.h, block.cs]


def _kernel(job: Job) -> tf.Tensor:
    return tf.concat([job.weights[0].kernel, job.weights[0].recurrent_kernel], 0)


def _in_one_call(job: Job) -> Result:
    starts, ends = job.row_splits[:-1], job.row_splits[1:]
    lengths = ends - starts
    times = tf.expand_dims(tf.range(tf.reduce_max(lengths)), 1)
    # A row that has ended reads steps of other rows, and its results from them are not used.
    positions = tf.maximum(ends - 1 - times, 0) if job.reverse else tf.minimum(starts + times, ends[-1] - 1)
    history = _block(job, _kernel(job), positions, job.initial_states)
    lasts = tf.stack([tf.maximum(lengths - 1, 0), tf.range(tf.size(lengths, tf.int64))], 1)
    states = [
        tf.raw_ops.Select(condition=lengths > 0, x=tf.gather_nd(own, lasts), y=first)
        for own, first in zip(history, job.initial_states, strict=True)
    ]
    if not job.return_sequences:
        return Result(None, states)
    rows, steps = segments.row_ids(job.row_splits), tf.range(ends[-1])
    when = tf.gather(ends - 1, rows) - steps if job.reverse else steps - tf.gather(starts, rows)
    return Result(tf.gather_nd(history[0], tf.stack([when, rows], 1)), states)


def _in_two_halves(job: Job) -> Result:
    """The op keeps only one core busy, and there is no second direction to run beside it."""
    splits, middle = job.row_splits, (tf.size(job.row_splits) - 1) // 2

    def half(rows: slice, steps: slice, row_splits: tf.Tensor) -> Result:
        own = {"values": job.values[steps], "initial_states": [state[rows] for state in job.initial_states]}
        return _in_blocks(dataclasses.replace(job, row_splits=row_splits, **own))

    first = half(slice(middle), slice(splits[middle]), splits[: middle + 1])
    second = half(slice(middle, None), slice(splits[middle], None), splits[middle:] - splits[middle])
    return tf.nest.map_structure(lambda a, b: a if a is None else tf.concat([a, b], 0), first, second)


def _in_blocks(job: Job) -> Result:
    units, kernel, lengths = job.cell.units, _kernel(job), segments.lengths_of(job.row_splits)
    sorted_lengths, order = tf.math.top_k(lengths, tf.size(lengths))
    firsts = tf.gather(job.row_splits[1:] - 1 if job.reverse else job.row_splits, order)
    longest, free = segments.longest(lengths), max(1, _TURN // kernel.shape.num_elements())

    def body(
        turn: tf.Tensor, start: tf.Tensor, states: list[tf.Tensor], arrays: list[tf.TensorArray]
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], list[tf.TensorArray]]:
        live = tf.reduce_sum(tf.cast(sorted_lengths > start, tf.int64))
        left = sorted_lengths[:live] - start
        # The block ends when a quarter of its rows have ended.
        steps = tf.maximum(left[live * 3 // 4], free // live)
        steps = tf.minimum(tf.minimum(steps, left[0]), _MOST_ENTRIES // units // live + 1)
        times, lasts = tf.expand_dims(tf.range(steps), 1), tf.minimum(left, steps) - 1
        # A row that has ended reads its last step again.
        offsets = start + tf.minimum(times, lasts)
        positions = firsts[:live] - offsets if job.reverse else firsts[:live] + offsets
        history = _block(job, kernel, positions, [state[:live] for state in states])
        flat = [tf.reshape(own, [-1, units]) for own in history]
        ends = lasts * live + tf.range(live)
        states = [
            tf.concat([tf.gather(new, ends), old[live:]], 0) for new, old in zip(flat, states, strict=True)
        ]
        pieces = [flat[0], tf.reshape(tf.where(times <= lasts, positions, -1), [-1])]
        arrays = [array.write(turn, piece) for array, piece in zip(arrays, pieces, strict=False)]
        return turn + 1, start + steps, states, arrays

    nothing = [tf.zeros([0, units]), tf.zeros([0], tf.int64)] if job.return_sequences else []
    arrays = [by_length.array_like(own, 1, grows=True).write(0, own) for own in nothing]
    states = [tf.ensure_shape(tf.gather(state, order), [None, units]) for state in job.initial_states]
    _, _, states, arrays = tf.while_loop(
        lambda _, start, *__: start < longest,
        body,
        (tf.constant(1), tf.constant(0, tf.int64), states, arrays),
        parallel_iterations=1,
    )
    outputs = None
    if arrays:
        pieces, positions = (array.concat() for array in arrays)
        slots = tf.math.unsorted_segment_sum(tf.range(tf.size(positions)), positions, job.row_splits[-1])
        outputs = tf.ensure_shape(tf.gather(pieces, slots), [None, units])
    rank = tf.math.invert_permutation(order)
    return Result(outputs, [tf.gather(state, rank) for state in states])
