"""`matmul` and `einsum`."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from varseq_tf.batching import aligning, values
from varseq_tf.batching.calling import Call
from varseq_tf.batching.copying import Node
from varseq_tf.batching.lengths import Length
from varseq_tf.batching.refusing import need
from varseq_tf.batching.rules import attention_tables, layout, reductions
from varseq_tf.batching.rules.table import rule
from varseq_tf.batching.values import ROW, Value
from varseq_tf.flat import grid, host, row_maths, segments

# Each step gets a product of its own, unless that takes this many times the memory of the step.
_MOST_GROWTH = 8
_TILE = 16
_LEAD = "Z"
_Dims = dict[str, Any]  # the axis that each letter stands for


class _Factor(NamedTuple):
    value: Value
    term: str  # a letter for each axis

    @property
    def steps(self) -> str:
        return "".join(self.term[axis] for axis in self.value.step_axes)

    @property
    def features(self) -> str:
        return _without(self.term, self.steps)

    def arranged(self, term: str, dims: _Dims) -> Value:
        """With these axes in this order. It is repeated along those that it lacks."""
        value = values.transposed(self.value, [self.term.index(c) for c in term if c in self.term])
        value = values.reshaped(value, [dims[c] if c in self.term else 1 for c in term])
        return aligning.broadcast(value, [dims[c] for c in term])


def _without(term: str, letters: str) -> str:
    return "".join(c for c in term if c not in letters)


def _among(term: str, letters: str) -> str:
    return "".join(c for c in term if c in letters)


def _terms(node: Node, ranks: Sequence[int]) -> list[str]:
    if node.type == "Einsum":
        terms = node.attribute("equation").decode().replace("->", ",").split(",")
    else:
        options = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
        flips = list(map(node.attribute, options))
        need(not (node.outputs[0].dtype.is_complex and any(flips)))
        terms = ["..." + ("ji" if flips[0] else "ij"), "..." + ("kj" if flips[1] else "jk"), "...ik"]
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
    spare = _without(string.ascii_letters, "".join(terms))[: max(hidden)]
    counts = zip(terms, [*hidden, len(spare)], strict=True)
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in counts]
    need(all(len(set(term)) == len(term) for term in terms))
    names = dict(zip(dict.fromkeys("".join(terms)), string.ascii_lowercase, strict=False))
    return ["".join(map(names.__getitem__, term)) for term in terms]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def product(call: Call, node: Node, *inputs: Value) -> Value:
    need(all(None not in value.dims and value.dtype == node.outputs[0].dtype for value in inputs))
    *terms, result = _terms(node, [len(value.dims) for value in inputs])
    if len(inputs) == 1:
        inputs, terms = (*inputs, values.filled(call.run.rows, [], 1, inputs[0].dtype)), [*terms, ""]
    axes = {c: [term.index(c) if c in term else None for term in terms] for c in "".join(terms)}
    pairs = list(zip(aligning.joined(inputs, list(axes.values())), terms, strict=True))
    dims = {c: aligning.merged([x.dims[term.index(c)] for x, term in pairs if c in term]) for c in axes}
    factors = []
    for (value, term), other in zip(pairs, terms[::-1], strict=True):
        value = reductions.reduced("Sum", value, list(map(term.index, _without(term, other + result))))
        ones = [axis for axis, dim in enumerate(value.dims) if dim in (1, ROW)]
        factors.append(_Factor(layout.squeezed(value, ones), _without(term, "".join(term[n] for n in ones))))
    kept = "".join(c for c in result if dims[c] not in (1, ROW))
    found = _attended(call, factors, kept, dims) or _multiplied(call, factors, kept, dims)
    return values.reshaped(found, [dims[c] for c in result])


def _size(term: str, dims: _Dims) -> int:
    return math.prod(values.fixed([dims[c] for c in term]))


def _multiplied(call: Call, factors: Sequence[_Factor], result: str, dims: _Dims) -> Value:
    first, second = sorted(factors, key=lambda factor: (-len(factor.steps), factor.value.shared))
    steps = first.steps + _without(second.steps, first.steps)
    features, kept = _without(result, steps), _among(result, steps)
    longest = [f for f in factors if len(f.steps) == len(first.steps) and not f.value.shared]
    most = _MOST_GROWTH * max(_size(factor.term, dims) for factor in longest)
    is_small = second.value.shared or second.steps == steps or _size(second.term, dims) <= most
    is_small &= set(steps) <= set(result) or _size(features, dims) <= most
    is_nested = any(length.parent for length in first.value.lengths)
    if steps == first.steps and (is_small or is_nested or (len(steps) == 1 and first.value.is_chunk)):
        found = _at_each_step(call, first, second, features, dims)
        summed = [axis for axis, c in enumerate(steps) if c not in result]
        found = layout.squeezed(reductions.reduced("Sum", found, summed), summed)
        return _Factor(found, _among(steps, result) + features).arranged(result, dims)
    need(len(steps) <= 2 and not any(dims[c].parent for c in steps))
    tiled = functools.partial(_in_tiles, factors, kept + _without(steps, kept), kept, features, dims)
    shape, dtype = [dims[c] for c in kept + features], first.value.dtype
    found = Value(call.run.rows, shape, dtype, tiled if len(kept) == 2 else tiled())
    depth = features + _without(_among(first.features, second.features), result)
    are_sides = all(len(factor.steps) == 1 and not _without(factor.features, depth) for factor in factors)
    if len(kept) == 2 and are_sides and dtype.is_floating:
        a, b = (f.arranged(f.steps + depth, dims) for f in sorted(factors, key=lambda f: kept.index(f.steps)))
        found.scores = attention_tables.Scores(a, b, _size(features, dims))
    return _Factor(found, kept + features).arranged(result, dims)


def _at_each_step(call: Call, first: _Factor, second: _Factor, features: str, dims: _Dims) -> Value:
    """The result has the first's steps, and then the features."""
    lengths, shape = [dims[c] for c in first.steps], [dims[c] for c in features]
    left = first.arranged(first.steps + first.features, dims)
    inner = _among(first.features, second.features)
    if second.value.shared and not _among(inner, features):
        outer, columns = _without(first.features, inner), _without(second.features, inner)
        steps = tf.reshape(first.arranged(first.steps + outer + inner, dims).data, [-1, _size(inner, dims)])
        kernel = second.arranged(inner + columns, dims).data
        kernel = values.shape_data(kernel, [_size(inner, dims), _size(columns, dims)], has_lead=False)
        data = call.run.known.multiply(steps, kernel, call)
        data = values.shape_data(data, [dims[c] for c in outer + columns])
        found = left.like(data, [dims[c] for c in first.steps + outer + columns])
        return _Factor(found, first.steps + outer + columns).arranged(first.steps + features, dims)
    letters = "".join(dict.fromkeys(features + first.features + second.features))
    if _size(letters, dims) <= _MOST_GROWTH * max(_size(factor.term, dims) for factor in (first, second)):
        # Many tiny matrix products take longer than this.
        term = first.steps + letters
        parts = [f.arranged(term, {c: dims[c] if c in f.term else 1 for c in term}) for f in (first, second)]
        summed = list(range(len(first.steps + features), len(term)))
        return layout.squeezed(reductions.reduced("Sum", aligning.apply(tf.multiply, *parts), summed), summed)
    right = second.value if second.value.shared else second.arranged(first.steps + second.features, dims)
    equation = f"{_LEAD}{first.features},{_LEAD * (not right.shared)}{second.features}->{_LEAD}{features}"
    return left.like(tf.einsum(equation, left.data, right.data), [*lengths, *shape])


