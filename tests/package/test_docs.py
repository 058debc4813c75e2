"""Every Python snippet in the docs runs. A page's snippets share their names, as if typed in turn."""

import json
import re
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import vowels
from helpers import ROOT, close, python
from test_api import METHODS, PUBLIC

SHIPPED = ROOT / "saved_models" / "README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", SHIPPED, *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page != SHIPPED], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # a real file, since tf.function reads its source
    script.write_text("\n".join(snippets(page)))
    if "tf.distribute" in script.read_text():  # Two strategies in one process confuse their collective ops.
        assert "Epoch 2/2" in python(script).stdout
    elif page.name == "tutorial.md":
        assert runpy.run_path(str(script))["accuracy"] > 0.9  # as the page promises
    else:
        assert "vs" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]


def test_the_reference_lists_every_public_name_and_method():
    text, listed = (ROOT / "docs" / "api.md").read_text(), []
    for name, methods in re.findall(
        r"^::: varseq_tf\.(\S+)(?:\n +options: {members: \[(.*?)\])?", text, re.M
    ):
        listed += [f"vs.{name}", *(f"vs.{name}.{method}" for method in methods.split(", ") if method)]
    assert [name for name in [*PUBLIC, *METHODS] if name not in listed] == []


def test_the_shipped_model_is_accurate_and_answers_the_request_in_its_readme():
    folder, (x, y) = ROOT / "saved_models", vowels.load("test")
    model, served = (
        keras.saving.load_model(folder / "vowels.keras"),
        tf.saved_model.load(folder / "vowels" / "1"),
    )
    assert model.evaluate(x, y, verbose=0)[1] >= 0.954
    (request,) = json.loads(
        re.search(r"-d '(.*?)'", "".join(snippets(folder / "README.md", "sh")), re.DOTALL)[1]
    )["instances"]
    reply = served.signatures["serving_default"](
        sequences=tf.constant([request["sequences"]]), lengths=tf.constant([request["lengths"]], tf.int64)
    )
    close(reply["outputs"], model(np.array([request["sequences"][: request["lengths"]]])))


def test_the_shipped_files_give_the_models_numbers_as_their_readme_calls_them(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec("\n".join(snippets(SHIPPED)), found := {})
    expected = keras.saving.load_model(SHIPPED.with_name("vowels.keras"))(found["utterance"])
    close([found["from_onnx"], found["from_litert"]], [expected, expected])
