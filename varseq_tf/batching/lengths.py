"""A length is a symbol: one object stands for the number of steps that each row has along some axis."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.batching.refusing import need
from varseq_tf.flat import checks, grid, host, segments, sequences, stepwise
from varseq_tf.flat.aliases import Batch
from varseq_tf.flat.sequences import Sequences

if TYPE_CHECKING:
    from varseq_tf.batching.carrying import Stream


_Kept = TypeVar("_Kept")


class Rows:
    """The rows of one batch, and all that is known of their lengths."""

    def __init__(self, stream: "Stream | None" = None) -> None:
        self.stream = stream
        self.like: Batch | None = None  # any tensor that has these rows
        self.first: Length | None = None  # Lengths that come from no other take its form.
        self.name = ""  # of the call that is running, for messages
        self.pooled: dict[Hashable, Callable[[], tf.Tensor]] = {}  # numbers of steps that were reduced
        self._lengths: dict[tuple[int, int], tuple[object, Length]] = {}

    @functools.cached_property
    def count(self) -> tf.Tensor:
        size = self.like.shape[0] if isinstance(self.like, tf.Tensor) else None
        return tf.constant(1, tf.int64) if size == 1 else sequences.row_count(self.like)

    def length_of(self, batch: Batch, level: int, make: Callable[[], "Length"]) -> "Length":
        """Tensors that share their mask or their row splits share the symbol."""
        mark = sequences.first_given(keras_names.get_mask(batch))
        if mark is None:
            is_ragged = isinstance(batch, tf.RaggedTensor) and level < batch.ragged_rank
            mark = batch.nested_row_splits[level] if is_ragged else batch
        if (id(mark), level) not in self._lengths:
            self._lengths[id(mark), level] = mark, make()
        return self._lengths[id(mark), level][1]

    def refuse(self, problem: str) -> None:
        """In a stream, says why the running call cannot be part of one."""
        if self.stream:
            self.stream.refuse(problem)

    def require(self, guarded: _Kept, holds: tf.Tensor, message: str) -> _Kept:
        """A check of each row, but for those that had no steps."""
        return checks.require_rows(guarded, holds | self.empty() if self.pooled else holds, message)

    @host.pinned
    def empty(self) -> tf.Tensor:
        """Which rows had no steps to reduce."""
        return functools.reduce(tf.logical_or, (count() == 0 for count in self.pooled.values()))


class Length:
    def __init__(
        self,
        rows: Rows,
        numbers: Callable[[], tf.Tensor],
        like: "Length | None" = None,
        *,
        width: int | None = None,
    ) -> None:
        """`numbers` gives one int64 for each row, or for each step of the parent."""
        self.rows, self._numbers, self.width = rows, numbers, width  # The width is that of padded input.
        self.parent: Length | None = like and like.parent  # the outer steps, in sequences of sequences
        self.form: Form | None = like.form if like else rows.first.form if rows.first else None
        self.origins: frozenset[int] = like.origins if like else frozenset()  # the inputs that it follows
        self.moved = True  # Its steps may have left the places that they had in the input.
        self.is_arithmetic = False  # In a stream it does not count the steps of a chunk.
        self.recipe: tuple[str, Length, int] | None = None  # how it comes from another, to undo that
        self.most: int | None = None  # of a slice such as `[-12:]`, which code then takes for its size
        self._derived: dict[Hashable, object] = {}

    @functools.cached_property
    @host.pinned
    def numbers(self) -> tf.Tensor:
        """Unlike the lengths, they may be negative."""
        return self._numbers()

    @functools.cached_property
    @host.pinned
    def lengths(self) -> tf.Tensor:
        return tf.maximum(self.numbers, 0)

    @functools.cached_property
    def splits(self) -> tf.Tensor:
        return segments.splits_of(self.lengths)

    @functools.cached_property
    def owners(self) -> tf.Tensor:
        """The row of each step, or its outer step."""
        return segments.row_ids(self.splits)

    @functools.cached_property
    @host.pinned
    def times(self) -> tf.Tensor:
        return segments.times(self.lengths)[0]

    @functools.cached_property
    @host.pinned
    def total(self) -> tf.Tensor:
        return self.splits[-1]

    @property
    def is_chunk(self) -> bool:
        return bool(self.rows.stream and not self.parent and self.origins & self.rows.stream.chunked)

    @property
    def stream(self) -> "Stream | None":
        """The one whose chunk it counts."""
        return self.rows.stream if self.is_chunk else None

    @property
    def is_masked(self) -> bool:
        return bool(self.form and self.form.is_masked)

    @property
    def is_ragged(self) -> bool:
        return bool(self.form and self.form.is_ragged)

    @host.pinned
    def at_steps(self, numbers: tf.Tensor) -> tf.Tensor:
        return tf.gather(numbers, self.owners)

    def kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]  # type: ignore[return-value]

    def derive(self, key: Hashable, function: Callable[..., tf.Tensor], *others: "Length") -> "Length":
        """`function` gets the lengths of this and the others. Equal keys give the same symbol."""

        def make() -> Length:
            given, width = [self, *others], None
            if all(length.width is not None for length in given):
                with tf.init_scope():
                    width = max(int(function(*(tf.constant(each.width, tf.int64) for each in given))), 0)
            new = Length(self.rows, lambda: function(*(each.numbers for each in given)), self, width=width)
            new.origins = self.origins.union(*(length.origins for length in others))
            new.is_arithmetic = any(length.is_arithmetic for length in given)
            return new

        return self.kept((key, *others), make)

    def under(self, outer: "Length") -> "Length":
        """A table of steps against steps lies flat, with these steps for each of the outer ones."""
        if self.stream and outer.stream:
            self.stream.refuse("it reads a table of steps against steps, other than in causal attention")

        def make() -> Length:
            inner = Length(self.rows, lambda: outer.at_steps(self.lengths))
            inner.parent, inner.form = outer, None
            return inner

        return self.kept(("under", outer), make)

    @functools.cached_property
    def so_far(self) -> "Length":
        """The steps of a chunk, with those before it."""
        seen = cast("Stream", self.stream).seen(self)
        return Length(self.rows, lambda: seen + self.lengths)

    def columns_under(self, outer: "Length") -> tf.Tensor:
        """Which of these steps each entry of that table has."""
        inner = self.under(outer)
        add = host.pinned(lambda: inner.at_steps(outer.at_steps(self.splits)) + inner.times)
        return self.kept(("columns", outer), add)

    @functools.cached_property
    def layout(self) -> Sequences | None:
        """Where the steps go in a tensor of the input's form. None for plain ragged rows."""
        if self.form is None or self.parent or (self.is_ragged and not self.is_masked):
            return None
        source = self.form.steps()
        if not self.form.is_masked and source.source.shape[0] == 1:
            return sequences.from_input(tf.expand_dims(self.times, 0))
        return sequences.from_input(source.refit(segments.by_splits(self.times, self.splits), self.width))

    def with_own_mask(self, data: Batch) -> Batch:
        """As `restore`, for steps that carry a mask. That then takes the place of the input's."""
        if self.layout is not None:
            return self.layout.restore(data)
        return keras_names.rearranged(self.restore, data)

    def restore(self, data: Batch) -> Batch:
        layout = self.layout
        if layout is None or (isinstance(data, tf.RaggedTensor) and not layout.is_ragged):
            return segments.by_splits(data, self.splits)
        return layout.restore(data)