def _tiles(length: Length) -> tuple[Length, tf.Tensor, tf.Tensor]:
    def make() -> tuple[Length, tf.Tensor, tf.Tensor]:
        splits, steps, places = row_maths.tiles(length.splits, _TILE)
        return Length(length.rows, lambda: segments.lengths_of(splits)), steps, places

    return length.kept("tiles", make)


def _in_tiles(factors: Sequence[_Factor], steps: str, kept: str, features: str, dims: _Dims) -> tf.Tensor:
    """Rows are cut into small tiles, and each tile, or pair of tiles, is one entry of a batched product."""
    lengths: list[Length] = [dims[c] for c in steps]
    total = values.lead_of(lengths).total
    if any(length.is_chunk for length in lengths[len(kept) :]):
        lengths[0].rows.refuse("it sums over all the steps")
    (tiles, slots, places), *other = map(_tiles, lengths)
    pairs = other[0][0].under(tiles) if other else None
    with host.scope():
        found = {steps[0]: slots if pairs is None else tf.gather(slots, pairs.owners), "": tiles.owners}
        if pairs is not None:
            found[steps[1]] = tf.gather(other[0][1], other[0][0].columns_under(tiles))
            found[""] = pairs.at_steps(tiles.owners)
    operands, terms = [], []
    for factor in factors:
        held = _among(steps, factor.steps)
        value = values.for_each_row(factor.arranged(held + factor.features, dims))
        with host.scope():
            if len(held) == 2:
                a, b = found[steps[0]][:, :, None], found[steps[1]][:, None]
                firsts = tf.gather(lengths[1].splits, found[""])[:, None, None]
                index = tf.gather(values.lead_of(lengths).splits, a) + b - firsts
                found[held] = tf.where((a < lengths[0].total) & (b < lengths[1].total), index, total)
        operands.append(segments.take(grid.with_filler(value.data, 0), found[held]))
        terms.append(_LEAD + held + factor.features)
    data = tf.einsum(f"{','.join(terms)}->{_LEAD}{kept}{features}", *operands)
    shape = [-1, *(dims[c] for c in features)]
    if len(kept) == 2 and pairs is not None:
        table = lengths[1].under(lengths[0])
        with host.scope():
            tile = segments.quotient(places, _TILE)
            starts = (tf.gather(pairs.splits, tile) * _TILE + places - tile * _TILE) * _TILE
            skipped = segments.quotient(table.times, _TILE) * (_TILE**2 - _TILE)
            places = table.at_steps(starts) + table.times + skipped
        return segments.take(tf.reshape(data, shape), places)
    for summed in ([] if pairs is None else [pairs]) + ([] if kept else [tiles]):
        data = reductions.widely(functools.partial(row_maths.total, row_splits=summed.splits), data)
    return segments.take(tf.reshape(data, shape), places) if kept else data


def _attended(call: Call, factors: Sequence[_Factor], result: str, dims: _Dims) -> Value | None:
    """If these are the weights of attention and its values, the contexts."""
    weights, other = sorted(factors, key=lambda factor: -len(factor.steps))
    scores = weights.value.scores
    if scores is None or scores.keys is None or len(weights.steps) != 2:
        return None
    key, query, heads = weights.steps[scores.keys], weights.steps[1 - scores.keys], weights.features
    width = _without(other.features, heads)
    if other.steps != key or set(result) != set(query + heads + width):
        return None
    scores = scores if scores.keys else scores.swapped()
    contexts = scores.attend(call, dims[query], other.arranged(key + heads + width, dims))
    shape = [dims[c] for c in query + heads + width]
    found = Value(call.run.rows, shape, contexts.dtype, values.shape_data(contexts, shape[1:]))
    return _Factor(found, query + heads + width).arranged(result, dims)
