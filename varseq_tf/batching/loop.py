"""Runs operations that have no rule on each row alone. This is what every rule must equal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.batching import calling, sizes, traces, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import HiddenShape
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import by_length, segments
from varseq_tf.flat.aliases import Batch

if TYPE_CHECKING:
    from varseq_tf.batching.frames import Frame

_REMEDY = (
    "Write that part with other operations. A layer can also be a vs.layers.SequenceLayer, which gets all "
    "the real steps in one call."
)
_RAGGED_REMEDY = "If it keeps the rows of a RaggedTensor apart, set `takes_ragged = True` in its class."


def run(frame: "Frame", call: Call, nodes: Sequence[Node]) -> None:
    """Gives the frame the results of the nodes."""
    rows, made = frame.run.rows, {id(tensor) for node in nodes for tensor in node.outputs}
    sources = list({id(x): x for node in nodes for x in node.reads if id(x) not in made}.values())
    given = [sizes.as_numbers(frame.get(tensor)) for tensor in sources]
    reason = f"this use of TensorFlow's {nodes[0].type} cannot be batched for rows of different lengths"
    if rows.stream and any(value.is_chunk for value in given):
        rows.stream.title = call.title
        rows.stream.refuse(reason)
    reason, remedy = ("it needs ragged input", _RAGGED_REMEDY) if frame.trace.is_ragged else (reason, _REMEDY)
    calling.tell_slow(call, f"on each row alone, because {reason}", remedy)

    others = (step for step in traces.walk(frame.trace.steps) if isinstance(step, Node) and step not in nodes)
    read = frame.trace.kept | {id(tensor) for node in others for tensor in node.inputs}
    results = [tensor for node in nodes for tensor in node.outputs if id(tensor) in read]
    batched = [value for value in given if not value.shared]
    whole = [value.data if value.shared else None for value in given]
    inputs = [*map(_nested, batched), tf.range(rows.count)]

    def one_row(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        run, remaining = type(frame.run)(frame.run.known), iter(tensors)
        inner = frame.beside(run)
        for tensor, value, data in zip(sources, given, whole, strict=True):
            if value.shared and value.sizes is not None:  # Shape inference needs to see axes and the like.
                inner.put([tensor], [sizes.with_lengths(value, lambda length: length, run.rows)])
            else:
                data = _alone(value, next(remaining)) if data is None else data
                data = _with_known_sizes(frame.get(tensor), data)
                inner.put([tensor], [values.shared(run.rows, data)])
        run.row = next(remaining)[0]
        inner.steps(nodes)
        return [inner.get(tensor).data for tensor in results]

    with tensorflow_names.scratch_graph(), keras_names.inferring_shapes():
        trial = one_row([tf.compat.v1.placeholder(x.dtype, [1, *x.shape[1:]]) for x in inputs])
    hiding = _hiding_rows(frame, sources, nodes)
    dims = [_dims(x.shape, tensor, id(tensor) in hiding) for x, tensor in zip(trial, results, strict=True)]

    def flattened(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Each result as `[1, entries, fixed sizes]`, and then its shape."""
        found = []
        for tensor, sized in zip(one_row(tensors), dims, strict=True):
            tensor = tf.ensure_shape(tensor, [1 if dim is ROW else dim for dim in sized])
            order = sorted(range(len(sized)), key=lambda axis: sized[axis] is not None)
            fixed = [dim for dim in sized if isinstance(dim, int)]
            data = tf.reshape(tf.transpose(tensor, order), [1, -1, *fixed] if None in sized else [1, *fixed])
            found += [data, tf.shape(tensor, tf.int64)[None]]
        return found

    outputs = []
    for tensor, sized in zip(results, dims, strict=True):
        shape = (*[None] * (None in sized), *(dim for dim in sized if isinstance(dim, int)))
        outputs += [by_length.Output(shape, tensor.dtype), by_length.Output((len(sized),), tf.int64)]
    # A row with no steps stays out, even if a range such as `arange(maximum(steps, 1))` has some.
    has_steps = any(value.lengths and not value.ramp for value in batched)
    idle = [place for place, value in enumerate(batched) if has_steps and value.ramp]
    recipe = by_length.Recipe(call.operation.name, [0] * len(outputs), outputs, alone=True, idle=idle)
    found = by_length.run(flattened, inputs, recipe)
    like = next((length for value in batched for length in value.lengths if not length.parent), None)
    for length in {length for value in batched for length in value.lengths[:1]}:
        rows.pooled[length] = lambda length=length: length.lengths  # type: ignore[misc]
    for tensor, sized, data, shape in zip(results, dims, found[::2], found[1::2], strict=True):
        new = [
            Length(rows, lambda shape=shape, axis=axis: shape[:, axis], like) if dim is None else dim  # type: ignore[misc]
            for axis, dim in enumerate(sized)
        ]
        frame.put([tensor], [value := Value(rows, new, tensor.dtype, data.values if None in sized else data)])
        frame.run.follow(given, [value])


