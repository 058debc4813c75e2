"""Checks of the native engine that need a process to themselves. Prints the name of each that passes."""

import os
import re
import resource
from pathlib import Path

import numpy as np
import tensorflow as tf

import varseq_tf as vs

random = np.random.default_rng(0)


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def ragged(lengths, features):
    return tf.RaggedTensor.from_row_lengths(tf.ones([int(np.sum(lengths)), features]), lengths)


def step(layer, x):
    with tf.GradientTape() as tape:
        output = layer(x)
    return tape.gradient(output, layer.trainable_weights)


layer, x = vs.layers.LSTM(30, engine="native"), ragged([50] * 40, 100)
expected = layer(x).numpy()
if (child := os.fork()) == 0:
    os._exit(0 if np.array_equal(layer(x), expected) else 1)
assert os.waitpid(child, 0)[1] == 0
print("fork")

step(layer, x)
long = ragged([490] * 400 + [20_000], 100)
for layer.recompute, most in [(True, 45), (False, 360)]:
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step(layer, long)
    floats = (status("VmHWM") - before) / 4 / long.values.shape[0]
    assert floats <= most, floats
print("memory")

traced = tf.function(
    lambda x: step(layer, x), input_signature=[tf.RaggedTensorSpec([None, None, 100], ragged_rank=1)]
)
sizes = []
for _ in range(2):
    for _ in range(700):
        traced(ragged(random.integers(0, 40, random.integers(1, 40)), 100))
    sizes.append(status("VmRSS"))
assert sizes[1] - sizes[0] < 16 << 20, sizes
print("growth")

wide, x = vs.layers.LSTM(256, engine="native"), ragged([2_000_000], 1)
wide.build(x.shape)
resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + (1 << 30), -1))
try:
    step(wide, x)
except tf.errors.ResourceExhaustedError as error:
    assert "recompute=True" in error.message
    print("allocation")
