"""Installs outside the checkout: from a wheel, from a git URL, and with no compiler."""

import shutil
import site
import subprocess
import sys

import pytest
from helpers import ROOT, python

from varseq_tf.engines.native import library

PIP = ("-m", "pip", "--quiet")
ALONE = ("--no-deps", "--no-build-isolation", "--no-cache-dir")
SCRIPT = """
import runpy, sys
sys.path[:0] = sys.argv[1:]
import varseq_tf as vs
assert vs.__file__.startswith(sys.argv[1])
for _ in range(2):
    layer = vs.layers.LSTM(2, use_cudnn=False)
    assert layer(vs.ragged([[[1.0]]])).shape == (1, 2)
print(vs.explain(layer))
runpy.run_module("varseq_tf", run_name="__main__")
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "varseq_tf", folder / "varseq_tf", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def use(folder, *first):
    # With -S, no editable install of the checkout can answer the import.
    return python(
        "-S",
        "-c",
        SCRIPT,
        *first,
        folder / "site",
        *site.getsitepackages(),
        cwd=folder,
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_runs_native(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Add the source")):
        subprocess.run(["git", *command], cwd=source, check=True)
    quick = "--config-settings=cmake.define.VARSEQ_OPTIMIZE=1"
    python(*PIP, "wheel", *ALONE, quick, f"git+{source.as_uri()}", "--wheel-dir", tmp_path)
    python(*PIP, "install", *ALONE, *tmp_path.glob("*.whl"), "--target", tmp_path / "site")
    done = use(tmp_path)
    assert "native engine, because" in done.stdout and "RuntimeWarning" not in done.stderr
    assert all(word in done.stdout for word in ("TensorFlow", "Keras", "instruction sets  baseline"))
    assert (tmp_path / "site" / "varseq_tf" / "py.typed").exists()
    in_the_clone = use(tmp_path, source).stdout
    assert (
        "native engine, because" in in_the_clone and f"native library    {tmp_path / 'site'}" in in_the_clone
    )


@pytest.mark.slow
def test_with_no_compiler_it_runs_portable_with_one_warning(source, tmp_path):
    python(*PIP, "install", *ALONE, source, "--target", tmp_path / "site", CXX=str(tmp_path / "no-compiler"))
    done = use(tmp_path)
    assert "portable engine, because" in done.stdout
    assert done.stderr.count("RuntimeWarning") == 1 and "install a C++ compiler" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_library_exports_no_symbol_that_could_clash_with_tensorflows():
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library.file()], text=True)
    assert [line.split()[-1] for line in listing.splitlines()] == ["varseq_can_run", "varseq_has_bfloat16"]
