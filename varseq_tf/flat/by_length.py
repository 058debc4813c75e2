"""Runs any function on rows of equal length together, so that it never sees padding.

Rows of lengths [2, 3, 2] give two calls, on [2, 2, ...] and on [1, 3, ...]. What comes back may have any
shape for each row.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from varseq_tf import targets
from varseq_tf._compat import keras_names
from varseq_tf.flat import checks, segments, sequences
from varseq_tf.flat.aliases import Batch, Function, Nested

STEPS_REMEDY = "Read the number of steps as keras.ops.shape(x)[1]."


class Output(NamedTuple):
    shape: tuple[int | None, ...]  # for one row; None where it varies
    dtype: tf.DType
    mask_rank: int = 0

    @property
    def varying(self) -> int:
        """How many axes there are up to the last that varies."""
        return max((axis + 1 for axis, size in enumerate(self.shape) if size is None), default=0)


class Recipe(NamedTuple):
    """What must be known of the function before a graph's loop can be written."""

    name: str
    structure: Nested  # of the outputs
    outputs: list[Output]
    alone: bool = False  # whether each row is run by itself
    idle: Collection[int] = ()  # the inputs whose steps are no reason to run a row


class Rows(NamedTuple):
    """One block of any shape for each row, flattened and end to end."""

    values: tf.Tensor  # [entries, ...]
    sizes: tf.Tensor  # [rows, axes], int64: the axes that were flattened
    shape: tuple[int | None, ...]  # of one row


