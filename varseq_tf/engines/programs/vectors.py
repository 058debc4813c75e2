"""One step of a cell, in single-assignment form. Each value is a flat vector for each row."""

import enum
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple


class Value:
    """Two values are equal if they are computed alike, so nothing is computed twice."""

    def __init__(self, op: str, size: int, args: Iterable["Value"] = (), detail: Iterable[Any] = ()) -> None:
        self.op, self.size, self.args, self.detail = op, size, tuple(args), tuple(detail)
        text = repr((op, size, self.detail)).encode()
        self.key: bytes = hashlib.blake2b(text + b"".join(own.key for own in self.args)).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: "Value | float") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Value":
        return apply("subtract", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return apply("divide", other, self)

    def __neg__(self) -> "Value":
        return self * -1.0


class Span(NamedTuple):
    """Some numbers of a vector: `lines` runs of `width`, which start `stride` apart."""

    offset: int
    lines: int
    stride: int
    width: int
    repeated: bool = False  # whether each line is its first number, again and again

    def simplest(self) -> "Span":
        repeated = self.repeated or self.width == 1
        if (
            self.lines == 1
            or self.stride == (0 if repeated else self.width)
            or self.stride == self.width == 1
        ):
            size = self.lines * self.width
            return Span(
                self.offset, 1, 0, size, size > 1 and repeated and (self.lines == 1 or not self.stride)
            )
        return self._replace(repeated=self.repeated and self.width > 1)

    def positions(self) -> list[int]:
        starts = (self.offset + line * self.stride for line in range(self.lines))
        return [start + (0 if self.repeated else index) for start in starts for index in range(self.width)]


class Kind(enum.IntEnum):
    """Of an input of the op, as in `program.h`."""

    STEPS = 0
    ROWS = 1
    STATE = 2
    VECTOR = 3
    MATRIX = 4


class Port(NamedTuple):
    kind: Kind
    width: int
    columns: int = 1  # of a matrix

    def value(self, index: int) -> Value:
        return Value(self.kind.name.lower(), self.width, detail=[index])


class Step(NamedTuple):
    ports: list[Port]  # the inputs, then the states, then the others
    output: Value | None
    states: list[Value]

    @property
    def results(self) -> list[Value]:
        return self.states if self.output is None else [*self.states, self.output]

    def to_text(self) -> str:
        places = {value: index for index, value in enumerate(in_order(self.results))}
        values = [[own.op, own.size, [places[arg] for arg in own.args], own.detail] for own in places]
        results = [places[own] for own in self.results]
        return json.dumps({"ports": self.ports, "values": values, "results": results}, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Step":
        stored = json.loads(text)
        values: list[Value] = []
        for op, size, args, detail in stored["values"]:
            values.append(Value(op, size, [values[index] for index in args], detail))
        ports = [Port(Kind(kind), *sizes) for kind, *sizes in stored["ports"]]
        results, count = [values[i] for i in stored["results"]], sum(own.kind is Kind.STATE for own in ports)
        return cls(ports, results[-1] if len(results) > count else None, results[:count])


def constant(number: float, size: int) -> Value:
    return view(Value("constant", 1, detail=[float(number)]), Span(0, 1, 0, size, True))


def number_of(value: Value) -> float | None:
    return base_of(value).detail[0] if base_of(value).op == "constant" else None


def base_of(value: Value) -> Value:
    return value.args[0] if value.op == "view" else value


def span_of(value: Value) -> Span:
    return Span(*value.detail) if value.op == "view" else Span(0, 1, 0, value.size)


def view(value: Value, span: Span) -> Value:
    """It costs nothing: whatever reads it, reads those numbers of the value."""
    span, outer = span.simplest(), span_of(value)
    if span == Span(0, 1, 0, value.size):
        return value
    if outer.lines > 1:
        value = Value("copy", value.size, [value])
    elif outer.repeated:
        value, span = base_of(value), Span(outer.offset, 1, 0, span.lines * span.width, True).simplest()
    else:
        value, span = base_of(value), span._replace(offset=span.offset + outer.offset)
    if span == Span(0, 1, 0, value.size):
        return value
    if value.op == "join" and span in spans_of(value):
        return value.args[spans_of(value).index(span)]
    return Value("view", span.lines * span.width, [value], span)


def in_lines(value: Value, lines: int, width: int) -> Value:
    """The value, in a form that an instruction can read as so many lines."""
    span = span_of(value)
    return value if span.lines == 1 or (span.lines, span.width) == (lines, width) else dense(value)


def dense(value: Value) -> Value:
    """The value, with each row's numbers side by side in memory."""
    span = span_of(value)
    is_dense = span.lines == 1 and not span.repeated and base_of(value).op not in ("constant", "vector")
    return value if is_dense else Value("copy", value.size, [value])


def lines_of(args: Sequence[Value]) -> tuple[int, int]:
    """How an instruction goes through these."""
    span = next((span for span in map(span_of, args) if span.lines > 1), span_of(args[0]))
    return span.lines, span.width


def apply(op: str, *given: Value | float) -> Value:
    """An operation on each number by itself."""
    size = next(own.size for own in given if isinstance(own, Value))
    args = [own if isinstance(own, Value) else constant(own, size) for own in given]
    neutral = {"multiply": 1, "divide": 1, "add": 0, "subtract": 0}.get(op)
    if neutral is not None and number_of(args[1]) == neutral:
        return args[0]
    if op in ("multiply", "add") and number_of(args[0]) == neutral:
        return args[1]
    if op == "multiply" and (factor := number_of(args[1])) and (inner := _factor(args[0])):
        return args[0].args[0] * (inner * factor)
    if op == "add" and -1 in (signs := list(map(_factor, args))):
        return args[1 - signs.index(-1)] - args[signs.index(-1)].args[0]
    return Value(op, size, [in_lines(own, *lines_of(args)) for own in args])


def _factor(value: Value) -> float | None:
    """The constant that it has just been multiplied by."""
    return number_of(value.args[1]) if value.op == "multiply" else None


def reduce(op: str, value: Value, lines: int, width: int) -> Value:
    """ "sum" and "max" give a number for each line, and "sum_lines" adds the lines to each other."""
    size = width if op == "sum_lines" else lines
    return value if size == value.size else Value(op, size, [in_lines(value, lines, width)], [lines, width])


def join(size: int, pieces: Sequence[tuple[Value, Span]]) -> Value:
    """The pieces must not overlap. What they leave is zeros."""
    spans = [span.simplest() for _, span in pieces]
    if len(pieces) == 1 and pieces[0][0].size == size:
        return pieces[0][0]
    args = [
        v if s.lines == 1 else in_lines(v, s.lines, s.width) for (v, _), s in zip(pieces, spans, strict=True)
    ]
    return Value("join", size, args, [number for span in spans for number in span])


def side_by_side(pieces: Sequence[Value], lines: int = 1) -> Value:
    size, offset, placed = sum(own.size for own in pieces), 0, []
    for piece in pieces:
        placed.append((piece, Span(offset, lines, size // lines, piece.size // lines)))
        offset += piece.size // lines
    return join(size, placed)


def spans_of(joined: Value) -> list[Span]:
    count = len(Span._fields)
    return [Span(*joined.detail[start : start + count]) for start in range(0, len(joined.detail), count)]


def in_order(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """All that the roots are computed from, each after its arguments. It does not look behind a `stop`."""
    found: dict[Value, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            found[value] = None
        elif value not in found:
            pending += [(value, True), *((own, False) for own in reversed(() if stop(value) else value.args))]
    return list(found)


def rebuilt(value: Value, args: Sequence[Value]) -> Value:
    """The same operation on other arguments, which may be views where the old ones were not."""
    if tuple(args) == value.args:
        return value
    if value.op == "view":
        return view(args[0], span_of(value))
    if value.op == "join":
        return join(value.size, list(zip(args, spans_of(value), strict=True)))
    if value.op in ("product", "transposed_product"):
        args = [dense(args[0]), *args[1:]]
    elif value.op == "matrix_gradient":
        args = list(map(dense, args))
    elif value.op != "custom":
        shape = value.detail if value.op in ("sum", "max", "sum_lines") else lines_of(args)
        args = [in_lines(own, *shape) for own in args]
    return Value(value.op, value.size, args, value.detail)


def rewrite(roots: Sequence[Value], rule: Callable[[Value, Value], Value]) -> list[Value]:
    """`rule` gets each old value, and that value on the rewritten arguments. It returns what to use."""
    new: dict[Value, Value] = {}
    for value in in_order(roots):
        new[value] = rule(value, rebuilt(value, [new[own] for own in value.args]))
    return [new[root] for root in roots]
