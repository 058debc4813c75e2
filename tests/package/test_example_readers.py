"""An example reads a file as people save it, or says what is wrong with it."""

import language_model
import lemmas
import numpy as np
import patient_risk
import pytest
import remaining_life
import spoken_digits
import surnames
import tagger


def written(path, text):
    path.write_bytes(text.encode())
    return path


HEADER = ",".join(["id", "status", "age", *patient_risk.NUMBERS, *patient_risk.CATEGORIES])
VISITS = HEADER + "".join(
    f"\n{number},{status},50.5{',1' * 8}{',Yes' * 7}"
    for number, status in enumerate(["dead", "alive", "transplanted"])
)


@pytest.mark.parametrize(
    "text",
    [
        VISITS,
        VISITS.replace("dead", "Dead").replace("alive", " ALIVE. ").replace("Yes", "yes ", 1),
        VISITS.replace(",", ";"),
        VISITS.replace(",", ", ").upper(),
        "\ufeff" + VISITS.replace("\n", "\r\n") + "\r\n,,,\r\n",
    ],
)
def test_visits(text, tmp_path):
    table = patient_risk.read(written(tmp_path / "visits.csv", text))
    assert table["died"].tolist() == [1, 0, 0] and table["age"].tolist() == [50.5] * 3
    assert set(table["drug"]) == {"yes"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VISITS.replace("alive", "deceased"), "got 'deceased' at row 1"),
        (VISITS.replace("alive", ""), "got nan at row 1"),
        (VISITS.replace("50.5", "50,5"), "each line to fit it"),
        (VISITS.replace("albumin", "protein"), r"columns \['albumin'\]"),
        ("Ward round\n" + VISITS, "start with its header|in the first line"),
    ],
)
def test_misread_visits(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        patient_risk.read(written(tmp_path / "visits.csv", text))


CYCLE = " ".join(["1"] * 26) + "\n"


@pytest.mark.parametrize(
    ("test", "lives", "message"),
    [
        ("0 " + CYCLE, "5", "26 number.*test_FD001.*1 lines of 27"),
        (CYCLE + CYCLE[:20], "5", "columns changed from 26 to 10"),
        (CYCLE.replace(" ", ","), "5", "between spaces"),
        (CYCLE + CYCLE.replace("1\n", "nan"), "5", "NaN or infinity in row 1"),
        (CYCLE, "5\n6", "engines 1 to 2"),
        ("0" + CYCLE[1:], "5", "engines 1 to 1.*from 0"),
    ],
)
def test_misread_engines(test, lives, message, tmp_path):
    for name, text in {"train": CYCLE, "test": test, "RUL": lives}.items():
        written(tmp_path / f"{name}_FD001.txt", text)
    with pytest.raises(ValueError, match=message):
        remaining_life.main(tmp_path)


def test_names_have_one_spelling(tmp_path):
    written(tmp_path / "French.TXT", "\ufeffLe\u00a0Pe\u0300re \r\n\r\nLe  P\u00e8re")
    written(tmp_path / "Irish.txt", "Ryan")
    names, labels, _ = surnames.load(tmp_path)
    assert names == ["Le P\u00e8re", "Le P\u00e8re", "Ryan"] and labels.tolist() == [0, 0, 1]
    written(tmp_path / "Welsh.txt", "\n")
    with pytest.raises(ValueError, match=r"Welsh\.txt, found none"):
        surnames.load(tmp_path)


REST = "\t_" * 6
SENTENCE = f"# newdoc\n1\tCafe\u0301s\tcafe\u0301\tNOUN{REST}\n2\tclose\t_\tVERB{REST}\n\n"


def test_a_treebank(tmp_path):
    written(tmp_path / "en_ewt-ud-dev.conllu", "\ufeff" + 2 * SENTENCE.replace("\n", "\r\n"))
    assert tagger.read(tmp_path, "dev") == [(["Caf\u00e9s", "close"], ["NOUN", "VERB"])] * 2
    assert lemmas.read(tmp_path, "dev") == {"caf\u00e9s": "caf\u00e9"}
    assert language_model.read(tmp_path, "dev") == [["</s>", "caf\u00e9s", "close", "</s>"]] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SENTENCE[:-1] + SENTENCE, "word 3.*empty line"),
        (SENTENCE[:-16], "word 2 with ten fields"),
        (SENTENCE.replace("\t", " "), "with tabs"),
        (SENTENCE.replace("VERB", "Verb"), "tags.*got {'Verb'}"),
        ("", "found none"),
    ],
)
def test_a_misread_treebank(text, message, tmp_path):
    written(tmp_path / "en_ewt-ud-dev.conllu", text)
    with pytest.raises(ValueError, match=message):
        tagger.read(tmp_path, "dev")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lengths": [2, 2]}, r"shape \(4, 13\)"), ({"y": [1]}, "2 digits"), ({"y": [1, 10]}, "0 to 9.*10")],
)
def test_recordings_that_do_not_fit_their_labels(changes, message, tmp_path):
    np.savez(tmp_path / "digits.npz", **{"X": np.ones((5, 13)), "lengths": [2, 3], "y": [0, 9]} | changes)
    with pytest.raises(ValueError, match=message):
        spoken_digits.read(tmp_path / "digits.npz")
