"""A training step of models that are more than a recurrent stack."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from torch.nn.utils.rnn import pad_sequence

import varseq_tf as vs
from benchmarks import contenders
from benchmarks.results import Table, Target
from benchmarks.scale import Scale
from benchmarks.timing import Run
from benchmarks.workloads import BILSTM, Workload
from examples import lemmas

HEADS, CLASSES = 4, 11


def _row(
    scale: Scale, name: str, ours: Run, keras_step: Run, module: torch.nn.Module, total: Callable[[], Any]
) -> dict[str, Any]:
    def pytorch(threads: int) -> Run:
        def step() -> Any:
            torch.set_num_threads(threads)
            return torch.autograd.grad(total(), list(module.parameters()))

        return step

    torch.set_flush_denormal(True)
    peers = {str(threads): pytorch(threads) for threads in contenders.PYTORCH_THREADS}
    times = scale.race({"varseq_tf": ours, "Keras": keras_step, **peers}, rounds=20)
    own, masked = times.pop("varseq_tf"), times.pop("Keras")
    peer = min(times.values())
    ratios = {"against Keras": masked / own, "against PyTorch": peer / own}
    return {"model": name, "varseq_tf": own, "Keras": masked, "PyTorch": peer, **ratios}


def _attention(scale: Scale, name: str, workload: Workload) -> dict[str, Any]:
    width, rows = workload.features, workload.data()

    def block(h: Any, attend: keras.Layer, **masks: Any) -> Any:
        h = keras.layers.LayerNormalization()(h + attend(h, h, **masks))
        z = keras.layers.Dense(width)(keras.layers.Dense(2 * width, "relu")(h))
        return keras.layers.LayerNormalization()(h + z)

    x = keras.Input((None, width), ragged=True)
    model = vs.Model(x, block(x, vs.layers.MultiHeadAttention(HEADS, width // HEADS)))
    ours = contenders.tensorflow_step(
        lambda x: model(x).values, model.trainable_weights, True, [vs.ragged(rows)]
    )
    x, mask = keras.Input((None, width)), keras.Input((None,), dtype="bool")
    h = block(x, keras.layers.MultiHeadAttention(HEADS, width // HEADS), value_mask=mask)
    padded = keras.Model([x, mask], keras.ops.where(mask[..., None], h, 0))
    real = tf.sequence_mask(workload.lengths)
    keras_step = contenders.tensorflow_step(
        padded, padded.trainable_weights, True, [[vs.ragged(rows).to_tensor(), real]]
    )
    module = torch.nn.TransformerEncoderLayer(width, HEADS, 2 * width, 0.0, batch_first=True)
    batch, kept = (
        pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True),
        torch.tensor(real.numpy()),
    )
    return _row(
        scale,
        name,
        ours,
        keras_step,
        module,
        lambda: (module(batch, src_key_padding_mask=~kept) * kept[..., None]).sum(),
    )


def _speech(scale: Scale) -> dict[str, Any]:
    random, filters, units = np.random.default_rng(0), 96, 96
    labels = [random.integers(1, CLASSES, size) for size in random.integers(1, 6, scale.choose(32, 2))]
    rows = [random.standard_normal((random.integers(10, 31, len(y)).sum(), 13), np.float32) for y in labels]
    steps, sizes = np.array([len(row) // 2 for row in rows]), np.array(list(map(len, labels)))

    def front(module: Any) -> list[keras.Layer]:
        return [module.Conv1D(filters, 5, padding="same", activation="relu"), module.MaxPooling1D(2)]

    def back(module: Any) -> list[keras.Layer]:
        return [module.Bidirectional(module.LSTM(units, return_sequences=True)), keras.layers.Dense(CLASSES)]

    model = vs.Sequential([keras.Input((None, 13), ragged=True), *front(vs.layers), *back(vs.layers)])
    loss, batch = vs.losses.CTC(), [vs.ragged(rows), vs.ragged(labels)]
    ours = contenders.tensorflow_step(lambda x, y: loss(y, model(x)), model.trainable_weights, True, batch)
    first = keras.Sequential([keras.Input((None, 13)), *front(keras.layers)])
    second = contenders.repair_masking(keras.Sequential([keras.Input((None, filters)), *back(keras.layers)]))

    def masked(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return keras.ops.ctc_loss(y, second(first(x), mask=tf.sequence_mask(steps)), sizes, steps)

    weights = first.trainable_weights + second.trainable_weights
    keras_step = contenders.tensorflow_step(masked, weights, True, [own.to_tensor() for own in batch])
    nn = torch.nn
    convolve = nn.Sequential(nn.Conv1d(13, filters, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2))
    rnn, head = nn.LSTM(filters, units, bidirectional=True), nn.Linear(2 * units, CLASSES)
    x = pad_sequence(list(map(torch.from_numpy, rows))).permute(1, 2, 0).contiguous()
    targets = [torch.tensor(own) for own in (np.concatenate(labels), steps, sizes)]

    def total() -> Any:
        return nn.functional.ctc_loss(head(rnn(convolve(x).permute(2, 0, 1))[0]).log_softmax(2), *targets)

    return _row(scale, "speech", ours, keras_step, nn.ModuleList([convolve, rnn, head]), total)


def models(scale: Scale) -> Iterator[Table]:
    workload = scale.workload(BILSTM)
    rows = [
        _attention(scale, "attention, ragged", workload),
        _attention(scale, "attention, equal", workload.equal()),
        _speech(scale),
    ]
    yield Table(
        "Attention and speech",
        f"A training step. Attention is a Transformer block with {HEADS} heads on the `bilstm` batch. "
        "Speech is Conv1D(96, 5), MaxPooling1D(2), a bidirectional LSTM(96) and CTC, on 32 rows of 1 to 5 "
        "labels and 10 to 30 steps for each label. The other libraries get padded batches.",
        list(rows),
        [
            Target("attention against Keras, ragged", rows[0]["against Keras"], 2),
            Target("attention against Keras, equal lengths", rows[1]["against Keras"], 0.9),
            Target("speech against PyTorch", rows[2]["against PyTorch"], 1.5),
        ],
    )


def decoding(scale: Scale) -> Iterator[Table]:
    model, _ = lemmas.make_models(30)
    forms, letters = vs.ragged([np.arange(10)] * 32), vs.ragged([[1]] * 32)
    step = tf.function(lambda states: vs.step(model, [forms, letters], states)[1], autograph=False)

    def decode(length: int) -> None:
        states = None
        for _ in range(length):
            states = step(states)

    lengths = scale.choose((10, 100, 1000), (1, 2))
    times = scale.race({str(length): functools.partial(decode, length) for length in lengths})
    each = [times[str(length)] / length for length in lengths]
    yield Table(
        "Decoding step by step",
        "The model of `examples/lemmas.py` on 32 forms of 10 letters, by `vs.step` in a `tf.function`.",
        [
            {"letters written": str(n), "ms for each letter": time}
            for n, time in zip(lengths, each, strict=True)
        ],
        [Target("decoding: growth of the time per step", max(each[1:]) / each[0], 1.5, at_most=True)],
    )
