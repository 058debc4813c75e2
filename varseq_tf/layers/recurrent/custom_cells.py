"""Runs any Keras cell on the portable loop."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.layers.recurrent.passes import Pass
from varseq_tf.ops import segments
from varseq_tf.ops.aliases import Nested, Shape
from varseq_tf.ops.scan import scan
from varseq_tf.ops.sequences import Sequences


def run(
    layers: Sequence[keras.Layer], steps: Sequences, initial_states: Sequence[Nested], training: bool
) -> Pass:
    (layer,), (states,) = layers, initial_states
    layer.choose_engine()  # It raises if an engine was named that cannot run this cell.
    cell, reverse = layer.cell, layer.go_backwards
    values, row_splits = tf.cast(steps.values, layer.compute_dtype), steps.row_splits
    flat_states = keras.tree.flatten(states)
    rows = tf.size(row_splits) - 1
    ones = tf.ones(tf.concat([[rows], tf.shape(values)[1:]], 0), values.dtype)
    dropout_cells, masks = _draw_dropout(cell, segments.with_shape(ones, [None, *values.shape[1:]]), states)
    drawn = [mask for mask in tf.nest.flatten(masks) if mask is not None] if training else []
    arguments = {"training": training} if keras_names.takes(cell, "training") else {}
    output_shape = output_shape_of(cell, values.shape[1:], flat_states[0].shape[1:])

    def step(inputs: tf.Tensor, carried: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if inputs.shape[0] == 0:
            # Keras 3.15's `add` fails on no rows. The cell must run even so, for its gradients to be zeros.
            outputs, carried = step(_one_row(inputs), list(map(_one_row, carried)))
            return outputs[:0], [state[:0] for state in carried]
        # The masks are carried as states, so that they shrink with the rows still running.
        live_states, live_masks = carried[: len(flat_states)], carried[len(flat_states) :]
        remaining = iter(live_masks)
        for owner, pair in zip(dropout_cells, masks, strict=True):
            pair = tf.nest.map_structure(lambda m: m if m is None else next(remaining, m), pair)
            keras_names.set_dropout_masks(owner, pair)
        outputs, new = cell(inputs, keras.tree.pack_sequence_as(states, live_states), **arguments)
        new = [tf.cast(n, old.dtype) for n, old in zip(keras.tree.flatten(new), live_states, strict=True)]
        return tf.cast(outputs, flat_states[0].dtype), new + live_masks

    try:
        outputs, finals = scan(
            step, values, row_splits, flat_states + drawn, output_shape=output_shape, reverse=reverse
        )
    finally:
        for owner in dropout_cells:
            keras_names.set_dropout_masks(owner, (None, None))
    last = segments.edge_steps(outputs, row_splits, last=not reverse)
    # An empty row's output is the state that the cell emits, if it has one of the output's shape.
    emitted = keras.tree.flatten(states[-1] if _is_stack(cell) else states)[0]
    if emitted.shape[1:] == last.shape[1:]:
        last = segments.where_rows(steps.lengths > 0, last, tf.cast(emitted, last.dtype))
    return Pass(outputs, last, [keras.tree.pack_sequence_as(states, finals[: len(flat_states)])])


def emitted_state(cell: keras.Layer, inputs: tf.TensorSpec, states: Nested) -> int | None:
    """Which of the flat states the cell also returns as its output, if any. One trial step shows it."""
    found: list[int] = []

    def step(inputs: tf.Tensor, *flat_states: tf.Tensor) -> None:
        outputs, new = cell(inputs, keras.tree.pack_sequence_as(states, flat_states))
        found.extend(index for index, state in enumerate(keras.tree.flatten(new)) if state is outputs)

    specs = [tf.TensorSpec([None, *state.shape[1:]], state.dtype) for state in keras.tree.flatten(states)]
    with keras.StatelessScope():
        tf.function(step, autograph=False).get_concrete_function(inputs, *specs)
    return found[0] if found else None


def output_shape_of(cell: keras.Layer, input_shape: Shape, state_shape: Shape) -> tuple[int | None, ...]:
    """The shape of one step of one row. A convolutional cell declares only its channels."""
    size = getattr(cell, "output_size", None) or state_shape[-1]
    return (*state_shape[:-1], size) if len(input_shape) > 1 else (size,)


def _one_row(empty: tf.Tensor) -> tf.Tensor:
    return tf.concat([empty, tf.ones([1, *empty.shape[1:]], empty.dtype)], 0)


def _is_stack(cell: keras.Layer) -> bool:
    return isinstance(cell, keras.layers.StackedRNNCells)


def _draw_dropout(
    cell: keras.Layer, ones: tf.Tensor, states: Nested
) -> tuple[list[keras.Layer], list[Nested]]:
    """The cells that use Keras's dropout, and for each its input and recurrent masks for all rows."""
    if _is_stack(cell):
        cells, masks = [], []
        for inner, inner_states in zip(cell.cells, states, strict=True):
            inner_cells, inner_masks = _draw_dropout(inner, ones, inner_states)
            cells += inner_cells
            masks += inner_masks
            shape = output_shape_of(inner, ones.shape[1:], keras.tree.flatten(inner_states)[0].shape[1:])
            ones = tf.ones([tf.shape(ones)[0], *shape], ones.dtype)
        return cells, masks
    if not hasattr(cell, "get_recurrent_dropout_mask"):
        return [], []
    pair = [cell.get_dropout_mask(ones), cell.get_recurrent_dropout_mask(keras.tree.flatten(states)[0])]
    return [cell], [[list(mask) if isinstance(mask, list) else mask for mask in pair]]
