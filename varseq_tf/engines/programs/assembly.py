"""Writes the words of a program, which `cpp/program_check.h` describes."""

import functools
from collections.abc import Collection, Iterator

import numpy as np

from varseq_tf.engines.programs import derivatives, fusion, vectors
from varseq_tf.engines.programs.placement import GIVEN, LINE, Place, Placement, Section, Space, padded, store
from varseq_tf.engines.programs.vectors import Kind, Span, Step, Value

_VERSION = 1
# In the order of `Code` in `program.h`.
_CODES = """
    copy abs floor round sqrt exp expm1 log log1p tanh sigmoid softplus erfc sin cos
    add subtract multiply divide maximum minimum power modulo less less_equal equal
    tanh_gradient sigmoid_gradient select multiply_add sum max product transposed_product matrix_gradient
""".split()  # noqa: SIM905
# The backward pass reads these from the record. All else that it needs, it computes again.
_KEPT = {"state", "product", "sum", "sum_lines", "max", "sqrt", "exp", "expm1", "log", "log1p", "tanh"}
_KEPT |= {"sigmoid", "softplus", "erfc", "sin", "cos", "power", "modulo"}
_CACHE_FLOATS, _FEWEST_RECORDS, _MOST_RECORDS, _MOST_ROWS = 2**18, 32, 192, 48
_ROW_FLOATS = 4096  # With few weights to share, rows run together only while their states stay in L1.
_SPACES = {Kind.STEPS: Space.STEP, Kind.ROWS: Space.STEP, Kind.STATE: Space.ROW, Kind.VECTOR: Space.SHARED}

_View = tuple[Place, int, bool]  # with its stride, and whether it is repeated


@functools.lru_cache(maxsize=64)
def program(source: str, *, keeps: bool, wanted: frozenset[int] | None = None) -> np.ndarray:
    """For a step in text form. With `wanted`, it has a backward pass for those ports and the states."""
    return np.array(_Assembler(Step.from_text(source), keeps, wanted).words(), "int32")


