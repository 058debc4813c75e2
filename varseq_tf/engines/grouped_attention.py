"""Each query's weighted mean of its own row's values.

Rows of similar length are padded and run together, so memory follows the sum of each row's queries x keys.
An export takes no gradient, so it scores long rows a block of queries at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from varseq_tf import targets
from varseq_tf.flat import by_length, host, request_limits, segments

# One iteration of the loop costs about as much as this many more steps in each row, so short rows share a
# group.
_TURN = 32
_SCORES_IN_A_BLOCK = 2**24
_FORBIDDEN = -1e30  # not minus infinity, which would give NaN to a query with no keys

# It gets the weights, the numbers of their rows, and in a block how many queries came before.
Drop: TypeAlias = Callable[[tf.Tensor, tf.Tensor, tf.Tensor | None], tf.Tensor]


class Side(NamedTuple):
    """The queries, or the keys and values."""

    tensors: list[tf.Tensor]  # [steps, heads, features] each
    row_splits: tf.Tensor


class Bias(NamedTuple):
    """What is added to the scores. That of query i and key j is at `starts[row] + i * strides[row] + j`."""

    values: tf.Tensor  # [1 + pairs, heads or 1]. Padding reads the first line, which is zeros.
    starts: tf.Tensor
    strides: tf.Tensor
    queries: tf.Tensor  # how many each row has


class Rules(NamedTuple):
    # From [n, heads, Q, F] and [n, heads, K, F] to [n, heads, Q, K].
    score: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    drop: Drop
    causal: bool = False
    window: int | None = None  # A key must be fewer steps than this from its query.
    offsets: tf.Tensor | None = None  # for each row, how many keys come before its first query
    visible: tf.Tensor | None = None  # for each step of the keys
    bias: Bias | None = None


class Group(NamedTuple):
    """Rows that are padded alike. The first three are `[rows, heads, steps, features]`."""

    query: tf.Tensor
    key: tf.Tensor
    value: tf.Tensor
    is_key: tf.Tensor  # false for padding, and for a key that `Rules.visible` hides
    rows: tf.Tensor  # their numbers in the batch


class _Padded(NamedTuple):
    """One side, with its rows sorted by group and padded to their group's width."""

    pieces: list[tf.TensorArray]  # a piece for each group
    widths: tf.Tensor  # of each group
    slots: tf.Tensor  # where each head of each real step lies
    heads: int

    def read(self, group: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
        """Each as [rows, heads, steps, ...]."""
        flat, width = [piece.read(group) for piece in self.pieces], tf.gather(self.widths, group)
        return [tf.reshape(own, [rows, self.heads, width, *own.shape[1:]]) for own in flat]


def sides(
    tensors: list[tf.Tensor], splits: list[tf.Tensor], heads: int, key_heads: int, scale: float
) -> tuple[Side, Side]:
    """From queries, keys and values whose heads lie side by side, as `[steps, heads x features]`."""
    queries, keys, values = (
        tf.reshape(own, [-1, count, own.shape[1] // count])
        for own, count in zip(tensors, (heads, key_heads, key_heads), strict=True)
    )
    if heads != key_heads:
        served = [head * key_heads // heads for head in range(heads)]
        keys, values = (tf.gather(own, served, axis=1) for own in (keys, values))
    return Side([queries * scale], splits[0]), Side([keys, values], splits[1])


def bias_of(values: tf.Tensor, splits: list[tf.Tensor]) -> Bias:
    """From `[pairs, heads or 1]`, where each row's pairs lie query by query."""
    queries, keys = map(segments.lengths_of, splits)
    with host.scope():
        starts = segments.splits_of(queries * keys)[:-1] + 1
    return Bias(tf.pad(values, [[1, 0], [0, 0]]), starts, keys, queries)


def keep_all(weights: tf.Tensor, rows: tf.Tensor, first: tf.Tensor | None) -> tf.Tensor:
    """The `drop` of attention that has no dropout."""
    return weights


def traced_once() -> Callable[..., tuple[tf.Tensor, tf.RaggedTensor | None]]:
    """`attend` for one export, where calls of one shape share a trace. Its loop is most of a graph."""
    usual = attend.__wrapped__  # type: ignore[attr-defined]

    @tf.function(autograph=False)
    def shared(queries: Side, keys: Side, *rules: Any) -> tf.Tensor:
        return usual(queries, keys, Rules(dot_products, keep_all, *rules), with_weights=False)[0]

    def call(
        queries: Side, keys: Side, rules: Rules, *, with_weights: bool
    ) -> tuple[tf.Tensor, tf.RaggedTensor | None]:
        if with_weights or (rules.score, rules.drop) != (dot_products, keep_all):
            return usual(queries, keys, rules, with_weights=with_weights)
        return shared(queries, keys, *rules[2:]), None

    return call


def dot_products(query: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    return tf.matmul(query, key, transpose_b=True)


@targets.primitive
def attend(
    queries: Side, keys: Side, rules: Rules, *, with_weights: bool
) -> tuple[tf.Tensor, tf.RaggedTensor | None]:
    """The contexts `[query steps, heads, features]`, and the weights `[rows, heads, (queries), (keys)]`."""
    lengths = [segments.lengths_of(side.row_splits) for side in (queries, keys)]
    in_blocks, cost = targets.current().exporting and not with_weights, cost_of_a_pair(queries, keys, rules)
    if targets.current().exporting:
        pairs = tf.reduce_sum(tf.cast(lengths[0], tf.float32) * tf.cast(lengths[1], tf.float32))
        lengths = request_limits.attention(lengths, pairs * cost, in_blocks=in_blocks)
    order, counts = _groups(*lengths)
    starts, groups = segments.splits_of(counts), tf.size(counts)
    query_side, key_side = (_padded(side, order, starts) for side in (queries, keys))
    values = keys.tensors[1]
    _, heads, features = values.shape

    def body(group: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        rows, count = order[starts[group] : starts[group + 1]], counts[group]
        (query,), (key, value) = query_side.read(group, count), key_side.read(group, count)
        is_query, is_key = (
            tf.sequence_mask(tf.gather(own, rows), tf.shape(padded, tf.int64)[2])
            for own, padded in zip(lengths, (query, key), strict=True)
        )
        padded = Group(query, key, value, visible_keys(is_key, rows, keys, rules), rows)
        contexts, weights = (by_blocks(padded, rules, cost), None) if in_blocks else at_once(padded, rules)
        results = [tf.reshape(contexts, [-1, features])]
        if with_weights:
            results.append(real_weights(weights, is_query, is_key))
        return group + 1, [array.write(group, own) for array, own in zip(arrays, results, strict=True)]

    # The extra empty piece gives the results their shapes when there is no group.
    nothing = [tf.zeros([0, features], values.dtype)]
    nothing += [tf.zeros([0], values.dtype)] if with_weights else []
    empty = [by_length.array_like(own, groups + 1).write(groups, own) for own in nothing]
    _, arrays = tf.while_loop(
        lambda group, _: group < groups,
        body,
        (tf.constant(0), empty),
        parallel_iterations=1,
    )
    contexts = tf.reshape(segments.take(arrays[0].concat(), query_side.slots), [-1, heads, features])
    if not with_weights:
        return contexts, None
    return contexts, tables(arrays[1].concat(), heads, lengths, order)


def visible_keys(is_key: tf.Tensor, rows: tf.Tensor, keys: Side, rules: Rules) -> tf.Tensor:
    """`is_key`, which is `[rows, keys]`, without those that the rules hide."""
    if rules.visible is None:
        return is_key
    steps = tf.gather(keys.row_splits, rows)[:, None] + tf.range(tf.shape(is_key, tf.int64)[1])
    flags = tf.pad(tf.cast(rules.visible, tf.int32), [[1, 0]])  # Padding reads the first.
    return tf.gather(flags, (steps + 1) * tf.cast(is_key, tf.int64)) > 0


def at_once(group: Group, rules: Rules, first: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
    """The contexts and the weights. In a block, `first` says how many queries came before."""
    weights = _weigh(rules.score(group.query, group.key), group, rules, first)
    # Padded values are zeros, so a query with no keys has a zero context.
    return rules.drop(weights, group.rows, first) @ group.value, weights


def by_blocks(group: Group, rules: Rules, cost: int) -> tf.Tensor:
    """The contexts, in memory that grows with the steps and not with their square."""
    _, heads, _, features = group.value.shape
    count, queries, keys = tf.shape(group.query)[0], tf.shape(group.query)[2], tf.shape(group.key)[2]
    size = tf.maximum(_SCORES_IN_A_BLOCK // cost // tf.maximum(count * keys, 1), 1)

    def block(done: tf.Tensor, array: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        # ONNX collects only results of one shape, so the last block repeats its last query.
        chosen = tf.minimum(done * size + tf.range(size), queries - 1)
        part = group._replace(query=tf.gather(group.query, chosen, axis=2))
        return done + 1, array.write(done, tf.transpose(at_once(part, rules, done * size)[0], [2, 0, 1, 3]))

    def in_a_loop() -> tf.Tensor:
        blocks = (queries + size - 1) // size
        array = tf.TensorArray(group.value.dtype, blocks, element_shape=[None, None, heads, features])
        _, array = tf.while_loop(lambda done, _: done < blocks, block, (0, array), parallel_iterations=1)
        contexts = tf.reshape(array.stack(), [-1, count, heads, features])[:queries]
        return tf.transpose(contexts, [1, 2, 0, 3])

    contexts = tf.cond(queries <= size, lambda: at_once(group, rules)[0], in_a_loop)
    return segments.with_shape(contexts, [None, heads, None, features])


def cost_of_a_pair(queries: Side, keys: Side, rules: Rules) -> int:
    """How many numbers a query and a key take: one a head, or in additive attention one a feature."""
    query, key = queries.tensors[0], keys.tensors[0]
    if rules.score is dot_products or not targets.current().exporting:
        return int(query.shape[1])
    steps = 2**16  # so many that the table of pairs is the largest tensor
    specs = [tf.TensorSpec([1, side.shape[1], steps, side.shape[2]], side.dtype) for side in (query, key)]
    graph = tf.function(rules.score, autograph=False).get_concrete_function(*specs).graph
    sizes = [tensor.shape.num_elements() or 0 for op in graph.get_operations() for tensor in op.outputs]
    return int(max(max(sizes) // steps**2, query.shape[1]))


def real_weights(weights: tf.Tensor, is_query: tf.Tensor, is_key: tf.Tensor) -> tf.Tensor:
    real = tf.broadcast_to(is_query[:, None, :, None] & is_key[:, None, None], tf.shape(weights))
    return segments.take(tf.reshape(weights, [-1]), tf.where(tf.reshape(real, [-1]))[:, 0])


def tables(weights: tf.Tensor, heads: int, lengths: list[tf.Tensor], order: tf.Tensor) -> tf.RaggedTensor:
    """The ragged weights `[rows, heads, (queries), (keys)]`, from the flat ones of the rows in `order`."""
    sizes = tf.gather(tf.stack([tf.ones_like(lengths[0]) * heads, *lengths], 1), order)
    blocks = by_length.Rows(segments.with_shape(weights, [None]), sizes, (heads, None, None))
    return by_length.in_input_order(blocks, order, tf.size(order, tf.int64))


def _groups(queries: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows sorted by group, and the number in each. The bounds are 16, 40, 76, 130, ..."""

    def size_class(lengths: tf.Tensor) -> tf.Tensor:
        cost = tf.cast(tf.maximum(lengths, 1) + _TURN, tf.float64) / _TURN
        return tf.cast(tf.math.ceil(tf.math.log(cost) / math.log(1.5)), tf.int32)

    _, group, counts = tf.unique_with_counts(size_class(queries) * 2**10 + size_class(keys))
    return tf.cast(tf.argsort(group, stable=True), tf.int64), tf.cast(counts, tf.int64)


def _padded(side: Side, order: tf.Tensor, starts: tf.Tensor) -> _Padded:
    lengths, group = segments.lengths_of(side.row_splits), segments.row_ids(starts)
    widths = tf.maximum(tf.math.segment_max(tf.gather(lengths, order), group), 1)
    heads = side.tensors[0].shape[1]
    # Each head's steps lie together, so the loop needs no transposes.
    splits = segments.splits_of(tf.gather(widths, group) * heads)
    first, width = (
        segments.put(own, order, tf.size(order)) for own in (splits[:-1], tf.gather(widths, group))
    )
    in_first_head, _ = segments.ranges(first, first + lengths)
    strides = tf.gather(width, segments.row_ids(side.row_splits))
    slots = tf.reshape(in_first_head[:, None] + strides[:, None] * tf.range(heads, dtype=tf.int64), [-1])
    sizes = tf.pad(segments.lengths_of(starts) * widths * heads, [[0, 1]])
    tensors = [tf.reshape(own, [-1, own.shape[2]]) for own in side.tensors]
    pieces = [by_length.split(tf.math.unsorted_segment_sum(own, slots, splits[-1]), sizes) for own in tensors]
    return _Padded(pieces, widths, slots, heads)


def _padded_bias(bias: Bias, group: Group, first: tf.Tensor | None) -> tf.Tensor:
    """The group's part, as `[rows, heads or 1, queries, keys]`."""
    starts, strides, counts = (tf.gather(column, group.rows)[:, None, None] for column in bias[1:])
    queries, keys = (tf.range(tf.shape(side, tf.int64)[2]) for side in (group.query, group.key))
    queries = (queries if first is None else queries + tf.cast(first, tf.int64))[:, None]
    real = (queries < counts) & group.is_key[:, None]
    pairs = (starts + queries * strides + keys) * tf.cast(real, tf.int64)
    return tf.transpose(segments.take(bias.values, pairs), [0, 3, 1, 2])


def _weigh(scores: tf.Tensor, group: Group, rules: Rules, first: tf.Tensor | None) -> tf.Tensor:
    usable, shape = group.is_key[:, None, None], tf.shape(scores)
    if rules.causal or rules.window:
        behind = tf.range(shape[2])[:, None] - tf.range(shape[3])
        behind = behind if first is None else behind + first
        if rules.offsets is not None:
            behind += tf.cast(tf.gather(rules.offsets, group.rows), tf.int32)[:, None, None, None]
        usable = usable & (behind >= 0) if rules.causal else usable
        usable = usable & (tf.abs(behind) < rules.window) if rules.window else usable
    if rules.bias is None:
        weights = tf.nn.softmax(scores + tf.cast(~usable, scores.dtype) * _FORBIDDEN)
    else:
        # A finite bias may lie below `_FORBIDDEN`, so each query's best score is moved to 0 first.
        bias, lowest = _padded_bias(rules.bias, group, first), tf.constant(scores.dtype.min, scores.dtype)
        usable, scores = usable & ~(bias < lowest), scores + bias
        best = tf.stop_gradient(tf.reduce_max(tf.where(usable, scores, lowest), 3, keepdims=True))
        weights = tf.nn.softmax(tf.where(usable, scores - best, tf.constant(_FORBIDDEN, scores.dtype)))
    if rules.visible is None and rules.bias is None and not rules.window:
        return weights
    return weights * tf.cast(tf.reduce_any(usable, 3, keepdims=True), weights.dtype)
