"""The native op: its checks, its memory and its threads."""

import concurrent.futures
import ctypes
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import all_close, close, draw, python, randomize

import varseq_tf as vs
from varseq_tf import engines
from varseq_tf.engines.native import library

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def arguments(**changes):
    return {
        "values": tf.ones([5, 3]),
        "row_splits": [0, 2, 5],
        "recurrent_kernels": [tf.ones([2, 8])],
        "kernels": [tf.ones([3, 8])],
        "biases": [tf.ones([8])],
        "initial_states": [],
        "input_mask": [],
        "recurrent_mask": [],
        **{"cell": 0, "keep": 2, "instruction_set": 0, "threads": 2, "reverse": False},
        **changes,
    }


def forward(**changes):
    return library.load().ops.varseq_rnn(
        **arguments(**{"states": 2, "return_sequences": True, "packed": [], **changes})
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("values", np.ones(5, "float32"), "`values` of shape"),
        ("values", np.ones((5, 0), "float32"), "at least one feature"),
        ("values", np.ones((5, 4), "float32"), r"`kernels` of shape \[4, 8\], got \[3, 8\]"),
        ("row_splits", np.zeros(0, "int64"), "start with 0"),
        ("row_splits", [1, 5], "start with 0"),
        ("row_splits", [0, 2**62, 5], "row 1 has a negative length"),
        ("row_splits", [0, 2, 6], "add up to the 5 steps"),
        ("row_splits", [[0, 5]], "`row_splits` of shape"),
        ("recurrent_kernels", [np.ones((2, 7), "float32")], r"4 \* units"),
        ("recurrent_kernels", [np.ones((0, 0), "float32")], r"4 \* units"),
        ("biases", [np.ones((2, 8), "float32")], "`biases` of shape"),
        ("initial_states", [np.ones((3, 2), "float32")] * 2, "`initial_states` of shape"),
        ("initial_states", [np.ones((2, 2), "float32")] * 3, "`given_states` from 0 to 2"),
        ("input_mask", [np.ones((2, 2), "float32")], "`input_mask` of shape"),
        ("recurrent_mask", [np.ones((1, 2), "float32")], "`recurrent_mask` of shape"),
        ("packed", [np.ones(7, "int32")], "`packed` of shape"),
        ("states", 1, "`states` from 2 to 2"),
        ("cell", 9, "`cell` from"),
        ("threads", -1, "`threads` from"),
    ],
)
def test_the_op_checks_what_it_is_given(name, value, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        forward(**{name: value})


@pytest.mark.parametrize("name", ["history", "sequences_gradient", "state_gradients"])
def test_the_gradient_op_checks_what_it_is_given(name):
    sequences, states, history = forward()
    given = {"history": history, "sequences_gradient": [sequences], "state_gradients": states}
    given[name] = tf.nest.map_structure(lambda tensor: tensor[1:], given[name])
    with pytest.raises(tf.errors.InvalidArgumentError, match=name):
        library.load().ops.varseq_rnn_grad(**arguments(**given, input_gradient=True))


def traced_ops(layer, *, tape, watch=False):
    def run(x):
        if not tape:
            return layer(x)
        with tf.GradientTape() as recorder:
            recorder.watch([x.values] * watch)
            output = layer(x)
        return recorder.gradient(output, layer.trainable_weights + [x.values] * watch)

    graph = tf.function(run, autograph=False).get_concrete_function(vs.ragged(draw([2, 3], 3))).graph
    return [op for op in graph.get_operations() if op.type.startswith("Varseq")]


def test_no_work_is_done_that_nobody_wants():
    layer = vs.layers.Bidirectional(vs.layers.LSTM(4, engine="native"))
    layer.build((None, None, 3))
    (inference,) = traced_ops(layer, tape=False)
    assert inference.get_attr("keep") == 0 and inference.get_attr("directions") == 2
    assert not inference.get_attr("return_sequences")
    assert [traced_ops(layer, tape=True, watch=w)[1].get_attr("input_gradient") for w in (0, 1)] == [
        False,
        True,
    ]
    sequences, _, history = forward(keep=0, return_sequences=False)
    assert tf.size(sequences) == 0 and tf.size(history) == 0


@pytest.mark.parametrize(("rows", "units"), [(60, 40), (3, 300)])
def test_results_are_the_same_bits_from_run_to_run_and_under_concurrent_calls(rows, units):
    x = vs.ragged(draw(np.arange(rows) + 20, 30))
    layer = vs.layers.LSTM(units, engine="native")
    layer.build(x.shape)
    randomize(layer, scale=0.1)

    def run(_):
        with tf.GradientTape() as tape:
            output = layer(x)
        return b"".join(
            t.numpy().tobytes() for t in [output, *tape.gradient(output, layer.trainable_weights)]
        )

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, range(24))) == {run(0)}


@linux
def test_threads_follow_tensorflow_the_affinity_and_the_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    for quota, expected in [(2, 2), (9, 6), (0, 6)]:
        monkeypatch.setattr(library, "load", lambda q=quota: library.Library(None, (), quota=q))
        assert library.threads() == expected
    for setting, expected in [(3, 3), (64, 6)]:
        monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda s=setting: s)
        assert library.threads() == expected


