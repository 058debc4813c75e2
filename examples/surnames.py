"""From a surname's letters to its language: Embedding -> GRU -> Dense on integer sequences.

    python examples/surnames.py path/to/names

Data: the folder data/names of github.com/spro/practical-pytorch (Sean Robertson; MIT), with one text file for
each language and one name on each line.
"""

import argparse
import unicodedata
from pathlib import Path

import keras
import numpy as np

import varseq_tf as vs


def load(folder: Path) -> tuple[list[str], np.ndarray, list[str]]:
    files = sorted(folder.glob("*.[tT][xX][tT]"))
    if len(files) < 2:
        raise ValueError(f"Expected one .txt file for each language in {folder}, found {len(files)}.")
    names, labels = [], []
    for index, file in enumerate(files):
        # One spelling for each name, however its accents and spaces were typed.
        lines = unicodedata.normalize("NFKC", file.read_text("utf-8-sig")).splitlines()
        if not (found := [" ".join(line.split()) for line in lines if line.strip()]):
            raise ValueError(f"Expected one name on each line of {file}, found none.")
        names += found
        labels += [index] * len(found)
    return names, np.array(labels), [file.stem for file in files]


def alphabet_of(names: list[str]) -> dict[str, int]:
    return {letter: index + 1 for index, letter in enumerate(sorted(set("".join(names))))}


def encode(names: list[str], alphabet: dict[str, int]) -> list[np.ndarray]:
    return [np.array([alphabet.get(letter, 0) for letter in name]) for name in names]


def main(folder: Path, epochs: int = 12) -> float:
    keras.utils.set_random_seed(0)
    names, labels, languages = load(folder)
    # Many names are repeated. Each counts once for a language, and a spelling is on one side only.
    pairs = sorted(set(zip(names, labels, strict=True)))
    spellings = sorted(set(names))
    held_out = set(np.random.default_rng(0).choice(spellings, len(spellings) // 5, replace=False))
    train_names, train_y = map(list, zip(*(pair for pair in pairs if pair[0] not in held_out), strict=True))
    test_names, test_y = map(list, zip(*(pair for pair in pairs if pair[0] in held_out), strict=True))
    alphabet = alphabet_of(train_names)

    model = vs.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            keras.layers.Embedding(len(alphabet) + 1, 32),
            vs.layers.GRU(128, dropout=0.1, weight_dropout=0.2),
            keras.layers.Dense(len(languages), activation="softmax"),
        ]
    )
    batches = vs.data.batches(encode(train_names, alphabet), train_y, batch_size=64, shuffle=True)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(batches)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(batches, epochs=epochs, verbose=2)
    accuracy = model.evaluate(encode(test_names, alphabet), test_y, verbose=0)[1]
    baseline = np.bincount(test_y).max() / len(test_y)
    print(
        f"Accuracy on {len(test_y)} unseen names: {accuracy:.1%}; the commonest language has {baseline:.1%}."
    )
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
