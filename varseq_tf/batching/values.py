"""What a tensor of one row's code stands for in a batch.

A tensor `[1, steps, 4]` has the `dims` `(ROW, length, 4)`, and its `data` is `[all steps, 4]`. The data
has only the axes of fixed size, after a first one. That has an entry for each row, for each step, or for each
pair of steps. A `shared` value, such as a weight, is the same for all rows, and lacks that first axis.
"""

import copy
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching import patterns
from varseq_tf.batching.lengths import Form, Given, Length, Rows
from varseq_tf.batching.refusing import need
from varseq_tf.flat import segments, sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape

if TYPE_CHECKING:
    from varseq_tf.batching.rules.attention_tables import Scores


class Row(enum.Enum):
    """The axis of the rows, which has size 1 for a row alone."""

    ROW = "rows"


ROW = Row.ROW
Dim: TypeAlias = int | Row | Length
Data: TypeAlias = tf.Tensor | Callable[[], tf.Tensor]


class Value:
    """Data that is given as a function is computed only if it is read."""

    batch: Any = None  # the tensor as layers take it, once there is one
    sizes: np.ndarray | None = None  # of a shape and the like: whole numbers and `Size`s
    cases: patterns.Cases | None = None
    ramp: patterns.Ramp | None = None
    scores: "Scores | None" = None
    terms: "tuple[Value, ...]" = ()  # of a table that is the sum of a mask and a bias
    unmasked: "Value | None" = None  # with the steps that its own mask leaves out
    maker: keras.Operation | None = None  # the known layer that arranged its features
    origins: frozenset[int] = frozenset()  # the model's inputs that it follows, if it has no steps
    penalty: tuple[str, Length | None] | None = None  # of a chunk's steps: a "sum", a "mean" or "other"
    is_late: bool = False  # In a stream it is what the row would give if it ended here.

    def __init__(
        self, rows: Rows, dims: Sequence[Any], dtype: tf.DType, data: Data, *, shared: bool = False
    ) -> None:
        self.rows, self.dims, self.dtype, self._data, self.shared = rows, tuple(dims), dtype, data, shared
        self.lengths = lengths_in(self.dims)

    @property
    def data(self) -> tf.Tensor:
        if callable(self._data):
            self._data = self._data()
        return self._data

    @property
    def fixed(self) -> list[int]:
        """The sizes of the data, after its first axis."""
        return fixed(self.dims)

    @property
    def step_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if isinstance(dim, Length)]

    @property
    def lead(self) -> Length:
        return lead_of(self.lengths)

    @property
    def constant(self) -> Any:
        """The one number that it holds everywhere, if that is known."""
        return self.cases.table[()] if self.cases and not self.cases.questions else None

    @property
    def is_chunk(self) -> bool:
        return any(length.is_chunk for length in self.lengths)

    @property
    def is_dense(self) -> bool:
        """Whether Keras would hold it as it is: shared, or one entry for each row and no steps."""
        return self.shared or (not self.lengths and self.dims[:1] == (ROW,) and ROW not in self.dims[1:])

    def require_whole(self) -> None:
        """Refuses the table of a stream, which is `stored` in another way."""
        if is_table(self.lengths):
            lead_of(self.lengths)

    def shape(self, size: int | None = None) -> list[int | None]:
        """With that in place of the rows and the steps."""
        return [dim if is_fixed(dim) else size for dim in self.dims]

    def axis(self, axis: int) -> int:
        """Where an axis of fixed size lies in the data."""
        need(is_fixed(self.dims[axis]))
        return len(fixed(self.dims[: axis % len(self.dims)])) + (not self.shared)

    def with_dim(self, axis: int, *new: Any) -> list[Any]:
        """Its `dims`, with one, several or none in place of that."""
        return [*self.dims[:axis], *new, *self.dims[axis + 1 :]]

    def like(self, data: Data, dims: Sequence[Dim] | None = None, dtype: tf.DType | None = None) -> "Value":
        """Of the same rows, and of the same steps unless `dims` has others."""
        dims = self.dims if dims is None else dims
        dtype = (dtype or self.dtype) if callable(data) else data.dtype
        is_shared = self.shared and all(map(is_fixed, dims))
        return Value(self.rows, dims, dtype, data, shared=is_shared)

    def same_numbers(self, data: Data, dims: Sequence[Dim], sides: Sequence[int] = (0, 1)) -> "Value":
        """As `like`, where its numbers were only rearranged or repeated, so that its patterns still hold."""
        new = self.like(data, dims)
        cases = self.flag() if self.cases is None else self.cases
        new.cases, new.ramp = cases and cases.moved(sides), self.ramp and self.ramp.moved(sides)
        return new

    def flag(self) -> patterns.Cases | None:
        if self.dtype != tf.bool or len(self.lengths) != 1 or math.prod(self.fixed) != 1:
            return None
        return patterns.Cases((patterns.Flag(self, 0),), np.array([False, True]))


