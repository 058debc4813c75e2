"""A part-of-speech tagger: a character BiLSTM inside a word BiLSTM, on nested ragged input.

    python examples/tagger.py path/to/UD_English-EWT [--crf] [--dev-only]

Data: the three .conllu files of github.com/UniversalDependencies/UD_English-EWT, release 2.12 (annotated at
Stanford and by the Universal Dependencies contributors; CC BY-SA 4.0). No pretrained vectors are used.
"""

import argparse
import collections
from pathlib import Path

import keras
import tensorflow as tf
import treebank

import varseq_tf as vs

TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X".split()  # noqa: SIM905
Sentence = tuple[list[str], list[str]]


def read(folder: Path, split: str) -> list[Sentence]:
    trees = [tree for tree in treebank.sentences(folder, split) if tree]
    if unknown := {token["upos"] for tree in trees for token in tree} - set(TAGS):
        raise ValueError(
            f"Expected one of the tags {TAGS} for each word of the {split} split, got {unknown}."
        )
    return [([token["form"] for token in tree], [token["upos"] for token in tree]) for tree in trees]


def index(items: list[str], least: int) -> dict[str, int]:
    """Numbers the items seen at least `least` times, from 1. The rest share 0, which stands for "unknown"."""
    common = [item for item, count in collections.Counter(items).items() if count >= least]
    return {item: number + 1 for number, item in enumerate(common)}


def make_model(words: int, letters: int, tags: int, crf: bool) -> keras.Model:
    word_ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    letter_ids = keras.Input((None, None), dtype="int32", ragged=True, name="letters")
    spelling = vs.layers.TimeDistributed(vs.layers.Bidirectional(vs.layers.LSTM(96)))(
        keras.layers.Embedding(letters, 48)(letter_ids)
    )
    # Dropping a whole word vector now and then makes the model read the spelling too. With a `noise_shape`,
    # the model cannot tell that Dropout treats each step by itself, so the wrapper says so.
    meaning = vs.layers.TimeDistributed(keras.layers.Dropout(0.25, noise_shape=(None, 1)))(
        keras.layers.Embedding(words, 96)(word_ids)
    )
    x = keras.layers.Dropout(0.3)(keras.layers.Concatenate()([meaning, spelling]))
    x = vs.layers.Bidirectional(vs.layers.LSTM(128, return_sequences=True, weight_dropout=0.2))(x)
    x = keras.layers.Dropout(0.3)(x)
    x = keras.layers.Dense(tags, activation=None if crf else "softmax")(x)
    return vs.Model({"words": word_ids, "letters": letter_ids}, vs.layers.CRF(tags)(x) if crf else x)


def main(folder: Path, crf: bool = False, dev_only: bool = False, epochs: int = 8) -> float:
    keras.utils.set_random_seed(0)
    train = read(folder, "train")
    words = index([word.lower() for sentence, _ in train for word in sentence], least=2)
    letters = index([letter for sentence, _ in train for word in sentence for letter in word], least=2)

    def batches(sentences: list[Sentence], **options: int) -> tf.data.Dataset:
        spelt = [
            [[letters.get(letter, 0) for letter in word] for word in sentence] for sentence, _ in sentences
        ]
        x = {
            "words": [[words.get(word.lower(), 0) for word in sentence] for sentence, _ in sentences],
            "letters": vs.ragged(spelt, ragged_rank=2),
        }
        return vs.data.batches(
            x, [[TAGS.index(tag) for tag in sentence] for _, sentence in sentences], **options
        )

    model = make_model(len(words) + 1, len(letters) + 1, len(TAGS), crf)
    data = batches(train, batch_size=32, shuffle=True, bucket=False)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(data)))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(data, epochs=epochs, validation_data=batches(read(folder, "dev"), batch_size=256), verbose=2)
    split = "dev" if dev_only else "test"
    accuracy = model.evaluate(batches(read(folder, split), batch_size=256), verbose=0)[1]
    print(f"Accuracy on the {split} split: {accuracy:.2%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--crf", action="store_true", help="end with a linear-chain CRF")
    parser.add_argument(
        "--dev-only", action="store_true", help="leave the test split unread, to choose settings"
    )
    main(**vars(parser.parse_args()))
