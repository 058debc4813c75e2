"""Hidden keys and a bias in both forms of attention, against PyTorch on each row alone."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import FAILURES, all_close, close

from varseq_tf.engines import attending
from varseq_tf.engines.native import step_ops
from varseq_tf.engines.native.attention_op import Heads

LOWEST = np.finfo("float32").min
both_forms = pytest.mark.parametrize("native", [True, False])


def problem(queries, keys, heads, columns, dtype="float32"):
    """The queries, keys, values and bias, and then the splits."""
    random = np.random.default_rng(0)
    shapes = [(sum(queries), heads.heads * 5), *((sum(keys), heads.key_heads * n) for n in (5, 3))]
    shapes.append((int(np.dot(queries, keys)), columns))
    splits = [tf.constant(np.cumsum([0, *lengths]), tf.int64) for lengths in (queries, keys)]
    return [random.standard_normal(shape).astype(dtype) for shape in shapes], splits


def reference(tensors, queries, keys, heads, offsets, visible, kept):
    rows, pairs = [], [a * b for a, b in zip(queries, keys, strict=True)]
    sizes = (queries, keys, keys, pairs, keys, queries)
    parts = [whole.split(n) for whole, n in zip([*tensors, visible, kept], sizes, strict=True)]
    for query, key, value, bias, shown, factors, offset in zip(*parts, offsets, strict=True):
        key, value = (
            side.unflatten(1, (heads.key_heads, -1)).repeat_interleave(heads.heads // heads.key_heads, 1)
            for side in (key, value)
        )
        bias = bias.reshape(len(query), len(key), bias.shape[1]).transpose(1, 2)
        scores = torch.einsum("qhd,khd->qhk", query.unflatten(1, (heads.heads, -1)), key) * heads.scale + bias
        behind = (torch.arange(len(query))[:, None] + offset - torch.arange(len(key)))[:, None]
        allowed = (behind.abs() < (heads.window or 999)) & ((behind >= 0) | (not heads.causal))
        allowed = allowed & shown & (bias > -np.inf)
        weights = scores.masked_fill(~allowed, -1e9).softmax(2) * allowed * factors[..., : len(key)]
        rows.append(torch.einsum("qhk,khd->qhd", weights, value).flatten(1))
    return torch.cat(rows)


def check(native, heads, columns, *, hides=True, second=False, dtype="float32"):
    queries, keys, random = [140, 0, 3, 5, 2], [150, 2, 0, 7, 3], np.random.default_rng(1)
    arrays, splits = problem(queries, keys, heads, columns or 1, dtype)
    arrays[3][random.random(arrays[3].shape) < 0.3] = -np.inf
    arrays[3][:150] = -np.inf  # all that the first query has
    arrays[3] = arrays[3] if columns else np.zeros_like(arrays[3])
    visible = (random.random(sum(keys)) < 0.7) | (not hides)
    visible[:2] = visible[48:100] = visible[-3:] = not hides
    offsets, seed = [9, 0, 0, 2, 1] if heads.causal else [0] * 5, tf.constant([3, 4], tf.int64)
    kept = np.asarray(step_ops.drop(tf.ones([sum(queries), heads.heads, 150]), seed, heads.rate))
    peers = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    contexts = reference(peers, queries, keys, heads, offsets, torch.tensor(visible), torch.tensor(kept))
    tensors = list(map(tf.constant, arrays[: 4 if columns else 3]))
    peers = peers[: len(tensors)]
    with tf.GradientTape() as outer:
        outer.watch(tensors if second else [])
        with tf.GradientTape() as inner:
            inner.watch(tensors)
            got = attending.attend(
                tensors[:3],
                splits,
                heads,
                native=native,
                offsets=tf.constant(offsets, tf.int64) if heads.causal else None,
                seed=seed if heads.rate else None,
                visible=tf.constant(visible) if hides else None,
                bias=tensors[3] if columns else None,
            )
            total = tf.reduce_sum(tf.sin(got))
        firsts = inner.gradient(total, tensors)
        penalty = tf.add_n([tf.reduce_sum(first**2) for first in firsts])
    expected = torch.autograd.grad(contexts.sin().sum(), peers, create_graph=True)
    tolerance = 2e-5 if dtype == "float32" else 1e-10
    all_close([got, *firsts], [result.detach() for result in (contexts, *expected)], tolerance)
    if second:
        seconds = torch.autograd.grad(sum((first**2).sum() for first in expected), peers)
        all_close(outer.gradient(penalty, tensors), seconds, 10 * tolerance)


CASES = [
    (Heads(4, 2, 0.4), 4, False),
    (Heads(4, 2, 0.4, causal=True, window=60), 1, True),
    (Heads(2, 1, 0.4, window=9), 2, True),
    (Heads(2, 2, 0.4, causal=True), 0, True),
]


def test_the_native_op(instruction_set):
    for heads, columns, hides in CASES:
        check(True, heads._replace(rate=0.3 if heads.window else 0.0), columns, hides=hides)


@pytest.mark.parametrize(("heads", "columns", "hides"), CASES)
def test_the_tensorflow_form(heads, columns, hides):
    check(False, heads, columns, hides=hides, dtype="float64" if heads.causal else "float32")


@both_forms
def test_a_graph_for_any_number_of_pairs(native):
    heads = Heads(2, 1, 0.4, window=3)
    arrays, splits = problem([20, 0, 2], [20, 1, 3], heads, 2)

    def step(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            got = attending.attend(tensors[:3], splits, heads, native=native, bias=tensors[3])
        return got, *tape.gradient(got, tensors)

    traced = tf.function(step, [tf.TensorSpec([None, array.shape[1]]) for array in arrays], autograph=False)
    all_close(traced(*arrays), step(*map(tf.constant, arrays)))


def test_second_derivatives():
    check(True, Heads(4, 2, 0.4, causal=True, window=60, rate=0.3), 1, second=True)


def test_the_gradient_of_a_bias_is_made_only_if_it_is_wanted():
    heads = Heads(2, 2, 0.4)
    arrays, splits = problem([3], [4], heads, 2)
    tensors = list(map(tf.constant, arrays))

    def second(count):
        with tf.GradientTape() as outer:
            outer.watch(tensors)
            with tf.GradientTape() as inner:
                inner.watch(tensors[:count])
                got = attending.attend(tensors[:3], splits, heads, native=True, bias=tensors[3])
            first = inner.gradient(got, tensors[:count])[0]
        return outer.gradient(first, tensors[3])

    close(second(3), second(4))
    for count in (3, 4):

        def first(count=count):
            with tf.GradientTape() as tape:
                tape.watch(tensors[:count])
                got = attending.attend(tensors[:3], splits, heads, native=True, bias=tensors[3])
            return tape.gradient(got, tensors[:count])

        ops = tf.function(first, autograph=False).get_concrete_function().graph.get_operations()
        assert [len(op.outputs) for op in ops if op.type == "VarseqAttentionGrad"] == [count]


@both_forms
@pytest.mark.parametrize("low", [-1e9, 0.7 * LOWEST, LOWEST])
def test_a_low_bias_does_not_hide(low, native):
    heads = Heads(1, 1, 0.4, causal=True)
    (*arrays, bias), splits = problem([60], [60], heads, 1)
    tensors = [*map(tf.constant, arrays), tf.fill(bias.shape, np.float32(low))]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        got = attending.attend(tensors[:3], splits, heads, native=native, bias=tensors[3])
    weights = np.tri(60) / np.arange(1, 61)[:, None]
    close(got, weights @ arrays[2])
    *_, of_values, of_bias = tape.gradient(got, tensors)
    close(of_values, weights.T @ np.ones((60, 3)))
    close(of_bias, (weights * (arrays[2].sum(1) - np.sum(got, 1)[:, None])).reshape(-1, 1))


@both_forms
@pytest.mark.parametrize(("queries", "keys"), [([], []), ([2, 0], [0, 3]), ([2], [0])])
def test_no_pairs(queries, keys, native):
    heads = Heads(2, 1, 0.4, window=2, rate=0.5)
    arrays, splits = problem(queries, keys, heads, 2)
    tensors = list(map(tf.constant, arrays))
    given = {"seed": tf.constant([1, 2], tf.int64), "visible": tf.ones(sum(keys), tf.bool)}
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        got = attending.attend(tensors[:3], splits, heads, native=native, bias=tensors[3], **given)
    close(got, np.zeros((sum(queries), 6)))
    all_close(tape.gradient(got, tensors, unconnected_gradients="zero"), list(map(np.zeros_like, arrays)))


@both_forms
def test_a_row_does_not_read_the_bias_of_another(native):
    heads = Heads(1, 1, 0.4)
    (*arrays, bias), splits = problem([3, 2, 3], [3, 2, 3], heads, 1)
    bias[:9] = bias[13:] = np.nan
    tensors = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        got = attending.attend(tensors, splits, heads, native=native, bias=tf.constant(bias))
    for result in (got, *tape.gradient(got, tensors)):
        assert np.isfinite(result[3:5]).all() and np.isnan(result[:3]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dropout_in_the_tensorflow_form_follows_the_seed(dtype):
    # The window cuts the row into blocks. Each query sees one key, and so shows whether it was dropped.
    ones, splits = tf.ones([1000, 1], dtype), tf.constant([0, 1000], tf.int64)
    heads = Heads(1, 1, 1.0, window=1, rate=0.25)
    first, again, other = (
        attending.attend([ones] * 3, [splits] * 2, heads, native=False, seed=tf.constant(seed, tf.int64))
        for seed in ([1, 2], [1, 2], [1, 3])
    )
    close(np.unique(first), [0, 4 / 3])
    assert np.array_equal(first, again) and abs(np.mean(first) - 1) < 0.08
    assert 0.3 < np.mean(first != other) < 0.45


@both_forms
@pytest.mark.parametrize(
    ("name", "wrong"),
    [("visible", np.ones(3, bool)), ("bias", np.ones((11, 2))), ("bias", np.ones((12, 3)))],
)
def test_wrong_shapes_are_refused(name, wrong, native):
    heads = Heads(2, 2, 0.4)
    arrays, splits = problem([3], [4], heads, 2)
    with pytest.raises(FAILURES, match=f"`{name}`"):
        attending.attend(
            list(map(tf.constant, arrays[:3])), splits, heads, native=native, **{name: tf.constant(wrong)}
        )
