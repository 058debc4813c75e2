"""Generating tokens one at a time, and one step of a stream."""

import functools
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import nn

import varseq_tf as vs
from benchmarks import contenders
from benchmarks.results import Row, Table, Target, column
from benchmarks.scale import Scale
from benchmarks.timing import Run

TOKENS, UNITS, PROMPT, NEW = 100, 256, 8, 100


def _loop(
    peer: nn.ModuleList, prompts: list[list[int]], count: int, threads: int, fused: bool
) -> list[list[int]]:
    """With `fused`, oneDNN runs the LSTM. For a single step it may be the slower way."""
    embed, rnn, head = peer
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = fused  # type: ignore[assignment]
    tokens, state, found = torch.tensor(prompts).T, None, []
    with torch.inference_mode():
        for _ in range(count):
            h, state = rnn(embed(tokens), state)
            found.append(tokens := head(h[-1:]).argmax(2))
    torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
    return torch.cat(found).T.tolist()


def generating(scale: Scale) -> Iterator[Table]:
    units, count, layers = scale.choose((UNITS, NEW, 2), (4, 2, 1))
    recurrent = [keras.layers.LSTM(units, return_sequences=True) for _ in range(layers)]
    first = [keras.Input((None,), dtype="int32", ragged=True), keras.layers.Embedding(TOKENS, units)]
    model = vs.Sequential([*first, *recurrent, keras.layers.Dense(TOKENS)])
    peer = nn.ModuleList(
        [nn.Embedding(TOKENS, units), nn.LSTM(units, units, layers), nn.Linear(units, TOKENS)]
    )
    rows: list[Row] = []
    steps: list[Row] = []
    for size in scale.choose((32, 1), (1,)):
        prompts = np.random.default_rng(0).integers(TOKENS, size=(size, PROMPT)).tolist()
        peers: dict[str, Run] = {
            f"{threads}, {fused}": functools.partial(_loop, peer, prompts, count, threads, fused)
            for threads in contenders.PYTORCH_THREADS
            for fused in (False, True)
        }
        ours = functools.partial(vs.generate, model, prompts, max_steps=count)
        times = scale.race({"varseq_tf": ours, **scale.best(peers, 2)})
        own, best = times.pop("varseq_tf"), min(times.values())
        rows.append({"rows": str(size), "varseq_tf": own, "PyTorch": best, "ratio": best / own})

        x = vs.ragged([prompt[:1] for prompt in prompts])
        states, compiled = (
            vs.step(model, x)[1],
            tf.function(functools.partial(vs.step, model), autograph=False),
        )
        times = scale.race(
            {
                "eager": functools.partial(vs.step, model, x, states),
                "compiled": functools.partial(compiled, x, states),
            }
        )
        steps.append({"rows": str(size), **times, "cost": times["eager"] / times["compiled"]})
    yield Table(
        "Generating",
        f"One call of `vs.generate`: {NEW} greedy tokens out of {TOKENS}, after prompts of {PROMPT}, from an "
        f"Embedding, two LSTM({UNITS}) and Dense. PyTorch runs a plain loop, with or without oneDNN.",
        rows,
        [
            Target(f"generating, {row['rows']} rows", float(row["ratio"]), 1 if row["rows"] == "1" else 1.5)
            for row in rows
        ],
    )
    yield Table(
        "An eager `vs.step`",
        "One token through that model, called from Python and inside a `tf.function`.",
        steps,
        [Target("cost of an eager `vs.step`, worst", max(column(steps, "cost")), 1.5, at_most=True)],
    )