def is_fixed(dim: object) -> bool:
    return not isinstance(dim, Row | Length)


def fixed(dims: Sequence[Any]) -> list[int]:
    return list(filter(is_fixed, dims))


def lengths_in(dims: Sequence[Any]) -> list[Length]:
    return [dim for dim in dims if isinstance(dim, Length)]


def lead_of(lengths: Sequence[Length]) -> Length:
    """The steps that the first axis of the data runs through."""
    check_nesting(lengths)
    return lengths[1].under(lengths[0]) if is_table(lengths) else lengths[-1]


def check_nesting(lengths: Sequence[Length]) -> None:
    """A value has a table of steps against steps, or steps within steps, but no more."""
    parents = [length.parent for length in lengths]
    need(parents in ([None, None], [None, *lengths][:-1]))


def is_table(lengths: Sequence[Length]) -> bool:
    return len(lengths) == 2 and lengths[1].parent is None


def stored(lengths: Sequence[Length]) -> list[Length]:
    """In a stream, a table has the chunk against all the steps so far.

    That serves operations on single entries, and causal attention. Others ask for its `lead`, which refuses.
    """
    is_growing = is_table(lengths) and lengths[0].is_chunk and lengths[1].is_chunk
    return [lengths[0], lengths[1].so_far] if is_growing else list(lengths)


def entries(rows: Rows, lengths: Sequence[Length]) -> tf.Tensor:
    """The size of the data's first axis."""
    return lead_of(stored(lengths)).total if lengths else rows.count


def leaves(structure: Nested) -> list[Value]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, Value)]


def shared(rows: Rows, tensor: Any) -> Value:
    """Also for what the rules cannot take apart, such as a sparse tensor."""
    is_plain = isinstance(tensor, tf.Tensor) and tensor.shape.rank is not None
    dims = tensor.shape.as_list() if is_plain else [None]
    value = Value(rows, dims, getattr(tensor, "dtype", None), lambda: tensor, shared=True)
    value.batch = tensor
    return value


def from_batch(rows: Rows, batch: Any, shape: Shape, like: Length | None = None) -> Value:
    """`shape` has None for the rows, and for any steps of a dense tensor. `like` is its length, if known."""
    if not isinstance(batch, Batch) or not (actual := batch.shape).rank:  # A ragged shape is slow to read.
        return shared(rows, batch)
    shape = list(shape) if len(shape) == actual.rank else [None, *actual[1:]]
    has_lengths = sequences.has_lengths(batch)
    if has_lengths:
        depth = sequences.depth(batch)
    elif shape[0] is not None and not (shape[0] == 1 and None in shape):
        return shared(rows, batch)
    else:
        pairs = enumerate(zip(shape, actual, strict=True))
        depth = max(axis for axis, sizes in pairs if None in sizes) if None in shape else 0
    rows.like = batch if rows.like is None else rows.like
    if not has_lengths and depth > 1:
        return _from_dense(rows, batch, shape)

    mask = keras_names.get_mask(batch)  # A later layer may take it off the tensor.
    is_ragged = isinstance(batch, tf.RaggedTensor)

    @functools.cache
    def level(number: int) -> sequences.Sequences:
        if number:
            return sequences.outer_steps(level(number - 1).values)
        return sequences.outer_steps(batch, mask)

    lengths: list[Length] = []
    for number in range(depth):
        is_masked, parent = mask is not None and number < mask.shape.rank - 1, lengths[-1] if number else None
        form = Form(is_ragged, is_masked, functools.partial(level, number))
        make = functools.partial(Given, rows, form, parent, None if is_ragged else shape[number + 1])
        is_known = not number and (depth == 1 or batch.shape[1] is None)
        length = like if like and is_known else rows.length_of(batch, number, make)
        lengths.append(length if length.parent is parent else make())
    rows.first = rows.first or next(iter(lengths), None)
    data = (lambda: level(depth - 1).values) if depth else batch
    value = Value(rows, (ROW, *lengths, *actual[depth + 1 :]), batch.dtype, data)
    value.batch = batch
    return value


