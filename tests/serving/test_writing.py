"""How an export is written: checked first, swapped in whole, and with the files that a server reads."""

import os
import shutil
from unittest import mock

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import ROOT, close, draw, python, tagger

import varseq_tf as vs
from varseq_tf.flat import segments
from varseq_tf.serving import atomic, litert_file, onnx_file

pytestmark = pytest.mark.slow

L = vs.layers
X = vs.ragged(draw([5, 0, 2], 3))


def pooling(mode="sum", *more):
    return vs.Sequential([keras.Input((None, 3), ragged=True), L.GlobalPooling1D(mode), *more])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tflite"}, "one of .*'litert'"),
        ({"engine": "cudnn"}, "'portable' or 'native'"),
        ({"format": "onnx", "engine": "native"}, "is for a SavedModel"),
        ({"stream": True}, "stream"),
        ({}, "Pass format='onnx'"),
        ({"format": "litert"}, "Pass format='onnx'"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        vs.export(pooling(), tmp_path / ("model.onnx" if "Pass" in message else "1"), **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("target", runtimes.TARGETS)
def test_an_export_that_gives_other_numbers_is_not_kept(target, tmp_path):
    odd = keras.layers.Lambda(lambda x: x + (0 if tf.executing_eagerly() else 0.1), output_shape=(3,))
    with pytest.raises(ValueError, match="does not give the model's numbers"):
        runtimes.export(pooling("sum", odd), tmp_path / "model", target)
    assert not os.listdir(tmp_path)


def test_a_model_that_is_random_on_purpose_exports(tmp_path):
    x = keras.Input((None, 3), ragged=True)
    model = vs.Model(x, keras.layers.GaussianNoise(1.0)(L.GlobalPooling1D("sum")(x), training=True))
    served = runtimes.export(model, tmp_path / "1", "portable")
    assert not np.array_equal(served(X), served(X))


@pytest.mark.parametrize("target", ["portable", "litert"])
def test_a_model_that_gives_nothing_for_made_up_rows_needs_an_example(target, tmp_path):
    model = pooling("max", keras.layers.Lambda(lambda x: tf.sqrt(-x - 7), output_shape=(3,)))
    with pytest.raises(ValueError, match=r"cannot be checked.*example="):
        runtimes.export(model, tmp_path / "1", target)
    assert not os.listdir(tmp_path)
    example = [np.full((2, 3), -11.0)]
    vs.export(model, tmp_path / "1", example=example, **runtimes.TARGETS[target])
    close(runtimes.Served(tmp_path / "1", target)(vs.ragged(example)), [[2, 2, 2]])
    model.add(keras.layers.Lambda(lambda x: x + (0 if tf.executing_eagerly() else 0.1), output_shape=(3,)))
    with pytest.raises(ValueError, match="does not give the model's numbers"):
        vs.export(model, tmp_path / "1", example=example, **runtimes.TARGETS[target])


class SinceTheStart(L.SequenceLayer):
    streams = True  # It does not, but that shows only in a row of several steps.

    def call_flat(self, values, row_splits):
        return values - tf.gather(values, tf.gather(row_splits, segments.row_ids(row_splits)))


@pytest.mark.parametrize(("target", "size", "more"), [("onnx", 16, []), ("litert", 3000, [L.GRU])])
def test_the_check_has_rows_that_are_long_enough_for_every_layer(target, size, more, tmp_path):
    layers = [L.AveragePooling1D(size), SinceTheStart(), *(make(2) for make in more)]
    model = vs.Sequential([keras.Input((None, 1), ragged=True), *layers])
    with pytest.raises(ValueError, match="does not give the model's numbers"):
        runtimes.export(model, tmp_path / "1", target, stream=True)


def fields(message):
    """The fields of a protocol buffer by number, as read by protobuf's own parser."""
    from google.protobuf import empty_pb2, unknown_fields

    found = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found


def test_the_warm_up_requests_are_answered(tmp_path):
    vs.export(tagger(), tmp_path / "1")
    loaded, names = tf.saved_model.load(tmp_path / "1"), []
    for record in tf.data.TFRecordDataset(tmp_path / "1" / "assets.extra" / "tf_serving_warmup_requests"):
        request = fields(fields(fields(record.numpy())[6][0])[1][0])  # PredictionLog.predict_log.request
        names.append(fields(request[1][0])[3][0].decode())  # model_spec.signature_name
        function = loaded.signatures[names[-1]]
        specs, entries = function.structured_input_signature[1], map(fields, request[2])
        named = {entry[1][0].decode(): entry[2][0] for entry in entries}
        reply = function(**{name: tf.io.parse_tensor(own, specs[name].dtype) for name, own in named.items()})
        assert reply["outputs"].shape == (1, *reply["output_lengths"].numpy(), 4) and tf.size(
            reply["outputs"]
        )
    assert names == ["serving_default", "examples", "stream"]


def test_what_the_user_put_in_assets_extra_is_kept(tmp_path):
    extra = tmp_path / "1" / "assets.extra"
    vs.export(pooling(), tmp_path / "1")
    (extra / "labels.txt").write_text("a b")
    ours = (extra / "tf_serving_warmup_requests").read_bytes()
    vs.export(vs.Sequential([keras.Input((None, 2), ragged=True), L.GlobalPooling1D("sum")]), tmp_path / "1")
    assert (extra / "tf_serving_warmup_requests").read_bytes() != ours  # It follows the new inputs.
    (extra / "tf_serving_warmup_requests").write_bytes(b"my own")
    vs.export(pooling(), tmp_path / "1")
    assert [path.read_bytes() for path in sorted(extra.iterdir())] == [b"a b", b"my own"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape), "PyFunc"),
        (tf.function(tf.sin, jit_compile=True), "jit_compile"),
    ],
)
def test_a_failed_export_leaves_the_earlier_model_whole(function, name, tmp_path):
    first = pooling()
    vs.export(first, tmp_path / "1")
    first_expected = first(X)
    first.add(keras.layers.Lambda(lambda x: function(x), output_shape=(3,)))
    with pytest.raises(ValueError, match=name):
        vs.export(first, tmp_path / "1")
    assert os.listdir(tmp_path) == ["1"]
    close(tf.saved_model.load(tmp_path / "1").serve(X), first_expected)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_saved_model_is_replaced_and_nothing_else_is(can_exchange, monkeypatch, tmp_path):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    for mode in ("sum", "max"):
        model = pooling(mode)
        close(runtimes.export(model, tmp_path / "1", "portable")(X), model(X))
    for path in (tmp_path, tmp_path / "1" / "saved_model.pb"):
        with pytest.raises(FileExistsError, match="not a SavedModel"):
            vs.export(model, path)
    assert os.listdir(tmp_path) == ["1"]


