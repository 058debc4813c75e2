"""Shapes as symbols, so that `Reshape`, `Range` and slices can tell which numbers are lengths."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.batching import patterns, values
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length, Rows
from varseq_tf.batching.refusing import NoRule, need
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import segments

MOST_ENTRIES = 16  # A larger tensor is no shape, axes or paddings.
_MARK = 2**30  # From here on a number stands for a symbol, while an operation moves the entries of a shape.
# These only move the entries of their inputs, but for those inputs that are listed.
_MOVES = {"Pack": (), "Unpack": (), "Identity": (), "Squeeze": (), "ConcatV2": (-1,), "Split": (0,)}
_MOVES |= dict.fromkeys(("Reshape", "ExpandDims", "ReverseV2", "BroadcastTo", "Tile", "Transpose"), (1,))
_MOVES |= dict.fromkeys(("Pad", "PadV2", "TensorScatterUpdate"), (1,))
_MOVES |= dict.fromkeys(("Slice", "GatherV2", "SplitV"), (1, 2))
_MOVES |= {"StridedSlice": (1, 2, 3), "SelectV2": (0,), "Select": (0,)}
_ON_LENGTHS: dict[str, Any] = {"AddV2": tf.add, "Add": tf.add, "Sub": tf.subtract, "Mul": tf.multiply}
_ON_LENGTHS |= {"FloorDiv": tf.math.floordiv, "FloorMod": tf.math.floormod}
_ON_LENGTHS |= {"Minimum": tf.minimum, "Maximum": tf.maximum}


class Size(NamedTuple):
    """A product of a number, the number of rows, and lengths."""

    factor: int = 1
    has_rows: bool = False
    lengths: tuple[Length, ...] = ()
    counted: Value | None = None  # With no steps: the value whose rows those are, which may be more or fewer.


def _array(entries: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(entries, object, len(entries)).reshape(shape)


def of(dim: Any) -> int | Size:
    """The size of an axis, for one row."""
    return Size(lengths=(dim,)) if isinstance(dim, Length) else 1 if dim is ROW else dim


def symbolic(rows: Rows, entries: Sequence[Any], shape: Sequence[int], dtype: tf.DType) -> Value:
    """Its data is that for rows alone. `as_numbers` gives it for the whole batch."""
    sizes = _array(entries, shape)
    is_shared = not any(isinstance(entry, Size) and entry.lengths for entry in entries)

    def data() -> tf.Tensor:
        numbers = [number_of(entry) for entry in entries]
        if is_shared:
            return tf.constant(np.reshape(numbers, shape), dtype)
        zeros = tf.zeros([rows.count], tf.int64)
        return tf.cast(tf.reshape(tf.stack([zeros + number for number in numbers], 1), [-1, *shape]), dtype)

    value = Value(rows, shape, dtype, data, shared=is_shared)
    value.sizes = sizes
    if not any(isinstance(entry, Size) for entry in entries) and len(set(entries)) == 1:
        value.cases = patterns.constant(np.asarray(entries[0], dtype.as_numpy_dtype))
    return value


def is_symbolic(value: Value) -> bool:
    return value.sizes is not None and any(isinstance(entry, Size) for entry in value.sizes.flat)


def lengths_of(entries: Iterable[Any]) -> list[Length]:
    return [length for entry in entries if isinstance(entry, Size) for length in entry.lengths]


def number_of(size: int | Size) -> Any:
    """For each row alone. In a stream, a length is that of the row so far."""
    if not isinstance(size, Size):
        return size
    numbers = []
    for length in size.lengths:
        need(length.parent is None)
        numbers.append(length.stream.seen(length) + length.lengths if length.stream else length.numbers)
    return functools.reduce(lambda product, number: number * product, numbers, size.factor)


def as_numbers(value: Value, *, whole_batch: bool = False) -> Value:
    """For an operation that computes with sizes. With `whole_batch`, the rows count as in Keras."""
    if not is_symbolic(value):
        return value
    rows, entries = value.rows, read(value)
    if whole_batch and all(entry.has_rows for entry in entries if isinstance(entry, Size)):

        def total(size: int | Size) -> tf.Tensor:
            if not isinstance(size, Size):
                return tf.constant(size, tf.int64)
            if size.counted and not size.lengths:
                return tf.shape(size.counted.data, tf.int64)[0] * size.factor
            return values.entries(rows, size.lengths) * size.factor

        data = tf.cast(tf.reshape(tf.stack(list(map(total, entries))), value.dims), value.dtype)
        return values.shared(rows, data)
    new = value.like(value.data)
    for length in lengths_of(entries):
        rows.pooled[length] = functools.partial(number_of, of(length))
        new.origins, new.is_late = new.origins | length.origins, new.is_late or length.is_chunk
    return new


def of_shape(value: Value, traced: tf.TensorShape) -> list[int | Size]:
    """An axis whose size the trace does not know, and that holds no steps or comes first, holds the rows."""
    need(None not in value.dims)
    entries: list[int | Size] = []
    for axis, dim in enumerate(value.dims):
        has_rows = holds_rows(value, axis, traced)
        if isinstance(dim, Length):
            entries.append(Size(1, has_rows, (dim,)))
        else:
            counted = value if value.is_dense else None
            entries.append(Size(1 if dim is ROW else dim, True, (), counted) if has_rows else dim)
    return entries


def holds_rows(value: Value, axis: int, traced: tf.TensorShape) -> bool:
    """A reshape may have merged the rows with the axes after them."""
    if ROW in value.dims or value.shared:
        return value.dims[axis] is ROW
    return axis == 0 and traced.rank is not None and traced[0] is None


def read(value: Value) -> list[Any]:
    """The entries of a shape or a bound. One that is known only when the graph runs becomes a new symbol."""
    if value.sizes is not None:
        return list(value.sizes.flat)
    need(value.dtype.is_integer and not value.lengths and None not in value.dims)
    need((count := math.prod(value.fixed)) <= MOST_ENTRIES)
    if value.constant is not None:
        return [int(value.constant)] * count
    if value.is_late:
        value.rows.refuse("it takes a size from something that is known only when the row has ended")

    def column(index: int) -> tf.Tensor:
        return tf.cast(tf.reshape(values.for_each_row(value).data, [-1, count])[:, index], tf.int64)

    entries = [of(Length(value.rows, functools.partial(column, index))) for index in range(count)]
    value.sizes = _array(entries, value.fixed)
    return entries


def known(value: Value) -> list[int]:
    """The entries of axes and the like."""
    need(value.sizes is not None and not is_symbolic(value))
    return read(value)


def dim_of(size: int | Size) -> Any:
    if not isinstance(size, Size):
        return size
    if not size.lengths:
        return ROW if size.factor == 1 else size.factor
    need(len(size.lengths) == 1)
    length = times(size.lengths[0], size.factor)
    if length.stream and length.is_arithmetic:
        length.stream.refuse("it works out a size from the number of steps")
    return length


def times(length: Length, factor: int) -> Length:
    if factor == 1:
        return length
    if length.recipe and length.recipe[0] == "times":
        return times(length.recipe[1], length.recipe[2] * factor)
    new = length.derive(("times", factor), lambda numbers: numbers * factor)
    new.recipe = "times", length, factor
    return new


def plus(length: Length, steps: int) -> Length:
    if length.recipe and length.recipe[0] == "plus":
        steps, length = length.recipe[2] + steps, length.recipe[1]
    if not steps:
        return length
    new = length.derive(("plus", steps), lambda numbers: numbers + steps)
    new.recipe, new.is_arithmetic = ("plus", length, steps), True
    return new


def multiply(first: int | Size, second: int | Size) -> int | Size:
    if not isinstance(first, Size) and not isinstance(second, Size):
        return first * second
    a, b = (size if isinstance(size, Size) else Size(size) for size in (first, second))
    both = Size(a.factor * b.factor, a.has_rows or b.has_rows, a.lengths + b.lengths, a.counted or b.counted)
    return both if both.factor else 0


def product(entries: Iterable[int | Size]) -> int | Size:
    return functools.reduce(multiply, [1, *entries])


def compute(kind: str, first: int | Size, second: int | Size) -> int | Size:
    """The result of an arithmetic operation of this type."""
    if kind == "Mul":
        return multiply(first, second)
    if not isinstance(first, Size) and not isinstance(second, Size):
        with tf.init_scope():
            return int(_ON_LENGTHS[kind](tf.constant(first, tf.int64), second))
    if kind.startswith("Add") and not isinstance(first, Size):
        first, second = second, first
    if kind.startswith("Add") and second == 0:
        return first
    is_same = isinstance(first, Size) and isinstance(second, Size) and first[:3] == second[:3]
    if is_same and kind in ("Sub", "Minimum", "Maximum"):
        return 0 if kind == "Sub" else first
    if kind == "FloorDiv" and isinstance(first, Size) and second:
        divisor = second if isinstance(second, Size) else Size(second)
        recipe = first.lengths[0].recipe if len(first.lengths) == 1 and not divisor.lengths else None
        if recipe and recipe[0] == "times":
            first = first._replace(factor=first.factor * recipe[2], lengths=recipe[1:2])
        if first.factor % divisor.factor == 0 and not divisor.lengths and first.has_rows >= divisor.has_rows:
            left = Size(first.factor // divisor.factor, first.has_rows != divisor.has_rows, *first[2:])
            return left if left.has_rows or left.lengths else left.factor
    need(all(len(size.lengths) == 1 for size in (first, second) if isinstance(size, Size)))
    a, b = (times(x.lengths[0], x.factor) if isinstance(x, Size) else x for x in (first, second))
    if isinstance(a, Length) and isinstance(b, int) and kind in ("Add", "AddV2", "Sub"):
        return of(plus(a, -b if kind == "Sub" else b))
    if kind == "Sub" and isinstance(a, Length) and a.recipe and a.recipe[:2] == ("plus", b):
        return a.recipe[2]
    if a is b and kind in ("Minimum", "Maximum"):
        return first
    function: Any = _ON_LENGTHS[kind]
    if isinstance(a, Length) and isinstance(b, Length):
        need(a.parent is b.parent)
        new = a.derive(kind, function, b)
    elif isinstance(a, Length):
        function = {"FloorDiv": segments.quotient}.get(kind, function)
        new = a.derive((kind, None, b), lambda numbers: function(numbers, b))
    else:
        assert isinstance(b, Length)
        new = b.derive((kind, a, None), lambda numbers: function(tf.constant(a, tf.int64), numbers))
    new.is_arithmetic = True
    return of(new)


def fold(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    """The outputs of an operation on shapes, or None if it is none."""
    if not inputs or node.is_stateful or any(value.sizes is None for value in inputs):
        return None
    rows, arrays = inputs[0].rows, [value.sizes for value in inputs if value.sizes is not None]
    dtype, is_plain = node.outputs[0].dtype, not any(map(is_symbolic, inputs))
    # A size that is cast to a float stays a symbol, since only its reader tells how the rows count.
    if node.type == "Cast" and (dtype in (tf.int32, tf.int64) or (dtype.is_floating and not is_plain)):
        return [symbolic(rows, list(arrays[0].flat), arrays[0].shape, dtype)]
    if dtype not in (tf.int32, tf.int64) or not all(value.dtype.is_integer for value in inputs):
        return None
    try:
        if is_plain or node.type in _MOVES:
            return _moved(node, inputs)
        if node.type == "Prod" and arrays[0].ndim == 1 and known(inputs[1]) in ([0], [-1]):
            return [symbolic(rows, [product(arrays[0].flat)], [1] * node.attribute("keep_dims"), dtype)]
        if node.type == "BroadcastArgs":
            pairs = itertools.zip_longest(arrays[0][::-1], arrays[1][::-1], fillvalue=1)
            entries = [b if a == 1 else a if b == 1 else compute("Maximum", a, b) for a, b in pairs]
            return [symbolic(rows, entries[::-1], [len(entries)], dtype)]
        need(node.type in _ON_LENGTHS)
        first, second = np.broadcast_arrays(*arrays)
        entries = [compute(node.type, *pair) for pair in zip(first.flat, second.flat, strict=True)]
        return [symbolic(rows, entries, first.shape, dtype)]
    except NoRule:
        return None


def _moved(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """Runs the operation now, with a mark in place of each symbol."""
    need(not any(is_symbolic(inputs[place]) for place in _MOVES.get(node.type, ())))
    need(all((output.shape.num_elements() or 0) <= MOST_ENTRIES for output in node.outputs))
    symbols: list[Size] = []

    def marked(value: Value) -> tf.Tensor:
        numbers = []
        for entry in read(value):
            numbers.append(_MARK + len(symbols) if isinstance(entry, Size) else entry)
            symbols.extend([entry] if isinstance(entry, Size) else [])
        return tf.constant(np.reshape(numbers, value.dims).astype(value.dtype.as_numpy_dtype))

    with tf.init_scope():
        results = node.again(list(map(marked, inputs)))
    need(all(result.dtype.is_integer and result.shape.num_elements() <= MOST_ENTRIES for result in results))
    found = []
    for result in results:
        numbers = result.numpy().ravel().tolist()
        entries = [symbols[n - _MARK] if 0 <= n - _MARK < len(symbols) else n for n in numbers]
        found.append(symbolic(inputs[0].rows, entries, result.shape.as_list(), result.dtype))
    return found


def with_lengths(value: Value, change: Callable[[Length], Length], rows: Rows) -> Value:
    entries = [
        size._replace(lengths=tuple(map(change, size.lengths))) if isinstance(size, Size) else size
        for size in read(value)
    ]
    return symbolic(rows, entries, value.fixed, value.dtype)