class Form(NamedTuple):
    """How a tensor said which of its steps are real."""

    is_ragged: bool
    is_masked: bool
    steps: Callable[[], Sequences]


class Given(Length):
    """The length of a tensor that came from outside the rules."""

    def __init__(self, rows: Rows, form: Form, parent: Length | None, width: int | None) -> None:
        super().__init__(rows, lambda: form.steps().lengths, width=width)
        self.form, self.parent, self._steps = form, parent, form.steps

    @functools.cached_property
    def lengths(self) -> tf.Tensor:
        return self.numbers

    @functools.cached_property
    def splits(self) -> tf.Tensor:
        return self._steps().row_splits

    @functools.cached_property
    def layout(self) -> Sequences:
        return self._steps()


class Meeting(NamedTuple):
    """The steps on which two sequences are joined, and how the flat values of each get there."""

    length: Length
    moves: Mapping[Length, Callable[[tf.Tensor], tf.Tensor]]
    is_plain: bool = False  # No step moves.
    has_gaps: bool = False  # A step that one of them lacks holds zeros.


def meet(first: Length, second: Length, *, on_first: bool = False) -> Meeting:
    """With `on_first` the steps are those of the first, as a table or a product needs."""
    need((first.parent is None) == (second.parent is None))
    if first.is_chunk != second.is_chunk and first.origins and second.origins:
        first.rows.refuse("it joins the steps of a chunk to those of a whole row")
    moved = first.moved or second.moved
    if not (first.is_masked or second.is_masked) or first.parent:
        is_strict = on_first or not moved or first.is_chunk or first.parent
        make = _checked if is_strict else _by_order
    elif on_first or (moved and first.is_chunk):
        make = _at_places_of_first if first.is_ragged == second.is_ragged and not moved else _checked
    else:
        make = _by_masks
    return first.kept((make, second), lambda: make(first, second))