def _from_dense(rows: Rows, batch: tf.Tensor, shape: Shape) -> Value:
    """A dense tensor whose steps lie on a later axis, or on several."""
    axes = [axis for axis in range(1, len(shape)) if None in (shape[axis], batch.shape[axis])]
    others = [axis for axis in range(1, len(shape)) if axis not in axes]
    dims: list[Any] = [ROW, *batch.shape[1:]]

    @functools.cache
    def steps(axis: int) -> sequences.Sequences:
        return sequences.from_input(tf.zeros(tf.gather(tf.shape(batch), [0, axis])))

    for axis in axes:
        dims[axis] = Given(rows, Form(False, False, functools.partial(steps, axis)), None, None)
    order, sizes = [0, *axes, *others], [-1, *fixed(dims)]
    value = Value(rows, dims, batch.dtype, lambda: tf.reshape(tf.transpose(batch, order), sizes))
    value.batch = batch
    return value


def as_steps(value: Value) -> Value:
    """A dense tensor whose second axis has a fixed size, taken for steps."""
    has_rows = len(value.dims) > 1 and value.dims[0] is ROW
    if value.lengths or not has_rows or not isinstance(value.batch, tf.Tensor):
        return value
    new = from_batch(value.rows, value.batch, [None, None, *value.dims[2:]])
    new.lengths[0].width, new.lengths[0].moved, new.lengths[0].origins = value.dims[1], False, value.origins
    return new


def is_batch(value: Value) -> bool:
    """Whether it has a form that layers take: rows first."""
    return value.batch is not None or value.shared or value.dims[:1] in ((ROW,), (1,))


def to_batch(value: Any) -> Any:
    """Ragged or padded, as the input was. Anything but a `Value` is returned as it is."""
    if not isinstance(value, Value):
        return value
    if value.batch is None and not value.shared:
        if not is_batch(value):
            shape = tuple(x if is_fixed(x) else "rows" if x is ROW else "steps" for x in value.dims)
            raise ValueError(
                f"Expected '{value.rows.name}' to keep one entry for each row on its first axis, got the "
                f"shape {shape} for one row. Name the axes that you mean, and leave axis 0 as it is."
            )
        value.batch = _laid_out(reshaped(value, [ROW, *(1 if dim is ROW else dim for dim in value.dims[1:])]))
    return value.data if value.batch is None else value.batch


def _laid_out(value: Value) -> Batch:
    if not value.lengths:
        return value.data
    if list(value.dims[1 : 1 + len(value.lengths)]) != value.lengths or is_table(value.lengths):
        return _blocks(value)
    batch = value.data
    for length in reversed(value.lengths):
        batch = length.restore(batch)
    for level, length in enumerate(value.lengths):
        value.rows.length_of(batch, level, lambda length=length: length)  # type: ignore[misc]
    return batch


def _blocks(value: Value) -> Batch:
    """For steps that lie after an axis of fixed size, or against other steps: ragged down to the last."""
    need(all(length.parent is None for length in value.lengths))
    value.require_whole()
    rows, last = value.rows, value.step_axes[-1]
    outer, inner = value.dims[1 : last + 1], value.dims[last + 1 :]
    owners, levels = tf.range(rows.count), []
    step = feature = tf.zeros_like(owners)
    for dim in outer:
        counts = tf.gather(dim.lengths, owners) if isinstance(dim, Length) else tf.zeros_like(owners) + dim
        times, splits = segments.times(counts)
        ids = segments.row_ids(splits)
        owners, step, feature, size = (tf.gather(x, ids) for x in (owners, step, feature, counts))
        if isinstance(dim, Length):
            step = step * size + times
        else:
            feature = feature * size + times
        levels.append((dim, splits))
    starts = segments.splits_of(functools.reduce(tf.multiply, [length.lengths for length in value.lengths]))
    places = (tf.gather(starts, owners) + step) * math.prod(fixed(outer)) + feature
    batch = segments.take(tf.reshape(value.data, [-1, *inner]), places)
    is_dense = not any(length.is_masked or length.is_ragged for length in value.lengths)
    if is_dense and isinstance(rows.like, tf.Tensor) and rows.like.shape[0] == 1:
        return tf.reshape(batch, [1, *(d.lengths[0] if isinstance(d, Length) else d for d in outer), *inner])
    for dim, splits in reversed(levels):
        if isinstance(dim, Length):
            batch = segments.by_splits(batch, splits)
        else:
            batch = tf.RaggedTensor.from_uniform_row_length(batch, dim, tf.size(splits, tf.int64) - 1, False)
    return batch