@targets.primitive
def run(
    function: Function, inputs: Sequence[Batch], recipe: Recipe, widths: Sequence[int | None] = ()
) -> Nested:
    """Each input is ragged, masked, or has one entry for each row.

    An output with steps comes in the form of the first input that has lengths. If that is padded, `widths`
    may give a fixed width for each output.
    """
    if not any(map(sequences.has_lengths, inputs)):  # Each row is given a step, so that it runs.
        numbers = tf.range(sequences.row_count(inputs[0]) + 1)
        inputs = [*inputs, segments.by_splits(numbers[1:], numbers)]
        return run(lambda tensors: function(tensors[:-1]), inputs, recipe, widths)
    steps = [sequences.outer_steps(x) if sequences.has_lengths(x) else None for x in inputs]
    first = next(own for own in steps if own is not None)
    count = tf.cast(first.rows, tf.int64)
    given: list[Rows] = []
    has_mask = []
    for tensor, own in zip(inputs, steps, strict=True):
        mask = None if own is None else keras_names.get_mask(own.values)
        rows = _whole(tensor) if own is None else _blocks(own.to_ragged(), recipe.name)
        if own is not first:
            rows = rows._replace(sizes=checks.same_rows(rows.sizes, first.rows, recipe.name))
        given.append(rows)
        has_mask.append(mask is not None)
        if own is not None and mask is not None:
            given.append(_blocks(own.to_ragged().with_values(mask), recipe.name))

    def on_group(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(tensors)
        arguments = [
            keras_names.with_mask(next(remaining), next(remaining) if flag else None) for flag in has_mask
        ]
        return with_their_masks(function(arguments), recipe)

    masks = [Output(o.shape[: o.mask_rank - 1], tf.bool) for o in recipe.outputs if o.mask_rank]
    order, counts = _groups(given, count, recipe)
    results = _loop(on_group, given, order, counts, [*recipe.outputs, *masks], recipe)
    joined = [in_input_order(rows, order, count) for rows in results]
    remaining_masks = iter(joined[len(recipe.outputs) :])

    def finish(result: Batch, output: Output, width: int | None) -> Batch:
        tensors = [result, next(remaining_masks)] if output.mask_rank else [result]
        tensors = [first.refit(t, width) if isinstance(t, tf.RaggedTensor) else t for t in tensors]
        return keras_names.with_mask(*tensors) if output.mask_rank else tensors[0]

    finished = map(finish, joined, recipe.outputs, itertools.chain(widths, itertools.repeat(None)))
    return keras.tree.pack_sequence_as(recipe.structure, list(finished))


def with_lengths(sequence: Batch) -> Batch:
    """A dense one, whose steps are all real, gets a mask that says so."""
    if sequences.has_lengths(sequence):
        return sequence
    return keras_names.with_mask(tf.identity(sequence), tf.ones(tf.shape(sequence)[:2], tf.bool))


def with_their_masks(outputs: Nested, recipe: Recipe) -> list[tf.Tensor]:
    """The flat outputs, once their shapes have been checked, and then the masks that the recipe keeps."""
    pairs = list(zip(keras.tree.flatten(outputs), recipe.outputs, strict=True))
    for result, output in pairs:
        if not tf.TensorShape(result.shape)[1:].is_compatible_with(output.shape):
            raise ValueError(
                f"Expected '{recipe.name}' to give each row the shape {output.shape}, as it does when it is "
                f"traced, got {result.shape[1:]}. In a trace, `x.shape[1]` is None. {STEPS_REMEDY}"
            )
    return [own for own, _ in pairs] + [
        keras_names.get_mask(own) for own, output in pairs if output.mask_rank
    ]


def _whole(tensor: tf.Tensor) -> Rows:
    return Rows(tensor, tf.zeros([tf.shape(tensor)[0], 0], tf.int64), tuple(tensor.shape[1:]))


def _blocks(ragged: tf.RaggedTensor, name: str) -> Rows:
    sizes = [tf.cast(ragged.row_lengths(), tf.int64)]
    values, splits = ragged.values, tf.cast(ragged.row_splits, tf.int64)
    while isinstance(values, tf.RaggedTensor):
        lengths = tf.cast(values.row_lengths(), tf.int64)
        size = tf.where(segments.lengths_of(splits) > 0, tf.gather(tf.pad(lengths, [[0, 1]]), splits[:-1]), 0)
        message = (
            f"'{name}' cannot take sequences of sequences. Wrap it in vs.layers.TimeDistributed, which gives "
            "it the inner ones."
        )
        even = tf.reduce_all(lengths == tf.gather(size, segments.row_ids(splits)))
        sizes.append(checks.require(size, even, message))
        values, splits = values.values, tf.gather(tf.cast(values.row_splits, tf.int64), splits)
    return Rows(values, tf.stack(sizes, 1), (None, *ragged.shape[2:]))


def _groups(given: list[Rows], count: tf.Tensor, recipe: Recipe) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows that run, sorted by group, and the number of rows in each group."""
    sizes = [rows.sizes for place, rows in enumerate(given) if place not in recipe.idle]
    entries = [tf.reduce_prod(size, 1) for size in sizes if size.shape[1]]
    live = tf.where(tf.reduce_max(entries, 0) > 0)[:, 0]  # The others give zeros, or no steps.
    if recipe.alone:
        return live, tf.ones_like(live)
    group = tf.zeros_like(live)
    for column in tf.unstack(tf.gather(tf.concat([rows.sizes for rows in given], 1), live), axis=1):
        _, group, counts = tf.unique_with_counts(column * count + group, tf.int64)
    return tf.gather(live, tf.argsort(group, stable=True)), counts


def _loop(
    function: Function,
    given: list[Rows],
    order: tf.Tensor,
    counts: tf.Tensor,
    outputs: list[Output],
    recipe: Recipe,
) -> list[Rows]:
    """The results of the rows in `order`."""
    firsts = tf.gather(order, tf.cumsum(counts, exclusive=True))
    shapes = [tf.gather(rows.sizes, firsts) for rows in given]
    # Split once: a gather inside the loop would have a gradient the size of the batch, for each group.
    # The extra empty piece gives the results their shapes when there is no group.
    pieces = [
        split(_reordered(rows, order), tf.pad(counts * tf.reduce_prod(shape, 1), [[0, 1]]))
        for rows, shape in zip(given, shapes, strict=True)
    ]
    total = tf.size(counts)

    def body(
        index: tf.Tensor, arrays: list[tuple[tf.TensorArray, tf.TensorArray]]
    ) -> tuple[tf.Tensor, list[tuple[tf.TensorArray, tf.TensorArray]]]:
        count, arguments = tf.gather(counts, index), []
        for rows, shape, piece in zip(given, shapes, pieces, strict=True):
            values = piece.read(index)
            full = tf.concat([[count], tf.gather(shape, index), tf.shape(values, tf.int64)[1:]], 0)
            arguments.append(
                tf.ensure_shape(tf.reshape(values, full), [1 if recipe.alone else None, *rows.shape])
            )
        results = map(tf.convert_to_tensor, function(arguments))
        flat = [
            _flattened(result, output, count, recipe.name)
            for result, output in zip(results, outputs, strict=True)
        ]
        return index + 1, _write(arrays, index, flat)

    nothing = [
        (tf.zeros([0, *o.shape[o.varying :]], o.dtype), tf.zeros([0, o.varying], tf.int64)) for o in outputs
    ]
    empty = tf.nest.map_structure(lambda t: array_like(t, total + 1), nothing)
    _, arrays = tf.while_loop(
        lambda index, _: index < total,
        body,
        (tf.constant(0), _write(empty, total, nothing)),
        parallel_iterations=1,
    )
    return [
        Rows(tf.ensure_shape(values.concat(), [None, *o.shape[o.varying :]]), sizes.concat(), o.shape)
        for (values, sizes), o in zip(arrays, outputs, strict=True)
    ]


def array_like(like: tf.Tensor, size: tf.Tensor | int, *, grows: bool = False) -> tf.TensorArray:
    shape = tf.TensorShape([None, *like.shape[1:]])
    return tf.TensorArray(
        like.dtype, size, dynamic_size=grows, infer_shape=False, element_shape=shape, clear_after_read=False
    )


def split(values: tf.Tensor, sizes: tf.Tensor) -> tf.TensorArray:
    return array_like(values, tf.size(sizes)).split(values, sizes)


def _write(arrays: Nested, index: tf.Tensor, tensors: Nested) -> Nested:
    return tf.nest.map_structure(lambda array, tensor: array.write(index, tensor), arrays, tensors)


def _reordered(rows: Rows, order: tf.Tensor) -> tf.Tensor:
    splits = segments.splits_of(tf.reduce_prod(rows.sizes, 1))
    return segments.take(
        rows.values, segments.ranges(tf.gather(splits, order), tf.gather(splits, order + 1))[0]
    )


def _flattened(result: tf.Tensor, output: Output, count: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    shape = tf.shape(result, tf.int64)
    message = (
        f"Expected '{name}' to keep one entry for each of its {{}} rows on the first axis, got shape {{}}. "
        "Make positions and the like inside the layer that adds them to the steps."
    )
    shape = checks.require(shape, (shape[0] == count) | (shape[0] == 1), message, count, shape)
    # A layer may return a single entry for all the rows, such as position vectors. It is broadcast.
    shape = tf.concat([[count], shape[1:]], 0)
    values = tf.reshape(tf.broadcast_to(result, shape), [-1, *output.shape[output.varying :]])
    sizes = tf.tile(shape[None, 1 : 1 + output.varying], [count, 1])
    return values, tf.ensure_shape(sizes, [None, output.varying])


def in_input_order(rows: Rows, order: tf.Tensor, count: tf.Tensor) -> Batch:
    varying = rows.shape[: len(rows.shape) - rows.values.shape.rank + 1]
    if not varying:
        return segments.put(rows.values, order, count)
    entries = tf.reduce_prod(rows.sizes, 1)
    starts = segments.put(tf.cumsum(entries, exclusive=True), order, count)
    result = segments.take(
        rows.values, segments.ranges(starts, starts + segments.put(entries, order, count))[0]
    )
    sizes = segments.put(rows.sizes, order, count)
    levels, blocks = [], tf.ones([count], tf.int64)
    for axis, fixed in enumerate(varying):
        size = sizes[:, axis] if fixed is None else tf.fill([count], tf.constant(fixed, tf.int64))
        levels.append((fixed, tf.gather(size, segments.row_ids(segments.splits_of(blocks)))))
        blocks *= size
    for fixed, lengths in reversed(levels):
        if fixed is None:
            result = segments.by_lengths(result, lengths)
        else:
            result = tf.RaggedTensor.from_uniform_row_length(result, fixed, tf.size(lengths, tf.int64), False)
    return result