def checked(first: Length, second: Length, data: tf.Tensor) -> tf.Tensor:
    """The data, if the two have equal lengths."""
    return data if first is second else _require(data, first, second, tf.equal)


@host.pinned
def _require(data: tf.Tensor, first: Length, second: Length, fits: Callable[..., tf.Tensor]) -> tf.Tensor:
    got = checks.same_rows(second.lengths, tf.size(first.lengths), first.rows.name)
    message = stepwise.UNEQUAL.format(name=first.rows.name)
    return checks.require_rows(data, fits(first.lengths, got), message, first.lengths, got)


def _checked(first: Length, second: Length) -> Meeting:
    first.origins |= second.origins
    return Meeting(first, {second: functools.partial(checked, first, second)}, is_plain=True)


def _by_order(first: Length, second: Length) -> Meeting:
    """A row of one step is repeated to the length of the other, as it is broadcast when it is alone."""

    def numbers() -> tf.Tensor:
        lengths = _require(first.lengths, first, second, lambda a, b: (a == b) | (a == 1) | (b == 1))
        return tf.where(lengths == 1, second.lengths, lengths)

    joint = Length(first.rows, numbers, first, width=second.width if first.width == 1 else first.width)
    joint.origins |= second.origins

    def move(length: Length, data: tf.Tensor) -> tf.Tensor:
        with host.scope():
            last = joint.at_steps(length.splits[1:]) - 1
            places = tf.minimum(joint.at_steps(length.splits) + joint.times, last)
        return segments.take(data, places)

    return Meeting(joint, {length: functools.partial(move, length) for length in (first, second)})


@host.pinned
def _numbered(length: Length) -> Batch:
    """Its steps, counted from 1, in the form of the input."""
    return length.restore(tf.range(length.total) + 1)


def _take_numbered(numbers: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    with host.scope():
        places = tf.where(numbers > 0, numbers - 1, tf.shape(data, tf.int64)[0])
    return segments.take(grid.with_filler(data, 0), places)


def _at_places_of_first(first: Length, second: Length) -> Meeting:
    mask = keras_names.get_mask(_numbered(first))
    numbers = sequences.from_input(sequences.without_mask(_numbered(second)), mask).values
    return Meeting(first, {second: functools.partial(_take_numbered, numbers)}, has_gaps=True)


def _by_masks(first: Length, second: Length) -> Meeting:
    moved, given = first.moved or second.moved, [_numbered(first), _numbered(second)]
    numbered = stepwise.run(list, given, [stepwise.Role.STEPS] * 2, name=first.rows.name, moved=moved)
    steps = list(map(sequences.from_input, numbered))

    def make() -> Length:
        form = Form(steps[0].is_ragged, steps[0].mask is not None, lambda: steps[0])
        joint = Given(first.rows, form, None, None if form.is_ragged else numbered[0].shape[1])
        joint.moved = moved
        return joint

    joint = first.rows.length_of(numbered[0], 0, make)
    joint.origins |= first.origins | second.origins
    pairs = zip((first, second), steps, strict=True)
    moves = {old: functools.partial(_take_numbered, new.values) for old, new in pairs if old is not joint}
    return Meeting(joint, moves, has_gaps=not moved)
