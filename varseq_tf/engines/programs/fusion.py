"""Rewrites that leave fewer passes over memory, and the same results but for rounding."""

import collections
import functools
import operator
from collections.abc import Sequence

from varseq_tf.engines.programs import vectors
from varseq_tf.engines.programs.vectors import Value

PRODUCTS = ("product", "transposed_product")


def carried(roots: Sequence[Value]) -> set[Value]:
    """The values that depend on the step before, and so cannot be worked out for many steps at once."""
    found: set[Value] = set()
    for value in vectors.in_order(roots):
        if value.op in ("state", "carry") or not found.isdisjoint(value.args):
            found.add(value)
    return found


def without_marks(roots: Sequence[Value]) -> list[Value]:
    """Without what only guides the gradient. Two functions are values of their own only for that."""

    def plain(_: Value, new: Value) -> Value:
        if new.op in ("reciprocal", "rsqrt"):
            return 1 / (vectors.apply("sqrt", new.args[0]) if new.op == "rsqrt" else new.args[0])
        return new.args[0] if new.op in ("stop", "custom") else new

    return vectors.rewrite(roots, plain)


def _uses(roots: Sequence[Value]) -> collections.Counter[Value]:
    return collections.Counter([*roots, *(own for value in vectors.in_order(roots) for own in value.args)])


def with_sums_in_products(roots: Sequence[Value]) -> list[Value]:
    """`x @ a + h @ b + bias` becomes one block that starts as the bias, and each product adds to it."""
    uses, late = _uses(roots), carried(roots)
    new_values: dict[Value, Value] = {}

    def terms(value: Value) -> list[Value]:
        parts = (terms(own) if own.op == "add" and uses[own] == 1 else [own] for own in value.args)
        return [term for part in parts for term in part]

    def can_add(term: Value) -> bool:
        return term.op in PRODUCTS and len(term.args) == 2 and uses[term] == 1

    def rule(old: Value, new: Value) -> Value:
        if old.op == "add" and any(map(can_add, found := terms(old))):
            first, *others = sorted(found, key=lambda term: (term in late, can_add(term)))

            def add(total: Value, term: Value) -> Value:
                own = new_values[term]
                return Value(own.op, own.size, [*own.args, total]) if can_add(term) else total + own

            new = functools.reduce(add, others, new_values[first])
        new_values[old] = new
        return new

    return vectors.rewrite(roots, rule)


def with_multiply_adds(roots: Sequence[Value]) -> list[Value]:
    uses, late = _uses(roots), carried(roots)

    def rule(old: Value, new: Value) -> Value:
        if new.op != old.op or old.op not in ("add", "sum", "sum_lines", "accumulate"):
            return new
        for index, (before, factors) in enumerate(zip(old.args, new.args, strict=True)):
            if factors.op == "multiply" and uses[before] == 1 and (before in late) == (old in late):
                if old.op == "add":
                    return vectors.apply("multiply_add", *factors.args, new.args[1 - index])
                return vectors.rebuilt(new, factors.args)
        return new

    return vectors.rewrite(roots, rule)


def total(terms: Sequence[Value], size: int) -> Value:
    return functools.reduce(operator.add, terms, vectors.constant(0, size))