V2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "31 1 0:27 {} /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n32 1 0:28 / /cg/set rw - cgroup cgroup rw,cpuset"
)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("0::/", V2, {"cg/cpu.max": "250000 100000\n"}, 2),
        ("0::/", V2, {"cg/cpu.max": "5000 100000\n"}, 1),
        ("0::/", V2, {"cg/cpu.max": "max 100000\n"}, 0),
        ("0::/a/b", V2, {"cg/a/cpu.max": "150000 50000", "cg/a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b:c", V2, {"cg/a/cpu.max": "8 1", "cg/a/b:c/cpu.max": "4 1", "cg/a/d/cpu.max": "1 1"}, 4),
        ("0::/../other", V2, {"cg/cpu.max": "5 1", "other/cpu.max": "1 1"}, 5),
        ("0::/", V2.replace("/cg", r"/c\040g"), {"c g/cpu.max": "3 1"}, 3),
        (
            "3:cpuset:/b\n2:cpu,cpuacct:/a",
            V1.format("/"),
            version_1("cg/cpu/a", 400000) | version_1("cg/set", 1),
            4,
        ),
        ("2:cpu,cpuacct:/docker/a/b", V1.format("/docker/a"), version_1("cg/cpu/b", 200000), 2),
        ("2:cpu,cpuacct:/a\n0::/", f"{V2}\n{V1.format('/a')}", version_1("cg/cpu", 600000), 6),
        ("2:cpu,cpuacct:/", V1.format("/"), version_1("cg/cpu", -1), 0),
        ("nonsense\n:", f"- -\n{V2}\\", {"cg/cpu.max": "100 0"}, 0),
        ("0::/", V2, {"cg/cpu.max": f"{10**30} 1"}, 0),
        ("", "", {}, 0),
    ],
)
def test_the_cpu_quota_is_the_tightest_of_the_groups_and_their_parents(
    groups, mounts, files, cores, tmp_path
):
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert ctypes.CDLL(library.file()).varseq_cpu_quota(bytes(tmp_path)) == cores


@pytest.mark.slow
@linux
def test_fork_memory_and_a_failed_allocation():
    """In a process of its own, since it forks, measures its own memory and then limits it."""
    assert python(
        os.path.join(os.path.dirname(__file__), "..", "native", "in_process.py")
    ).stdout.split() == [
        "fork",
        "memory",
        "growth",
        "allocation",
    ]


def _rounded(array):
    return np.asarray(tf.cast(tf.cast(array, tf.bfloat16), tf.float32))


@pytest.fixture(params=[("wide", "1"), ("avx512", "0"), ("avx512", "1")], ids=["generic", "pairs", "best"])
def bfloat16(request, monkeypatch):
    if request.param[0] not in library.load().with_bfloat16:
        pytest.skip("this CPU lacks avx512_bf16")
    monkeypatch.setenv("VARSEQ_INSTRUCTION_SET", request.param[0])
    monkeypatch.setenv("VARSEQ_AMX", request.param[1])


def test_bfloat16_products_round_their_factors_and_nothing_else(bfloat16):
    rows, (kernel,), (recurrent,), (bias,) = draw([3, 0, 5], 300), draw([300], 70), draw([70], 70), draw([70])
    weights = engines.Weights(kernel / 20, recurrent / 10, bias)
    cell, x = engines.Cell("simple", 70, keras.activations.tanh), vs.ragged(rows)
    job = engines.Job(cell, x.values, x.row_splits, [weights], [], return_sequences=True, bfloat16=True)
    got = np.split(engines.native.run(job).sequences, x.row_splits[1:-1])
    for row, outputs in zip(rows, got, strict=True):
        before = np.concatenate([np.zeros((1, 70), "float32"), outputs])[:-1]
        sums = _rounded(row) @ _rounded(weights[0]) + _rounded(before) @ _rounded(weights[1]) + _rounded(bias)
        close(outputs, np.tanh(sums))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_mixed_bfloat16_is_near_float32_and_a_row_keeps_its_bits(kind, bfloat16):
    rows, results = [_rounded(own) for own in draw([9, 0, *[4] * 70, 30], 37)], []
    for dtype in ("float32", "mixed_bfloat16"):
        inner = getattr(vs.layers, kind)(67, return_sequences=True, dtype=dtype)
        layer, x = vs.layers.Bidirectional(inner), vs.ragged(rows)
        layer.build(x.shape)
        with tf.GradientTape() as tape:
            tape.watch(x.values)
            y = randomize(layer, scale=0.15)(x)
            total = tf.reduce_sum(tf.cast(y.values, tf.float32) ** 2)
        results.append([y.values, *tape.gradient(total, [x.values, *layer.trainable_weights])])
    all_close(*results, 0.02)
    np.testing.assert_array_equal(y[-1], layer(vs.ragged(rows[-1:]))[0])


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_only_mixed_bfloat16_asks_for_bfloat16_products(dtype):
    layer, x = vs.layers.LSTM(2, dtype=dtype), vs.ragged(draw([2], 3))
    layer.build(x.shape)
    graph = tf.function(lambda: layer(x)).get_concrete_function().graph
    (op,) = (own for own in graph.get_operations() if own.type == "VarseqRnn")
    assert bool(op.get_attr("products")) == (dtype == "mixed_bfloat16")