def _nested(value: Value) -> Batch:
    batch = value.data
    for count in range(len(value.lengths), 0, -1):
        batch = segments.by_splits(batch, values.lead_of(value.lengths[:count]).splits)
    return batch


def _alone(value: Value, tensor: tf.Tensor) -> tf.Tensor:
    """From `[1, steps, ..., fixed sizes]` to the axes that the code expects."""
    order = value.step_axes + [axis for axis in range(len(value.dims)) if axis not in value.step_axes]
    steps = (tf.shape(tensor)[1 + side] for side in range(len(value.lengths)))
    others = [1 if dim is ROW else dim for dim in value.dims if dim not in value.lengths]
    tensor = tf.reshape(tensor, [*steps, *others])
    return tensor if order == sorted(order) else tf.transpose(tensor, np.argsort(order).tolist())


def _with_known_sizes(value: Value, data: tf.Tensor) -> tf.Tensor:
    """Shape inference finds the constants in a shape that was stacked."""
    if value.sizes is None or value.sizes.ndim != 1:
        return data
    entries = [data[n] if sizes.lengths_of([x]) else sizes.number_of(x) for n, x in enumerate(value.sizes)]
    return tf.stack([tf.cast(entry, data.dtype) for entry in entries])


def _hiding_rows(frame: "Frame", sources: list[tf.Tensor], nodes: Sequence[Node]) -> set[int]:
    """The tensors that may have the rows first, though a branch, a loop or ragged code has lost that size."""
    if not (frame.trace.is_ragged or any(node.has_functions for node in nodes)):
        return set()
    found: set[int] = set()
    for tensor, value in zip(sources, map(frame.get, sources), strict=True):
        counts_rows = value.sizes is not None and any(getattr(x, "has_rows", False) for x in value.sizes.flat)
        has_rows = ROW in value.dims or (value.dims[:1] == (1,) and not value.shared)
        if frame.trace.is_ragged or counts_rows or has_rows:
            found.add(id(tensor))
    for node in nodes:
        if not found.isdisjoint(map(id, node.reads)):
            found.update(map(id, node.outputs))
    return found


def _dims(shape: tf.TensorShape, traced: tf.Tensor, hides_rows: bool) -> list[object]:
    """None for an axis whose size varies."""
    shape = shape.merge_with(traced.shape) if shape.is_compatible_with(traced.shape) else shape
    if shape.rank is None or traced.dtype in (tf.variant, tf.resource):
        raise HiddenShape(f"the result of its {traced.op.type} has no known number of axes")
    dims: list[object] = list(shape.as_list())
    may_be_rows = dims[:1] == [1] or (dims[:1] == [None] and (hides_rows or None in dims[1:]))
    if may_be_rows and (traced.shape.rank is None or traced.shape[0] is None):
        dims[0] = ROW
    if dims.count(None) > 2:
        raise HiddenShape(f"its {traced.op.type} gives the shape {shape}, in which over two sizes vary")
    return dims
