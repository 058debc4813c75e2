"""A whole epoch on real data: pipeline, model and Adam."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import varseq_tf as vs
from benchmarks import contenders, corpora
from benchmarks.results import Table, Target, geometric_mean

BATCH, UNITS, EMBEDDING, EPOCHS = 32, 64, 32, 6


def _fit(model: keras.Model, dataset: tf.data.Dataset) -> list[float]:
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(dataset, epochs=EPOCHS, verbose=0, shuffle=False, callbacks=[clock])
    return ends


def _alphabet(x: list[np.ndarray]) -> int | None:
    return 1 + max(map(np.max, x)) if x[0].ndim == 1 else None


def _ours(x: list[np.ndarray], y: np.ndarray) -> list[float]:
    first = [keras.Input((None, *x[0].shape[1:]), dtype=x[0].dtype.name, ragged=True)]
    first += [keras.layers.Embedding(int(size), EMBEDDING)] if (size := _alphabet(x)) else []
    rnn = vs.layers.Bidirectional(vs.layers.LSTM(UNITS, engine=contenders.FAST_ENGINE))
    model = vs.Sequential([*first, rnn, keras.layers.Dense(int(y.max()) + 1, "softmax")])
    return _fit(model, vs.data.batches(x, y, batch_size=BATCH, shuffle=True, seed=0))


def _stock(x: list[np.ndarray], y: np.ndarray) -> list[float]:
    size = _alphabet(x)
    mask = keras.layers.Embedding(int(size), EMBEDDING, mask_zero=True) if size else keras.layers.Masking()
    rnn = contenders.repair_masking(keras.layers.Bidirectional(keras.layers.LSTM(UNITS)))
    inputs = keras.Input((None, *x[0].shape[1:]), dtype=x[0].dtype.name)
    model = keras.Sequential([inputs, mask, rnn, keras.layers.Dense(int(y.max()) + 1, "softmax")])
    # As many buckets as leave a few batches in each.
    quantiles = np.linspace(0, 1, min(max(len(x) // BATCH // 3, 2), 10) + 1)[1:-1]
    bounds = sorted({int(q) + 1 for q in np.quantile(list(map(len, x)), quantiles)})
    examples = tf.data.Dataset.from_tensor_slices((vs.ragged(x), y)).map(lambda *e: e).cache().shuffle(len(x))
    buckets = examples.bucket_by_sequence_length(
        lambda x, _: tf.shape(x)[0], bounds, [BATCH] * (len(bounds) + 1)
    )
    return _fit(model, buckets.prefetch(2))


def _pytorch(x: list[np.ndarray], y: np.ndarray, threads: int) -> list[float]:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    size, random = _alphabet(x), np.random.default_rng(0)
    embed = torch.nn.Embedding(size, EMBEDDING) if size else torch.nn.Identity()
    rnn = torch.nn.LSTM(EMBEDDING if size else x[0].shape[1], UNITS, bidirectional=True)
    head = torch.nn.Linear(2 * UNITS, y.max() + 1)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embed, rnn, head]).parameters())
    rows, labels, lengths, ends = list(map(torch.tensor, x)), torch.tensor(y), np.array(list(map(len, x))), []
    for _ in range(EPOCHS):
        order = np.argsort(lengths + random.random(len(x)))
        for start in random.permutation(range(0, len(x), BATCH)):
            chosen = order[start : start + BATCH]
            final = rnn(embed(torch.nn.utils.rnn.pad_sequence([rows[i] for i in chosen])))[1][0]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(torch.cat(list(final), 1)), labels[chosen]).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return ends


def _epoch(train: Callable[..., list[float]], *arguments: Any) -> float:
    return 1000 * float(np.median(np.diff(train(*arguments))))


def epochs() -> Iterator[Table]:
    rows: list[dict[str, str | float]] = []
    for name, data in corpora.classification_sets().items():
        ours, stock = _epoch(_ours, *data), _epoch(_stock, *data)
        pytorch = min(_epoch(_pytorch, *data, threads) for threads in contenders.PYTORCH_THREADS)
        ratios = {"against Keras": stock / ours, "against PyTorch": pytorch / ours}
        rows.append({"data": name, "varseq_tf": ours, "Keras": stock, "PyTorch": pytorch, **ratios})
    yield Table(
        "A whole epoch",
        f"Median of {EPOCHS - 1} epochs after the first: a bidirectional LSTM({UNITS}), a softmax, Adam and "
        f"bucketed batches of {BATCH}. Keras is masked and runs `fit`; PyTorch is padded and runs a plain "
        "loop. The contenders run one after another, not in turns, so these ratios are the noisiest.",
        rows,
        [Target("`fit` epoch against Keras, geometric mean", geometric_mean(rows, "against Keras"), 3)],
    )
