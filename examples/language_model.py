"""A small language model of words, trained on whole documents in chunks, beside a bigram model.

    python examples/language_model.py path/to/UD_English-EWT [--dev-only]

Data: as in tagger.py. Words are in lower case. Those seen under three times in training are one word.
"""

import argparse
import collections
import itertools
from pathlib import Path

import keras
import numpy as np
import treebank

import varseq_tf as vs

END, UNKNOWN = "</s>", "<unknown>"  # END also starts a document.


def read(folder: Path, split: str) -> list[list[str]]:
    documents: list[list[str]] = []
    for tree in treebank.sentences(folder, split):
        if not documents or any(key.startswith("newdoc") for key in tree.metadata):
            documents.append([END])
        documents[-1] += [*(token["form"].lower() for token in tree), END] if tree else []
    return documents


def bigram_perplexity(train: list[list[int]], test: list[list[int]], discount: float = 0.75) -> float:
    """With Kneser and Ney's interpolated smoothing."""
    pairs = collections.Counter(pair for row in train for pair in itertools.pairwise(row))
    totals = collections.Counter(word for row in train for word in row[:-1])
    followers, leaders = (collections.Counter(pair[side] for pair in pairs) for side in (0, 1))
    chances = [
        (max(pairs[a, b] - discount, 0) + discount * followers[a] * leaders[b] / len(pairs)) / totals[a]
        for row in test
        for a, b in itertools.pairwise(row)
    ]
    return float(np.exp(-np.mean(np.log(chances))))


def main(folder: Path, dev_only: bool = False, epochs: int = 6) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    documents = read(folder, "train")
    counts = collections.Counter(itertools.chain(*documents))
    words = [END, UNKNOWN, *(word for word, count in counts.items() if count >= 3 and word != END)]
    ids = {word: index for index, word in enumerate(words)}
    train, test = (
        [[ids.get(word, ids[UNKNOWN]) for word in row] for row in own]
        for own in (documents, read(folder, "dev" if dev_only else "test"))
    )

    model = vs.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            keras.layers.Embedding(len(words), 128),
            keras.layers.Dropout(0.2),
            vs.layers.LSTM(192, return_sequences=True),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(len(words)),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(4e-3), loss, metrics=[vs.metrics.Perplexity(from_logits=True)])
    batches = vs.data.batches(
        [row[:-1] for row in train], [row[1:] for row in train], batch_size=16, shuffle=True
    )
    model.fit(batches, chunk_steps=32, epochs=epochs, verbose=2)

    ours = model.evaluate([row[:-1] for row in test], [row[1:] for row in test], batch_size=8, verbose=0)[1]
    bigram = bigram_perplexity(train, test)
    print(f"Perplexity over {len(words):,} words: {ours:.1f}. A bigram model has {bigram:.1f}.")
    prompts = [
        [ids.get(word, 0) for word in own.split()] for own in (END, f"{END} i think", f"{END} the food was")
    ]
    following = vs.generate(model, prompts, max_steps=20, end=ids[END], temperature=0.7, seed=0)
    for prompt, own in zip(prompts, following.to_list(), strict=True):
        print(*(words[word] for word in prompt[1:] + own))
    return ours, bigram


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dev-only", action="store_true", help="leave the test split unread")
    main(**vars(parser.parse_args()))