def contents(folder):
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("is_linux", [True, False])
def test_the_users_files_stay_beside_an_export(is_linux, monkeypatch, tmp_path):
    folder, linked = tmp_path / "run", tmp_path / "linked"
    shutil.copytree(ROOT / "tests" / "formats" / "1" / "export", folder)  # of the first release
    exported = set(contents(folder))
    linked.mkdir()
    for name in ("labels.txt", "variables/variables.index.old", "assets/notes", "logs/a/b", "../linked/c"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "empty").mkdir(0o500)
    (folder / "assets.extra").symlink_to(linked)
    (folder / "broken").symlink_to("nowhere")
    (tmp_path / "latest").symlink_to(folder)
    before = {name: content for name, content in contents(folder).items() if name not in exported}
    swap = atomic._swap

    def swap_after_a_late_write(*paths):
        (folder / "logs" / "late").write_text("late")
        swap(*paths)
        assert before.items() <= contents(folder).items()  # A kill at this point would lose nothing.

    monkeypatch.setattr(atomic, "_swap", swap_after_a_late_write)
    if not is_linux:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError))
    monkeypatch.chdir(folder / "logs")
    with open("open.log", "w") as log:
        vs.export(model := pooling(), tmp_path / "latest")
        log.write("goes on")
    close(tf.saved_model.load(folder).serve(X), model(X))
    assert (before | {"logs/late": b"late", "logs/open.log": b"goes on"}).items() <= contents(folder).items()
    assert sorted(os.listdir(tmp_path)) == ["latest", "linked", "run"] and os.listdir(linked) == ["c"]
    assert (folder / "empty").stat().st_mode & 0o777 == 0o500 and os.path.exists("late")


def test_an_asset_is_replaced_only_if_an_export_wrote_it(tmp_path):
    def looking_up(name):
        (tmp_path / name).write_text("a\nb\n")
        table = tf.lookup.TextFileInitializer(str(tmp_path / name), tf.string, -2, tf.int64, -1)
        layer = keras.layers.Lambda(lambda words: layer.table.lookup(words), output_shape=())
        layer.table = tf.lookup.StaticHashTable(table, 0)
        return vs.Sequential([keras.Input((), dtype="string"), layer])

    assets = tmp_path / "1" / "assets"
    vs.export(looking_up("first"), tmp_path / "1")
    (assets / "mine").write_text("Keep this.")
    before = contents(tmp_path / "1")
    with pytest.raises(FileExistsError, match="mine is in the way"):
        vs.export(looking_up("mine"), tmp_path / "1")
    assert contents(tmp_path / "1") == before and "assets/first" in before
    vs.export(pooling(), tmp_path / "1")
    assert contents(assets) == {"mine": b"Keep this."}


def test_a_model_that_another_program_wrote_is_not_replaced(tmp_path):
    import onnx

    double = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([1]))
    tf.saved_model.save(tf.Module(), tmp_path / "portable", double)
    (tmp_path / "litert").write_bytes(
        tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "portable")).convert()
    )
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "onnx")
    before = contents(tmp_path)
    for target in ("portable", "onnx", "litert"):
        with pytest.raises(FileExistsError, match=r"that vs\.export wrote"):
            runtimes.export(pooling(), tmp_path / target, target)
    assert contents(tmp_path) == before
    for kind, name in ((onnx_file.KIND, "vowels.onnx"), (litert_file.KIND, "vowels.tflite")):
        assert kind.written(ROOT / "saved_models" / name)


def test_a_kill_leaves_no_version_that_a_server_would_load(tmp_path):
    vs.export(pooling("max"), tmp_path / "1")
    before = (tmp_path / "1" / "saved_model.pb").read_bytes()
    code = (
        "import os, sys, keras, varseq_tf as vs; vs.serving.saving.writing._check_ops = lambda *_: "
        "os.kill(os.getpid(), 9);"
        "vs.export(vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.ToRagged()]), sys.argv[1])"
    )
    assert python("-c", code, tmp_path / "1", check=False).returncode == -9
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["1"]
    assert (tmp_path / "1" / "saved_model.pb").read_bytes() == before