def shape_data(data: tf.Tensor, sizes: Sequence[Any], *, has_lead: bool = True) -> tf.Tensor:
    """The data with these fixed sizes."""
    if data.shape.as_list()[has_lead:] == list(sizes):
        return data
    lead = [-1 if 0 not in sizes else tf.shape(data)[0]] if has_lead else []
    return tf.reshape(data, [*lead, *sizes])


def now_or_later(value: Value, function: Callable[[], tf.Tensor]) -> Data:
    """Tables and patterns are often only a step on the way to attention, which does without them."""
    return function if callable(value._data) and (value.batch is None or value.shared) else function()


def reshaped(value: Value, dims: Sequence[Dim]) -> Value:
    """With the same steps, and the same order of the fixed axes' entries."""
    if (dims := tuple(dims)) == value.dims:
        return value
    if value.shared and ROW in dims:
        value = for_each_row(value)
    data = now_or_later(value, lambda: shape_data(value.data, fixed(dims), has_lead=not value.shared))
    new = value.same_numbers(data, dims)
    new.scores = value.scores
    new.unmasked = value.unmasked and reshaped(value.unmasked, with_lengths(dims, value.unmasked.lengths))
    return new


def with_lengths(dims: Sequence[Dim], lengths: Sequence[Length]) -> list[Dim]:
    remaining = iter(lengths)
    return [next(remaining) if isinstance(dim, Length) else dim for dim in dims]


def for_each_row(value: Value) -> Value:
    if not value.shared:
        return value
    need(None not in value.dims)
    new = copy.copy(value)
    new.shared, new.batch, new.sizes = False, None, None
    new._data = lambda: segments.take(tf.expand_dims(value.data, 0), tf.zeros([value.rows.count], tf.int64))
    return new


def all_or_none_shared(given: list[Value]) -> list[Value]:
    return given if all(value.shared for value in given) else list(map(for_each_row, given))


def transposed(value: Value, order: Sequence[int]) -> Value:
    dims = [value.dims[axis] for axis in order]
    axes = [value.axis(axis) for axis in order if is_fixed(value.dims[axis])]
    wide = [axis for axis in axes if value.fixed[axis - (not value.shared)] != 1]
    steps = [axis for axis in order if isinstance(value.dims[axis], Length)]
    swaps = steps != sorted(steps)
    if not swaps and wide == sorted(wide):
        return reshaped(value, dims)
    need(not swaps or is_table(value.lengths))

    def data() -> tf.Tensor:
        result = value.data
        if swaps:
            first, second = value.lengths
            inner = first.under(second)
            starts = tf.gather(second.under(first).splits, first.columns_under(second))
            result = segments.take(result, starts + inner.at_steps(second.times))
        if wide == sorted(wide):
            return shape_data(result, fixed(dims))
        return tf.transpose(result, axes if value.shared else [0, *axes])

    new = value.same_numbers(now_or_later(value, data), dims, (1, 0) if swaps else (0, 1))
    if value.scores and wide == sorted(wide):
        new.scores = value.scores.swapped()
    return new


def moved_axis(value: Value, source: int, target: int, count: int = 1) -> Value:
    """`count` neighbouring axes move together."""
    moved = range(source, source + count)
    order = [axis for axis in range(len(value.dims)) if axis not in moved]
    return transposed(value, [*order[:target], *moved, *order[target:]])


def filled(rows: Rows, dims: Sequence[Dim], number: Any, dtype: tf.DType) -> Value:
    is_shared = all(map(is_fixed, dims))
    check_nesting(lengths := lengths_in(dims))

    def data() -> tf.Tensor:
        shape = list(dims) if is_shared else [entries(rows, lengths), *fixed(dims)]
        return tf.fill(shape, tf.constant(number, dtype)) if shape else tf.constant(number, dtype)

    value = Value(rows, dims, dtype, data, shared=is_shared)
    value.cases = patterns.constant(np.asarray(number, dtype.as_numpy_dtype))
    return value
