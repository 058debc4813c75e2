"""Input past a stated limit is refused at once, and input below it takes only the memory that it needs."""

import sys

import keras
import numpy as np
import pytest
import runtimes
from helpers import ROOT, all_close, draw, python, randomize

import varseq_tf as vs
from varseq_tf.engines import grouped_attention

K, L = keras.layers, vs.layers
pytestmark = pytest.mark.slow

_CAPPED = """
import re, resource, signal, sys
from pathlib import Path
import keras, numpy as np, pytest, tensorflow as tf, varseq_tf as vs
sys.path.insert(0, sys.argv[1])
import runtimes
K, L, folder = keras.layers, vs.layers, Path(sys.argv[2])

def cap(megabytes):
    size = int(re.search(r"VmData:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 2**10
    resource.setrlimit(resource.RLIMIT_DATA, (size + megabytes * 2**20, -1))
    signal.alarm(120)

def refused(message, function, *args, **kwargs):
    with pytest.raises(Exception, match=message):
        function(*args, **kwargs)
"""

_CTC = """
zeros = lambda steps, classes=3: [np.zeros((steps, classes), "float32")]
labels = lambda count: [np.arange(count) % 2 + 1]
vs.ctc_decode(zeros(3), beam_width=2), vs.losses.CTC()(labels(1), zeros(3))
many = vs.ragged(list(np.random.default_rng(0).standard_normal((2, 1000, 5000), "float32")))
cap(300)
assert vs.ctc_decode(many, beam_width=10).shape[0] == 2
refused("`beam_width` of at most 65,536", vs.ctc_decode, zeros(20), beam_width=10**9)
refused("`top_paths` of at most", vs.ctc_decode, zeros(20), beam_width=9, top_paths=10**9)
refused("Row 1 has 100000 steps.*narrower", vs.ctc_decode, zeros(1) + zeros(10**5), beam_width=10**4)
refused("Row 0 .* an alignment takes", vs.ctc_align, zeros(10**5), labels(10**4))
refused("Row 0 .* the CTC loss takes", vs.losses.CTC(), labels(10**4), zeros(10**5))
refused("would pad", vs.losses.CTC(), labels(1) * 10**4, zeros(10**5) + zeros(1) * (10**4 - 1))
apart = [zeros(10**4)[0] + [0, 0, -np.inf]]
refused("over 600 apart", vs.losses.CTC(), labels(5000) * 2, apart * 2)
refused("Row 0 .* ErrorRate takes", vs.metrics.ErrorRate(None).update_state, labels(10**6), labels(10**6))
"""

_SERVED = """
x = keras.Input((None, 1), ragged=True)
outputs = {"attended": L.MultiHeadAttention(1, 2)(x, x), "wide": K.Dense(500)(x[:, :3])}
model = vs.Model(x, outputs)
served = {name: runtimes.export(model, folder / name, name) for name in ("portable", "onnx", "litert")}
recurrent = runtimes.export(vs.Model(x, L.SimpleRNN(300)(x)), folder / "recurrent", "onnx")
row = lambda steps: {"sequences": np.ones((1, steps, 1)), "lengths": [steps]}
uneven = {"sequences": np.ones((1000, 2000, 1)), "lengths": [2000] + [1] * 999}
for target in served:
    served[target](vs.ragged([np.ones((5, 1))]))
cap(1000)
for target in ("portable", "onnx"):
    assert served[target].request(**row(12_000))["attended_outputs"].shape == (1, 12_000, 1)
    refused("Attention would", served[target].request, **row(10**5))
    refused("Padding this request would add", served[target].request, **row(10**6) | {"lengths": [1]})
refused("Padding this request would add", recurrent.request, **uneven)
refused("(?i)gather", served["litert"].request, sequences=row(10**5)["sequences"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through Linux's /proc")
@pytest.mark.parametrize("code", [_CTC, _SERVED], ids=["ctc", "served"])
def test_limits_under_a_cap_on_memory_and_time(code, tmp_path):
    python("-c", _CAPPED + code, ROOT / "tests" / "support", tmp_path)


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_attention_in_blocks_of_queries_gives_the_models_numbers(target, monkeypatch, tmp_path):
    monkeypatch.setattr(grouped_attention, "_SCORES_IN_A_BLOCK", 500)
    x = keras.Input((None, 3), ragged=True)
    allowed = np.random.default_rng(0).random((1, 40, 40)) < 0.7
    h = L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True, attention_mask=allowed)
    model = randomize(vs.Model(x, L.AdditiveAttention()([h, x])))
    served = runtimes.export(model, tmp_path / "model", target)
    for lengths in ([31, 0, 17, 1], [2], [0, 0]):
        rows = vs.ragged(draw(lengths, 3))
        all_close(served(rows), model(rows))
