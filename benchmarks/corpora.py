"""Real data for the benchmark, read by the examples' own loaders."""

import os
from pathlib import Path

import numpy as np

from examples import surnames, tagger, vowels


def folder(name: str) -> Path | None:
    """`name` inside the folder that BENCH_DATA names, if it is there."""
    path = Path(os.environ.get("BENCH_DATA", "data"), name)
    return path if path.is_dir() else None


def classification_sets() -> dict[str, tuple[list[np.ndarray], np.ndarray]]:
    found = {name: vowels.load("train", name) for name in ("JapaneseVowels", "PLAID")}
    if path := folder("names"):
        names, labels, _ = surnames.load(path)
        found["names"] = surnames.encode(names, surnames.alphabet_of(names)), labels
    return found


def sentence_lengths() -> np.ndarray | None:
    path = folder("UD_English-EWT")
    return None if path is None else np.array([len(words) for words, _ in tagger.read(path, "train")])