class _Assembler:
    def __init__(self, step: Step, keeps: bool, wanted: Collection[int] | None) -> None:
        self._step, self._states = step, range(1, len(step.states) + 1)
        self._wanted = set() if wanted is None else {*wanted, *self._states}
        self._free = dict.fromkeys(Space, 0)
        self._widths = dict.fromkeys(Space, LINE)
        self._inputs = {
            i: self._reserve(_SPACES[p.kind], p.width)
            for i, p in enumerate(step.ports)
            if p.kind < Kind.VECTOR
        }
        self._state_width = self._free[Space.ROW]
        # Apart from all that the forward pass writes, since that may run again between two chunks.
        self._gradients = {i: self._reserve(Space.ROW, step.ports[i].width) for i in self._states}
        self._output = self._reserve(Space.STEP, step.output.size if step.output else 0)
        results = fusion.without_marks(step.results)
        self._kept = {own: self._reserve(Space.RECORD, own.size) for own in self._needed(results) if keeps}
        forward = [store(own, place) for own, place in self._kept.items()]
        forward += map(store, results, [*(self._inputs[index] for index in self._states), self._output])
        self._passes = [Placement(fusion.with_multiply_adds(forward), self._free, backward=False)]
        if wanted is not None:
            self._passes.append(Placement(self._backward(), self._free, backward=True))
        used = vectors.in_order(value for own in self._passes for value in own.order)
        self._constants = list(
            dict.fromkeys([*map(_number, (0, 1)), *(v for v in used if v.op == "constant")])
        )
        self._reserve(Space.SHARED, len(self._constants))
        for index, port in enumerate(step.ports):
            if port.kind is Kind.VECTOR:
                self._inputs[index] = self._reserve(Space.SHARED, port.width)

    def _reserve(self, space: Space, size: int) -> Place:
        place = Place(space, self._free[space])
        self._free[space] += padded(size)
        self._widths[space] = max(self._widths[space], self._free[space])
        return place

    def _needed(self, results: list[Value]) -> list[Value]:
        """What any backward pass may read of the forward one, whichever gradients it is asked for."""
        worth_keeping = {own for own in vectors.in_order(results) if own.op in _KEPT}
        found = derivatives.gradients(self._step, range(len(self._step.ports)))
        terms = fusion.without_marks([term for own in found.values() for term in own])
        return [own for own in vectors.in_order(terms, worth_keeping.__contains__) if own in worth_keeping]

    def _backward(self) -> list[Value]:
        found, roots = derivatives.gradients(self._step, self._wanted), []
        for index in sorted(self._wanted):
            port, terms = self._step.ports[index], found[index]
            if port.kind is Kind.MATRIX:
                self._gradients[index] = Place(Space.SUMS, 0)
                roots += terms
                continue
            space = Space.SUMS if port.kind is Kind.VECTOR else _SPACES[port.kind]
            place = self._gradients[index] = self._gradients.get(index) or self._reserve(space, port.width)
            if port.kind is Kind.VECTOR:
                roots += [Value("accumulate", port.width, [own], map(int, place)) for own in terms]
            else:
                roots.append(store(fusion.total(terms, port.width), place))

        def recalled(old: Value, new: Value) -> Value:
            return Value("kept", old.size, detail=[self._kept[old].offset]) if old in self._kept else new

        roots = vectors.rewrite(fusion.without_marks(roots), recalled)
        return fusion.with_multiply_adds(fusion.with_sums_in_products(roots))

    def words(self) -> list[int]:
        sections: list[list[list[int]]] = [[] for _ in range(2 * len(Section))]
        for index, self._placement in enumerate(self._passes):  # noqa: B020
            for value in self._placement.order:
                sections[index * len(Section) + self._placement.section[value]] += self._instructions(value)
        step = self._step
        words = [_VERSION, *self._widths.values(), self._state_width]
        words += [self._output.offset, step.output.size if step.output else 0, *self._sizes()]
        words += [len(self._constants), len(step.ports), *map(len, sections)]
        with np.errstate(over="ignore"):
            words += np.array([own.detail[0] for own in self._constants], "float32").view("int32").tolist()
        for index, port in enumerate(step.ports):
            place, gradient = self._inputs.get(index), self._gradients.get(index)
            words += [*port, place.offset if place else 0, gradient.offset if gradient else -1]
        return words + [word for section in sections for instruction in section for word in instruction]

    def _sizes(self) -> tuple[int, int]:
        """The rows of a group and the records of a chunk. Both passes must agree, so only one is read."""
        forward = self._passes[0]
        products = [own for own in forward.order if own.op == "product"]
        weights = sum(own.size * own.args[0].size for own in products)
        in_step = sum(own.size * own.args[0].size for own in products if forward.section[own] is Section.STEP)
        record = sum(own.size for own in [*self._kept, *products]) + self._output.offset
        rows = _MOST_ROWS if in_step > LINE * self._state_width else _ROW_FLOATS // self._state_width
        records = max(_CACHE_FLOATS, weights) // record
        return min(max(rows, 1), _MOST_ROWS), min(max(records, _FEWEST_RECORDS), _MOST_RECORDS)

    def _place(self, value: Value) -> Place:
        if value.op not in GIVEN:
            return self._placement.place(value)
        if value.op == "constant":
            return Place(Space.SHARED, self._constants.index(value))
        if value.op == "kept":
            return Place(Space.RECORD, value.detail[0])
        return self._output if value.op == "upstream" else self._inputs[value.detail[0]]

    def _view(self, value: Value, width: int) -> _View:
        span = vectors.span_of(value)
        stride = span.stride if span.lines > 1 else 0 if span.repeated else width
        return self._place(vectors.base_of(value)).plus(span.offset), stride, span.repeated or width == 1

    def _instructions(self, value: Value) -> Iterator[list[int]]:
        op, args = value.op, value.args
        if op == "matrix_gradient":
            factors = [self._view(own, own.size) for own in args]
            for own, (place, _, _) in zip(args, factors, strict=True):
                self._touch(place, own.size)
            yield _encoded(op, (1, 1), False, value.detail[0], [(Place(Space.SUMS, 0), 0, False), *factors])
            return
        place, whole = self._place(value), self._placement.has_room(value)
        if op in fusion.PRODUCTS:
            for base in args[2:]:
                yield from self._copy(base, place, Span(0, 1, 0, value.size), whole)
            views = [(place, 0, False), self._view(args[0], args[0].size)]
            self._touch(place, value.size)
            self._touch(views[1][0], args[0].size)
            yield _encoded(op, (1, 1), len(args) > 2, args[1].detail[0], views)
        elif op in ("state", "carry"):
            source = (self._inputs if op == "state" else self._gradients)[value.detail[0]]
            yield self._on_lines("copy", (1, value.size), whole, [(place, 0, False), (source, 0, False)])
        elif op == "store":
            yield from self._copy(args[0], place, Span(0, 1, 0, value.size), whole)
        elif op == "join":
            if sum(own.size for own in args) < value.size:
                yield from self._copy(
                    vectors.constant(0, value.size), place, Span(0, 1, 0, value.size), whole
                )
            for piece, span in zip(args, vectors.spans_of(value), strict=True):
                yield from self._copy(piece, place, span, False)
        elif op in ("sum", "max"):
            lines, width = value.detail
            factors = [self._view(own, width) for own in [*args, vectors.constant(1, lines * width)][:2]]
            yield self._on_lines(op, (lines, width), False, [(place, 1, False), *factors])
        else:
            yield from self._arithmetic(value, place, whole)

    def _arithmetic(self, value: Value, place: Place, whole: bool) -> Iterator[list[int]]:
        op, is_total = value.op, value.op == "sum_lines"
        lines, width = value.detail if is_total else vectors.lines_of(value.args)
        views = [(place, 0 if is_total else width, False), *(self._view(own, width) for own in value.args)]
        if is_total:
            yield from self._copy(vectors.constant(0, width), place, Span(0, 1, 0, width), whole)
        if is_total or op == "accumulate":
            op, views = "add" if len(value.args) == 1 else "multiply_add", [*views, views[0]]
        yield self._on_lines(op, (lines, width), whole and (is_total or lines == 1), views)

    def _copy(self, value: Value, place: Place, span: Span, whole: bool) -> Iterator[list[int]]:
        lines, width = (span.lines, span.width) if span.lines > 1 else vectors.lines_of([value])
        to = place.plus(span.offset), span.stride if span.lines > 1 else width, False
        if value.op == "view" or span.lines > 1 or self._place(value) != to[0]:
            yield self._on_lines("copy", (lines, width), whole and lines == 1, [to, self._view(value, width)])

    def _on_lines(self, op: str, shape: tuple[int, int], whole: bool, views: list[_View]) -> list[int]:
        for index, (place, stride, repeated) in enumerate(views):
            is_one = repeated or (index == 0 and op in ("sum", "max"))
            self._touch(place.plus((shape[0] - 1) * stride), 1 if is_one else shape[1])
        return _encoded(op, shape, whole, 0, views)

    def _touch(self, place: Place, size: int) -> None:
        self._widths[place.space] = max(self._widths[place.space], padded(place.offset + padded(size)))


def _number(number: float) -> Value:
    return vectors.constant(number, 1)


def _encoded(op: str, shape: tuple[int, int], option: bool, matrix: int, views: list[_View]) -> list[int]:
    """An instruction has three operands. It names its first again for those that it does not use."""
    numbers = [int(number) for place, *rest in [*views, views[1], views[1]][:4] for number in (*place, *rest)]
    return [_CODES.index(op), *shape, option, matrix, *numbers]
