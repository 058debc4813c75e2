"""A whole epoch on real data, from the user's call: pipeline, model, Adam and an accuracy."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import varseq_tf as vs
from benchmarks import contenders, corpora
from benchmarks.results import Row, Table, Target, geometric_mean
from benchmarks.scale import Scale
from benchmarks.timing import Run
from examples import tagger

BATCH, UNITS, EMBEDDING, LARGE_TABLE = 32, 64, 32, 20_000
BOUNDS = {"JapaneseVowels": 2, "PLAID": 2.5, "names": 2.5, "EWT tagger": 2.5}

# Its name, our epoch, PyTorch's for a number of threads and a kind of Adam, and Keras's if there is one.
_Job = tuple[str, Run, Callable[[int, bool], Run], Run | None]


def fit_epoch(model: keras.Model, dataset: tf.data.Dataset) -> Run:
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return lambda: model.fit(dataset, verbose=0, shuffle=False)  # The dataset shuffles itself.


def pytorch_epoch(
    module: torch.nn.Module,
    lengths: np.ndarray,
    forward: Callable[[np.ndarray], Any],
    threads: int,
    fused: bool,
) -> Run:
    """`forward` gives the scores and labels of the chosen rows."""
    optimizer, random = torch.optim.Adam(module.parameters(), fused=fused), np.random.default_rng(0)

    def epoch(batches: int | None = None) -> tuple[float, float]:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)
        order, total, hits = np.argsort(lengths + random.random(len(lengths))), 0.0, 0.0
        for start in random.permutation(range(0, len(lengths), BATCH))[:batches]:
            scores, labels = forward(order[start : start + BATCH])
            loss = torch.nn.functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, hits = total + loss.detach(), hits + (scores.argmax(1) == labels).sum()
        return float(total), float(hits)

    return epoch


def _classifier(
    x: list[np.ndarray], y: np.ndarray, table: int | None
) -> tuple[Run, Callable[[int, bool], Run]]:
    classes = int(y.max()) + 1
    first = [keras.Input((None, *x[0].shape[1:]), dtype="int32" if table else "float32", ragged=True)]
    first += [keras.layers.Embedding(table, EMBEDDING)] if table else []
    rnn = vs.layers.Bidirectional(vs.layers.LSTM(UNITS, engine=contenders.FAST_ENGINE))
    model = vs.Sequential([*first, rnn, keras.layers.Dense(classes, "softmax")])
    rows, labels = list(map(torch.tensor, x)), torch.tensor(y)

    def pytorch(threads: int, fused: bool) -> Run:
        embed = torch.nn.Embedding(table, EMBEDDING) if table else torch.nn.Identity()
        rnn = torch.nn.LSTM(EMBEDDING if table else x[0].shape[1], UNITS, bidirectional=True)
        head = torch.nn.Linear(2 * UNITS, classes)

        def forward(chosen: np.ndarray) -> Any:
            final = rnn(embed(pad_sequence([rows[i] for i in chosen])))[1][0]
            return head(torch.cat(list(final), 1)), labels[chosen]

        return pytorch_epoch(
            torch.nn.ModuleList([embed, rnn, head]), np.array(list(map(len, x))), forward, threads, fused
        )

    return fit_epoch(model, vs.data.batches(x, y, batch_size=BATCH, shuffle=True, seed=0)), pytorch


def _masked(x: list[np.ndarray], y: np.ndarray, table: int | None) -> Run:
    """The classifier in Keras alone."""
    mask = keras.layers.Embedding(table, EMBEDDING, mask_zero=True) if table else keras.layers.Masking()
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
    return fit_epoch(model, buckets.prefetch(2))


def _tagger(sentences: list[tagger.Sentence]) -> tuple[Run, Callable[[int, bool], Run]]:
    """The model of `examples/tagger.py`."""
    words = tagger.index([word.lower() for own, _ in sentences for word in own], least=2)
    letters = tagger.index([letter for own, _ in sentences for word in own for letter in word], least=2)
    tags = sorted({tag for _, own in sentences for tag in own})
    ids = [[words.get(word.lower(), 0) for word in own] for own, _ in sentences]
    spelt = [[[letters.get(letter, 0) for letter in word] for word in own] for own, _ in sentences]
    y = [[tags.index(tag) for tag in own] for _, own in sentences]
    model = tagger.make_model(len(words) + 1, len(letters) + 1, len(tags), crf=False)
    x = {"words": ids, "letters": vs.ragged(spelt, ragged_rank=2)}
    rows, labels = list(map(torch.tensor, ids)), list(map(torch.tensor, y))
    spellings = [pad_sequence(list(map(torch.tensor, own)), batch_first=True) for own in spelt]
    word_lengths = [torch.tensor(list(map(len, own))) for own in spelt]

    def pytorch(threads: int, fused: bool) -> Run:
        nn, drop = torch.nn, torch.nn.functional.dropout
        meaning, alphabet = nn.Embedding(len(words) + 1, 96), nn.Embedding(len(letters) + 1, 48)
        speller, reader = nn.LSTM(48, 96, bidirectional=True), nn.LSTM(288, 128, bidirectional=True)
        head = nn.Linear(256, len(tags))

        def forward(chosen: np.ndarray) -> Any:
            width = max(spellings[i].shape[1] for i in chosen)
            spelling = torch.cat(
                [nn.functional.pad(spellings[i], (0, width - spellings[i].shape[1])) for i in chosen]
            )
            # Packed, since one long word would pad all the others.
            packed = pack_padded_sequence(
                spelling, torch.cat([word_lengths[i] for i in chosen]), True, enforce_sorted=False
            )
            spelling = torch.cat(list(speller(packed._replace(data=alphabet(packed.data)))[1][0]), 1)
            vectors = meaning(torch.cat([rows[i] for i in chosen]))
            steps = drop(torch.cat([vectors * drop(torch.ones(len(vectors), 1), 0.25), spelling], 1), 0.3)
            dropped = {name: drop(own, 0.2) for name, own in reader.named_parameters() if "weight_hh" in name}
            steps = pad_sequence(steps.split([len(rows[i]) for i in chosen]))
            steps = torch.func.functional_call(reader, dropped, steps)[0]
            truth = pad_sequence([labels[i] for i in chosen], padding_value=-100)
            return head(drop(steps, 0.3)).flatten(0, 1), truth.flatten()

        module = nn.ModuleList([meaning, alphabet, speller, reader, head])
        return pytorch_epoch(module, np.array(list(map(len, ids))), forward, threads, fused)

    return fit_epoch(model, vs.data.batches(x, y, batch_size=BATCH, shuffle=True, seed=0)), pytorch


def _made_up_jobs() -> Iterator[_Job]:
    """One tiny job of each kind, under the name of a real one."""
    x, y = [np.arange(1, length + 1) for length in (2, 5, 3)], np.array([0, 1, 0])
    yield "names", *_classifier(x, y, 6), _masked(x, y, 6)
    yield "EWT tagger", *_tagger([(["a", "cat"], ["DET", "NOUN"]), (["cat"], ["NOUN"])]), None


def _real_jobs() -> Iterator[_Job]:
    for name, (x, y) in corpora.classification_sets().items():
        table = 1 + int(max(map(np.max, x))) if x[0].ndim == 1 else None
        yield name, *_classifier(x, y, table), _masked(x, y, table)
        if table:
            yield f"{name}, {LARGE_TABLE:,} ids", *_classifier(x, y, LARGE_TABLE), _masked(x, y, LARGE_TABLE)
    if path := corpora.folder("UD_English-EWT"):
        yield "EWT tagger", *_tagger(tagger.read(path, "train")), None


def epochs(scale: Scale) -> Iterator[Table]:
    rows: list[Row] = []
    for name, ours, pytorch, masked in _made_up_jobs() if scale.quick else _real_jobs():
        peers = {
            f"{threads}, {fused}": pytorch(threads, fused)
            for threads in contenders.PYTORCH_THREADS
            for fused in (False, True)
        }
        # The start of an epoch finds PyTorch's two best settings, which then race us.
        best = scale.best({key: functools.partial(run, 50) for key, run in peers.items()}, 2)
        everyone = {"varseq_tf": ours, **{key: peers[key] for key in best}}
        everyone |= {"Keras": masked} if masked else {}
        times = scale.race(everyone, rounds=10, least_rounds=2)
        own, keras_time = times.pop("varseq_tf"), times.pop("Keras", "not run")
        peer = min(times.values())
        rows.append(
            {"data": name, "varseq_tf": own, "PyTorch": peer, "Keras": keras_time, "ratio": peer / own}
        )
    named = [row for row in rows if row["data"] in BOUNDS]
    gains = [float(row["Keras"]) / float(row["varseq_tf"]) for row in named if row["Keras"] != "not run"]
    yield Table(
        "An epoch of `fit`",
        f"One call of `fit` on bucketed `vs.data.batches` of {BATCH}, with Adam and an accuracy. The "
        f"classifiers are a bidirectional LSTM({UNITS}) and a softmax; the tagger is that of "
        "`examples/tagger.py`. PyTorch runs a plain loop on padded batches that are sorted by length, with "
        "fused or plain Adam, whichever is faster. In the tagger it packs the letters. The ratio is against "
        f"PyTorch. The case with {LARGE_TABLE:,} ids has an Embedding of that size.",
        rows,
        [
            *(
                Target(f"`fit`, {row['data']}", float(row["ratio"]), BOUNDS[str(row["data"])])
                for row in named
            ),
            Target("`fit`, geometric mean", geometric_mean(named, "ratio"), 3),
            Target("`fit` against Keras, geometric mean", statistics.geometric_mean(gains), 3),
        ],
    )
