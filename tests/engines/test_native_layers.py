"""The native ops of attention, convolution, Dense, layer normalization and dropout, against PyTorch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import all_close, close, draw, python, randomize

import varseq_tf as vs
from varseq_tf.engines.native import attention_op, library, step_ops


def splits_of(lengths):
    return tf.constant(np.cumsum([0, *lengths]), tf.int64)


def compare(ours, reference, arrays, tolerance=2e-5):
    """Values, gradients, and the gradients of a function of those."""
    tensors = list(map(tf.constant, arrays))
    peers = [torch.tensor(own, dtype=torch.float64, requires_grad=True) for own in arrays]
    expected = reference(*peers)
    factor = np.random.default_rng(1).standard_normal(expected.shape).astype("float32")
    with tf.GradientTape() as outer:
        outer.watch(tensors)
        with tf.GradientTape() as inner:
            inner.watch(tensors)
            got = ours(*tensors)
            total = tf.reduce_sum(got * factor + 0.1 * got**2)
        firsts = inner.gradient(total, tensors)
        penalty = tf.add_n([tf.reduce_sum(own**2) for own in firsts])
    total = (expected * torch.tensor(factor) + 0.1 * expected**2).sum()
    expected_firsts = torch.autograd.grad(total, peers, create_graph=True)
    expected_seconds = torch.autograd.grad(sum((own**2).sum() for own in expected_firsts), peers)
    all_close([got, *firsts], [own.detach() for own in (expected, *expected_firsts)], tolerance)
    all_close(outer.gradient(penalty, tensors), expected_seconds, 10 * tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_attention_on_random_problems(seed, instruction_set):
    random = np.random.default_rng([seed, library.INSTRUCTION_SETS.index(library.instruction_set())])
    key_heads, group, depth, width = map(int, random.integers(1, [3, 3, 20, 70]))
    count, queries, keys = (
        key_heads * group,
        [*random.integers(0, 140, 2), 0, 3],
        [*random.integers(1, 140, 2), 2, 0],
    )
    heads = attention_op.Heads(
        count, key_heads, 0.3, seed % 2 == 1, [0, 0, 9, 60][seed], [0.0, 0.3][seed % 3 > 0]
    )
    offsets = [int(random.integers(own + 1)) for own in keys] if seed == 3 else [0] * 4
    key = tf.constant([5, seed], tf.int64)
    kept = np.asarray(step_ops.drop(tf.ones([sum(queries), count, max(keys)]), key, heads.rate))

    def reference(*tensors):
        rows = []
        for query, own_keys, values, mask, offset in zip(
            *(own.split(list(map(int, n))) for own, n in zip(tensors, (queries, keys, keys), strict=True)),
            torch.tensor(kept).split(list(map(int, queries))),
            offsets,
            strict=True,
        ):
            own_keys, values = (
                own.unflatten(1, (key_heads, -1)).repeat_interleave(group, 1) for own in (own_keys, values)
            )
            scores = torch.einsum("qhd,khd->qhk", query.unflatten(1, (count, -1)), own_keys) * heads.scale
            behind = (torch.arange(len(query))[:, None] + offset - torch.arange(len(values)))[:, None]
            allowed = (behind.abs() < (heads.window or 999)) & ((behind >= 0) | (not heads.causal))
            weights = scores.masked_fill(~allowed, -1e9).softmax(2) * allowed * mask[..., : len(values)]
            rows.append(torch.einsum("qhk,khd->qhd", weights, values).flatten(1))
        return torch.cat(rows)

    def ours(*tensors):
        given = tf.constant(offsets, tf.int64) if seed == 3 else None
        return attention_op.attend(
            tensors, [splits_of(queries), splits_of(keys)], heads, given, key if heads.rate else None
        )

    shapes = [(sum(queries), count * depth), (sum(keys), key_heads * depth), (sum(keys), key_heads * width)]
    compare(ours, reference, [random.standard_normal(shape, np.float32) for shape in shapes])


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
@pytest.mark.parametrize("seed", range(3))
def test_convolution_on_random_problems(seed, padding, instruction_set):
    random = np.random.default_rng(
        [seed, len(padding), library.INSTRUCTION_SETS.index(library.instruction_set())]
    )
    features, columns, taps, dilation, stride = map(int, random.integers(1, [40, 90, 6, 4, 4]))
    window, lengths = step_ops.Window(taps, dilation, stride if seed else 1, padding), [0, 700, 1, 3, 40, 0]
    reach = (taps - 1) * dilation

    def reference(values, kernel, bias):
        rows = []
        for row in values.split(lengths):
            missing = max((-(-len(row) // window.stride) - 1) * window.stride + reach + 1 - len(row), 0)
            ends = {"valid": (0, 0), "causal": (reach, 0), "same": (missing // 2, missing - missing // 2)}[
                padding
            ]
            if len(row) and len(row) + sum(ends) > reach:
                padded = torch.nn.functional.pad(row.T, ends)
                rows.append(torch.conv1d(padded, kernel.permute(2, 1, 0), bias, window.stride, 0, dilation).T)
        return torch.cat(rows).relu() if seed == 1 else torch.cat(rows)

    def ours(*tensors):
        return step_ops.convolve(*tensors, relu=seed == 1, row_splits=splits_of(lengths), window=window)

    shapes = [(sum(lengths), features), (taps, features, columns), (columns,)]
    compare(ours, reference, [0.3 * random.standard_normal(shape, np.float32) for shape in shapes])


@pytest.mark.parametrize(("features", "columns"), [(32, 48), (300, 5)])
def test_dense_and_normalization(features, columns, instruction_set):
    values, kernel, gamma, beta = *draw([600], features), *draw([features], columns), *draw([features] * 2)
    compare(lambda x, w: step_ops.convolve(x, w, None), torch.matmul, [values, kernel])
    compare(
        lambda *tensors: step_ops.normalize(*tensors, 1e-3),
        lambda x, *weights: torch.layer_norm(x, [features], *weights, eps=1e-3),
        [3 * values + 20, gamma, beta],
    )


def test_dropout_is_fair_and_its_draws_are_unrelated(instruction_set):
    masks = [
        np.asarray(step_ops.drop(tf.ones([1000, 203]), tf.constant(own, tf.int64), 0.25))
        for own in ([1, 0], [1, 1], [2, 0])
    ]
    np.testing.assert_allclose(np.unique(masks), [0, 4 / 3], rtol=1e-6)
    first, *others = ((own - 1) * 3**0.5 for own in masks)  # Each number has a mean of 0 and a variance of 1.
    lines, columns = first[1:] * first[:-1], first[:, 1:] * first[:, :-1]
    for product in (first, lines, columns, lines[:, 1:] * lines[:, :-1], *(first * own for own in others)):
        assert abs(product.mean()) < 4 / product.size**0.5
    for axis in (0, 1):
        assert 0.85 < first.mean(axis).std() * first.shape[axis] ** 0.5 < 1.15


def encoder(dropout=0.0):
    x = keras.Input((None, 3), ragged=True)
    h = keras.layers.Dense(8, "relu")(keras.layers.Conv1D(8, 3, padding="causal", activation="tanh")(x))
    h += keras.layers.GroupQueryAttention(3, 4, 2, dropout=dropout)(h, h, use_causal_mask=True)
    h = keras.layers.LayerNormalization(center=False)(keras.layers.Dropout(dropout)(h))
    return randomize(
        vs.Model(x, vs.layers.MultiHeadAttention(2, 4, use_bias=False)(h, h, use_causal_mask=True))
    )


def native_ops(function, *args, **options):
    graph = tf.function(function, **options).get_concrete_function(*args).graph
    return {op.type.removeprefix("Varseq") for op in graph.get_operations() if op.type.startswith("Varseq")}


def test_which_graphs_hold_the_ops():
    model, x = encoder(0.1), vs.ragged(draw([4, 0, 2], 3))
    assert native_ops(lambda: model(x, training=True)) == {
        "Attention",
        "Convolution",
        "Normalization",
        "Dropout",
    }
    assert native_ops(lambda: model(x)) == {"Attention"}
    layer, dense = model.layers[-1], tf.ones([2, 3, 8])
    assert not native_ops(lambda: layer(dense, dense, training=True), jit_compile=True)
    assert "Attention" not in native_ops(lambda: layer(dense, dense, return_attention_scores=True))


def test_a_gpu_keeps_tensorflows_operations(gpu_host):
    model, x = encoder(0.1), vs.ragged(draw([4, 2], 3))
    assert not native_ops(lambda: model(x, training=True))


def test_seeded_runs_repeat_and_each_call_draws_anew():
    def run():
        keras.utils.set_random_seed(3)
        model = encoder(0.3)
        return [model(vs.ragged(draw([9, 4], 3)), training=True).values for _ in range(2)]

    first, second = run(), run()
    np.testing.assert_array_equal(first, second)
    assert not np.allclose(*first)


def test_a_row_has_the_same_bits_in_any_batch_whatever_the_others_hold():
    model, rows = encoder(), draw([300, 70, 5], 3)
    rows[0][:] = np.nan
    together = model(vs.ragged(rows))
    assert np.isnan(together[0]).all()
    close(together[1], model(vs.ragged(rows[1:2]))[0], 1e-6)
    layer, rows = model.layers[-1], draw([300, 70, 5], 8)
    np.testing.assert_array_equal(*(layer(own, own)[-1] for own in (vs.ragged(rows), vs.ragged(rows[2:]))))


@pytest.mark.slow
def test_forward_mode_and_jacobians():
    model, x = encoder(), vs.ragged(draw([3, 2], 3))
    tangent = tf.constant(draw([5], 3, seed=1)[0])
    with (
        tf.GradientTape(persistent=True) as tape,
        tf.autodiff.ForwardAccumulator(x.values, tangent) as forward,
    ):
        tape.watch(x.values)
        y = model(x).values[:, 0]
    close(forward.jvp(y), tf.tensordot(tape.jacobian(y, x.values), tangent, 2), 1e-4)


@pytest.mark.slow
def test_a_native_saved_model_holds_attention_and_a_portable_one_does_not(tmp_path):
    model = encoder()
    for engine in ("native", "portable"):
        vs.export(model, tmp_path / engine, engine=engine)  # It checks the replies, and those of the stream.
        assert (b"VarseqAttention" in (tmp_path / engine / "saved_model.pb").read_bytes()) == (
            engine == "native"
        )


_LONG_ROW = """
import resource, numpy as np, tensorflow as tf, varseq_tf as vs
layer = vs.layers.MultiHeadAttention(2, 16, dropout=0.1)
def peak(steps):
    x = vs.ragged([np.ones((steps, 32), "float32")])
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(layer(x, x, training=True).values)
    tape.gradient(total, layer.trainable_weights)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(-peak(10) + peak(16_000))
