"""Decides when each value of a pass is computed, and where in memory it lies."""

import collections
import enum
from collections.abc import Sequence
from typing import NamedTuple

from varseq_tf.engines.programs import fusion, vectors
from varseq_tf.engines.programs.vectors import Value

LINE = 16  # floats in the widest vector
GIVEN = ("steps", "rows", "vector", "matrix", "constant", "kept", "upstream")  # They are there already.
_ON_ALL_ROWS = (*fusion.PRODUCTS, "matrix_gradient")
_FETCHES = ("state", "carry")
# A wider value is not held for a whole chunk, since it would leave the cache before it is read.
_MOST_AHEAD = 512


class Space(enum.IntEnum):
    """As in `program.h`."""

    SHARED = 0
    SUMS = 1
    TEMPORARY = 2
    ROW = 3
    STEP = 4
    RECORD = 5


class Section(enum.IntEnum):
    BEFORE = 0  # on all the steps of a chunk at once
    STEP = 1
    AFTER = 2


class Place(NamedTuple):
    space: Space
    offset: int

    def plus(self, offset: int) -> "Place":
        return Place(self.space, self.offset + offset)


def padded(size: int) -> int:
    return -(-size // LINE) * LINE


def store(value: Value, place: Place) -> Value:
    return Value("store", value.size, [value], map(int, place))


class Placement:
    """The roots are stores and gradients. `free` says where the unused part of each space starts."""

    def __init__(self, roots: Sequence[Value], free: dict[Space, int], *, backward: bool) -> None:
        self.order = [own for own in vectors.in_order(roots) if own.op not in (*GIVEN, "view")]
        self._reads = {
            own: [base for base in map(vectors.base_of, own.args) if base.op not in GIVEN]
            for own in self.order
        }
        self._readers: dict[Value, list[Value]] = collections.defaultdict(list)
        for value, reads in self._reads.items():
            for own in reads:
                self._readers[own].append(value)
        self.section = self._sections(roots, backward)
        self._run = self._runs()
        # A value may be computed right where its reader would copy it to: inside that one, at an offset.
        self._inside: dict[Value, tuple[Value, int]] = {}
        for value in [*roots, *reversed(self.order)]:
            self._take_in(value)
        self.order.sort(key=lambda own: (self._run[own], own.op not in _FETCHES))
        self._homes = self._allocate(dict(free))

    def place(self, value: Value) -> Place:
        host, offset = self._host(value)
        return self._homes[host].plus(offset)

    def has_room(self, value: Value) -> bool:
        """Whether it may be written in whole vectors."""
        return value.size % LINE == 0 or value.size == self._host(value)[0].size

    def _sections(self, roots: Sequence[Value], backward: bool) -> dict[Value, Section]:
        late, states = fusion.carried(roots), [own for own in roots if _is_state(own)]
        feeding = set(vectors.in_order(states))
        section: dict[Value, Section] = {}
        for value in self.order:
            is_narrow = max(own.size for own in [value, *self._reads[value]]) <= _MOST_AHEAD
            waits = value.op in _ON_ALL_ROWS or (backward and is_narrow and value.op not in _FETCHES)
            if value not in late:
                section[value] = Section.STEP if value in states else Section.BEFORE
            elif value not in feeding and (waits or Section.AFTER in map(section.get, self._reads[value])):
                section[value] = Section.AFTER
            else:
                section[value] = Section.STEP
        for value in reversed(self.order):
            is_early = value not in late and value.op not in _ON_ALL_ROWS and self._readers[value]
            if is_early and value.size > (LINE if backward else _MOST_AHEAD):
                section[value] = min(section[own] for own in self._readers[value])
        return section

    def _runs(self) -> dict[Value, tuple[Section, int]]:
        """Products get odd numbers, and the runs of other instructions between them even ones."""
        run: dict[Value, tuple[Section, int]] = {}
        for value in self.order:
            section, number = max([(self.section[value], 0), *(run[own] for own in self._reads[value])])
            run[value] = section, number + (number % 2 != (value.op in _ON_ALL_ROWS))
        return run

    def _host(self, value: Value) -> tuple[Value, int]:
        return self._inside.get(value, (value, 0))

    def _take_in(self, value: Value) -> None:
        guests: list[tuple[Value, int]] = []
        if value.op == "store":
            guests = [(value.args[0], 0)]
        elif value.op == "join" and sum(own.size for own in value.args) == value.size:
            pieces = zip(value.args, vectors.spans_of(value), strict=True)
            guests = [(own, span.offset) for own, span in pieces if span.lines == 1]
        elif value.op in fusion.PRODUCTS:  # It overwrites what it adds to.
            guests = [
                (own, 0) for own in value.args[2:] if self._readers[own] == [value] and own.op != "join"
            ]
        host, start = self._host(value)
        for guest, offset in guests:
            if guest not in self._reads or guest in self._inside:
                continue
            sections = {self.section[own] for own in (guest, *self._readers[guest])}
            if _is_state(host) and (sections != {Section.STEP} or guest.op in _FETCHES):
                continue
            if guest.op not in fusion.PRODUCTS or guest.size % LINE == 0 or guest.size == host.size:
                self._inside[guest] = host, start + offset

    def _allocate(self, free: dict[Space, int]) -> dict[Value, Place]:
        users: dict[Value, list[Value]] = collections.defaultdict(list)
        for value in self.order:
            users[self._host(value)[0]] += [value, *self._readers[value]]
        time = {value: index for index, value in enumerate(self.order)}
        homes: dict[Value, Place] = {}
        taken: list[tuple[int, int, int]] = []  # of temporary memory: from, up to, and until when
        for host, touching in users.items():
            if host.op in ("store", "accumulate"):
                homes[host] = Place(Space(host.detail[0]), host.detail[1])
            elif host.op == "matrix_gradient":
                continue
            elif len(runs := {self._run[own] for own in touching}) == 1 and min(runs)[1] % 2 == 0:
                times = [time[own] for own in touching]
                taken, start = sorted(own for own in taken if own[2] >= min(times)), 0
                for low, high, _ in taken:
                    start = high if start + padded(host.size) > low else start
                taken.append((start, start + padded(host.size), max(times)))
                homes[host] = Place(Space.TEMPORARY, start)
            else:
                space = Space.ROW if {own for own, _ in runs} == {Section.STEP} else Space.STEP
                homes[host] = Place(space, free[space])
                free[space] += padded(host.size)
        return homes


def _is_state(value: Value) -> bool:
    return value.op == "store" and value.detail[0] == Space.ROW
