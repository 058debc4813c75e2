"""A custom gradient is code for one row too, so its trace is run by the same rules."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.batching import aligning, sizes, values
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length, Rows
from varseq_tf.batching.values import Value

if TYPE_CHECKING:
    from varseq_tf.batching.frames import Frame


def apply(frame: "Frame", node: Node, inputs: list[Value]) -> list[Value]:
    places = [place for place, value in enumerate(inputs) if value.dtype.is_floating]
    if targets.is_inference() or not places:
        return inputs
    read = list(map(frame.get, node.backward.reads))
    # The backward pass may be in another graph, so nothing is left for it to compute and keep.
    for value in (*inputs, *read):
        lengths = value.lengths if value.sizes is None else sizes.lengths_of(value.sizes.flat)
        value.require_whole()
        _ = value.data if value.sizes is None else None, [length.numbers for length in lengths]
    count = frame.run.rows.count if frame.run.rows.like is not None else None

    def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
        if isinstance(node.backward.gradients, Exception):
            raise node.backward.gradients
        run = type(frame.run)(frame.run.known)
        run.rows.count, inner, again = count, frame.beside(run), _Copies(run.rows)
        inner.put(node.backward.reads, list(map(again.value, read)))
        like = list(map(again.value, inputs))
        for place, gradient in zip(places, upstream, strict=True):
            inner.put([node.backward.upstream[place]], [like[place].like(tf.convert_to_tensor(gradient))])
        inner.steps(node.backward.nodes)
        pairs = [(node.backward.gradients[place], like[place]) for place in places]
        return [None if x is None else _fitted(inner.get(x), value) for x, value in pairs]

    forward = tf.custom_gradient(lambda *data: (list(map(tf.identity, data)), backward))
    outputs = list(inputs)
    for place, data in zip(places, forward(*(inputs[place].data for place in places)), strict=True):
        outputs[place] = inputs[place].like(data)
        frame.run.follow([inputs[place]], [outputs[place]])
    return outputs


def _fitted(gradient: Value, like: Value) -> tf.Tensor:
    if like.shared:
        data = gradient.data if gradient.shared else tf.reduce_sum(gradient.data, 0)
        return tf.reshape(data, tf.shape(like.data))
    (_, gradient), dims = aligning.aligned([like, gradient])
    return values.for_each_row(aligning.broadcast(gradient, dims)).data


class _Copies:
    """Values of the forward pass, with new symbols for their lengths."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._lengths = rows, dict[Length, Length]()

    def dim(self, dim: Any) -> Any:
        if isinstance(dim, Length) and dim not in self._lengths:
            self._lengths[dim] = Length(self._rows, lambda: dim.numbers)
            self._lengths[dim].parent = self.dim(dim.parent)
        return self._lengths[dim] if isinstance(dim, Length) else dim

    def value(self, value: Value) -> Value:
        if value.sizes is not None:
            return sizes.with_lengths(value, self.dim, self._rows)
        dims = list(map(self.dim, value.dims))
        return Value(self._rows, dims, value.dtype, value.data, shared=value.shared)