"""


@pytest.mark.slow
def test_memory_is_linear_in_the_steps():
    assert float(python("-c", _LONG_ROW).stdout) < 150  # MiB. The scores alone would take 1,950.


def ones(*shape):
    return np.ones(shape, "float32")


GOOD = {
    "attention": {
        **{"queries": ones(5, 8), "keys": ones(3, 4), "values": ones(3, 2), "query_splits": [0, 2, 5]},
        **{"key_splits": [0, 1, 3], "offsets": [], "seed": [], "heads": 4, "key_heads": 2, "causal": True},
        **{"window": 0, "scale": 1.0, "rate": 0.0, "visible": [], "bias": []},
    },
    "convolution": {
        **{"values": ones(5, 3), "kernel": ones(2, 3, 4), "bias": [ones(4)], "row_splits": [[0, 2, 5]]},
        **{"columns": 4, "taps": 2, "dilation": 1, "stride": 1, "padding": 0, "relu": False},
    },
    "normalization": {"values": ones(5, 3), "gamma": ones(3), "beta": ones(3), "epsilon": 1e-3},
    "dropout": {"values": ones(5, 3), "seed": [1, 2], "lines": [], "rate": 0.5},
}
GOOD["attention_grad"] = GOOD["attention"] | {
    "contexts": ones(5, 4),
    "statistics": np.ones((5, 4, 2), "int32"),
    "gradient": ones(5, 4),
}
GOOD["convolution_grad"] = GOOD["convolution"] | {
    "outputs": ones(3, 4),
    "gradient": ones(3, 4),
    "input_gradient": True,
}
GOOD["normalization_grad"] = GOOD["normalization"] | {"gradient": ones(5, 3)}
BAD = {
    "attention": [
        *(("queries", ones(5, 7)), ("queries", ones(5, 0)), ("keys", ones(3, 8)), ("values", ones(4, 2))),
        *(("values", ones(3, 3)), ("key_splits", [0, 3]), ("offsets", [[0, 3]]), ("offsets", [[-1, 0]])),
        *(
            ("offsets", [[0]]),
            ("seed", [[1]]),
            ("heads", 0),
            ("key_heads", 3),
            ("window", -1),
            ("rate", np.nan),
        ),
        *(("visible", [[True] * 2]), ("visible", [[[True]] * 3]), ("bias", [ones(8)])),
        *(("bias", [ones(7, 4)]), ("bias", [ones(8, 2)]), ("bias", [ones(8, 0)])),
    ],
    "attention_grad": [
        ("contexts", ones(4, 4)),
        ("statistics", np.ones((5, 4), "int32")),
        ("gradient", ones(5)),
        ("bias_gradients", 1),
    ],
    "convolution": [
        *(("values", ones(5, 0)), ("kernel", ones(3, 4)), ("bias", [ones(3)]), ("row_splits", [[1, 5]])),
        *(("taps", 0), ("stride", 0), ("dilation", 2**40), ("padding", 3), ("columns", 0)),
    ],
    "convolution_grad": [("outputs", ones(5, 4)), ("gradient", ones(3, 5))],
    "normalization": [("values", ones(5)), ("gamma", ones(4)), ("beta", ones(3, 1)), ("epsilon", -1.0)],
    "normalization_grad": [("gradient", ones(4, 3))],
    "dropout": [("values", ones()), ("seed", [1]), ("lines", [[0, 1]]), ("rate", 1.5)],
}


@pytest.mark.parametrize("name", BAD)
def test_the_ops_check_what_they_are_given(name):
    def run(**changes):
        return getattr(library.load().ops, f"varseq_{name}")(
            **GOOD[name] | changes, instruction_set=0, threads=2
        )

    run()
    for argument, value in BAD[name]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"`{argument}`"):
            run(**{argument: value})
    for argument in {"query_splits", "key_splits"} & GOOD[name].keys():
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"negative length|add up to"):
            run(**{argument: [0, 9, 4]})
