"""Reads a treebank of Universal Dependencies, for tagger.py, lemmas.py and language_model.py."""

import unicodedata
from pathlib import Path

import conllu


def sentences(folder: Path, split: str) -> list[conllu.TokenList]:
    path = folder / f"en_ewt-ud-{split}.conllu"
    try:
        trees = conllu.parse(unicodedata.normalize("NFC", path.read_text("utf-8-sig")))
    except conllu.exceptions.ParseException as error:
        raise ValueError(f"Expected {path} in CoNLL-U, with tabs between its fields. {error}") from None
    # Ids such as 3-4 and 8.1 mark contractions and elided words, which are no words of their own.
    trees = [tree.filter(id=lambda number: isinstance(number, int)) for tree in trees]
    for tree in trees:
        for place, token in enumerate(tree, 1):
            if token["id"] != place or len(token) != 10:
                raise ValueError(
                    f"Expected word {place} with ten fields in {path}, got {dict(token)}. A line may be cut "
                    "short or lost, or the empty line between two sentences."
                )
    if not any(trees):
        raise ValueError(f"Expected sentences in {path}, found none.")
    return trees
