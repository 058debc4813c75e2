"""From a word's letters to those of its lemma: an encoder-decoder with attention, decoded with a beam.

    python examples/lemmas.py path/to/UD_English-EWT [--dev-only]

Data: as in tagger.py. The score is on the forms that training never saw.
The attention is drawn in lemmas.png.
"""

import argparse
import collections
from pathlib import Path

import keras
import numpy as np
import treebank
from matplotlib.figure import Figure

import varseq_tf as vs

END, UNKNOWN = 0, 1  # END also starts a lemma.


def read(folder: Path, split: str) -> dict[str, str]:
    """The commonest lemma of each form that is all letters. Lower case: a word alone cannot tell a name."""
    # The lemma "_" is a missing one.
    tokens = [token for tree in treebank.sentences(folder, split) for token in tree if token["lemma"] != "_"]
    pairs = ((token["form"].lower(), token["lemma"].lower()) for token in tokens if token["form"].isalpha())
    if not (counts := collections.Counter(pairs)):
        raise ValueError(f"Expected words with lemmas in the {split} split, found none.")
    return dict(pair for pair, _ in reversed(counts.most_common()))


def make_models(letters: int) -> tuple[keras.Model, keras.Model]:
    """From a form and its lemma so far: the next letter's scores, and the attention."""
    form, lemma = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    embed, place = keras.layers.Embedding(letters, 64, "random_normal"), vs.layers.PositionEmbedding()
    memory = vs.layers.Bidirectional(vs.layers.LSTM(96, return_sequences=True))(
        keras.layers.LayerNormalization()(embed(form))
    )
    start = keras.layers.Dense(192, "tanh")(vs.layers.FinalState(bidirectional=True)(memory))
    h = vs.layers.GRU(192, return_sequences=True)(
        keras.layers.LayerNormalization()(embed(lemma)), initial_state=start
    )
    context, scores = vs.layers.MultiHeadAttention(2, 64)(
        place(h), memory, place(memory), return_attention_scores=True
    )
    h = keras.layers.Dense(192, "tanh")(keras.layers.Dropout(0.3)(keras.layers.Concatenate()([h, context])))
    following = keras.layers.Dense(letters, "log_softmax")(keras.layers.Dropout(0.2)(h))
    return vs.Model([form, lemma], following), vs.Model([form, lemma], scores)


def draw(scores: np.ndarray, form: str, lemma: str) -> None:
    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(scores, cmap="Blues")
    axes.set_xticks(range(len(form) + 1), [*form, "end"], parse_math=False)
    axes.set_yticks(range(len(lemma) + 1), [*lemma, "end"], parse_math=False)
    axes.set(xlabel="form", ylabel="lemma", title="Attention, mean of the heads")
    figure.savefig("lemmas.png")


def main(folder: Path, dev_only: bool = False, epochs: int = 12) -> float:
    keras.utils.set_random_seed(0)
    train = read(folder, "train")
    alphabet = ["", "?", *sorted(set("".join([*train, *train.values()])))]
    ids = {letter: index for index, letter in enumerate(alphabet)}

    def encode(word: str) -> list[int]:
        return [*(ids.get(letter, UNKNOWN) for letter in word), END]

    def shifted(word: str) -> list[int]:
        return [END, *encode(word)[:-1]]

    model, attention = make_models(len(alphabet))
    x, y = (list(map(encode, train)), list(map(shifted, train.values()))), list(map(encode, train.values()))
    batches = vs.data.batches(x, y, batch_size=48, shuffle=True)
    schedule = keras.optimizers.schedules.CosineDecay(4e-3, epochs * len(batches))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule, global_clipnorm=1.0), loss, metrics=["accuracy"])
    model.fit(batches, epochs=epochs, verbose=2)

    unseen = {
        form: own for form, own in read(folder, "dev" if dev_only else "test").items() if form not in train
    }
    forms, found = sorted(unseen, key=len), []
    for start in range(0, len(forms), 200):
        group = list(map(encode, forms[start : start + 200]))
        lemmas = vs.generate(
            model, [[END]] * len(group), context=group, end=END, max_steps=len(group[-1]) + 5, beam_width=4
        )
        found += ["".join(alphabet[letter] for letter in own) for own in lemmas.to_list()]
    accuracy = float(np.mean([own == unseen[form] for form, own in zip(forms, found, strict=True)]))
    copying = np.mean([form == unseen[form] for form in forms])
    print(f"Right on {accuracy:.1%} of {len(forms)} unseen forms; copying the form gets {copying:.1%}.")
    form, lemma = max(
        zip(forms, found, strict=True),
        key=lambda pair: (pair[0].endswith("ies"), len(pair[0]) < 12, len(pair[0])),
    )
    draw(
        np.mean(attention.predict([[encode(form)], [shifted(lemma)]], verbose=0).to_list()[0], 0), form, lemma
    )
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dev-only", action="store_true", help="leave the test split unread")
    main(**vars(parser.parse_args()))
