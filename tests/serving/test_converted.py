"""What is particular to ONNX and LiteRT files. `test_targets` has each layer's numbers."""

import os
import resource
import sys

import keras
import numpy as np
import pytest
import runtimes
import tensorflow as tf
from helpers import all_close, classifier, close, draw, python, randomize, tagger

import varseq_tf as vs

pytestmark = pytest.mark.slow

L = vs.layers
LENGTHS = [5, 0, 2]
ROWS = draw(LENGTHS, 3)
X = vs.ragged(ROWS)
FORMATS = pytest.mark.parametrize("target", ["onnx", "litert"])


def model_of(*layers):
    return randomize(vs.Sequential([keras.Input((None, 3), ragged=True), *layers]))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = model_of(
        L.Bidirectional(L.LSTM(4, return_sequences=True)),
        L.GRU(3, return_sequences=True),
        L.SimpleRNN(2, return_sequences=True),
    )
    path = tmp_path_factory.mktemp("stack") / "model.onnx"
    model.export(path, format="onnx")
    return model, runtimes.Served(path, "onnx"), path


def test_recurrent_layers_become_the_standard_nodes_with_lengths(stack):
    import onnx

    file = onnx.load(stack[2])
    onnx.checker.check_model(file, full_check=True)
    recurrent = [node for node in file.graph.node if node.op_type in ("LSTM", "GRU", "RNN", "Loop")]
    assert [node.op_type for node in recurrent] == ["LSTM", "GRU", "RNN"]
    assert all(node.input[4] for node in recurrent) and {node.domain for node in file.graph.node} == {""}
    assert all("clip" in {own.name for own in node.attribute} for node in recurrent)  # for OpenVINO
    assert [own.name for own in file.graph.input] == ["sequences", "lengths"]
    assert {own.name for own in file.graph.output} == {"outputs", "output_lengths"}


def test_onnx_runs_without_tensorflow_or_the_package(stack):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'varseq_tf']));"
        "import numpy as np, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]);"
        "request = {'sequences': np.ones((1, 2, 3), 'float32'), 'lengths': np.array([2])};"
        "print(*session.run(['outputs'], request)[0].ravel())"
    )
    expected = stack[0](np.ones((1, 2, 3))).numpy().ravel()
    close(np.array(python("-c", code, stack[2]).stdout.split(), float), expected)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([5, -1, 2], "must be from 0 to the padded width"),
        ([6, 0, 2], "must be from 0 to the padded width"),
        ([5, 0, 2**32 + 1], "must be from 0 to the padded width"),
        ([5, 0], "Expected `lengths` of shape"),
        ([5], "Expected `lengths` of shape"),
    ],
)
def test_bad_lengths_fail_in_onnx(stack, lengths, message):
    with pytest.raises(Exception, match=message):
        stack[1].request(sequences=X.to_tensor(), lengths=lengths)


def test_onnx_takes_a_request_of_no_width(stack):
    assert stack[1].request(sequences=np.zeros((2, 0, 3)), lengths=[0, 0])["outputs"].shape == (2, 0, 2)


@FORMATS
def test_an_empty_row_keeps_its_state(target, tmp_path):
    served = runtimes.export(model_of(L.LSTM(2)), tmp_path / "model", target, stream=True)
    h, c = draw([1, 1], 2)
    lengths = {"lengths": [0]} if target == "onnx" else {}
    reply = served.request(sequences=np.zeros((1, 0, 3)), state_0=h, state_1=c, **lengths)
    close([reply[name] for name in ("outputs", "state_0", "state_1")], [h, h, c], 0)


@FORMATS
def test_an_id_outside_the_table_fails(target, tmp_path):
    model = vs.Sequential(
        [keras.Input((None,), dtype="int32", ragged=True), keras.layers.Embedding(9, 2), L.GRU(2)]
    )
    served = runtimes.export(model, tmp_path / "model", target)
    with pytest.raises(Exception, match=r"(?i)gather"):
        served(vs.ragged([[1, 9]], dtype="int32"))


@FORMATS
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_other_precisions_give_their_numbers_or_are_refused(target, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = classifier()
    expected = model(X)
    if target == "litert" or policy == "mixed_bfloat16":
        with pytest.raises(ValueError, match=f"'{model.layers[0].name}'.*same model in float32"):
            runtimes.export(model, tmp_path / "model", target)
        keras.config.set_dtype_policy("float32")
        weights, model = model.get_weights(), classifier()
        model.set_weights(weights)
    close(runtimes.export(model, tmp_path / "model", target)(X), expected, 2e-2)


def test_litert_holds_only_built_in_operators_and_takes_any_length(tmp_path):
    from ai_edge_litert import schema_py_generated as schema

    model, path = tagger(), tmp_path / "model.tflite"
    model.export(path, format="litert")
    codes = schema.ModelT.InitFromPackedBuf(path.read_bytes()).operatorCodes
    assert codes and not any(code.customCode for code in codes)
    served = runtimes.Served(path, "litert")
    for row in draw([1, 300, 7], 3):
        close(served.request(sequences=row[None])["outputs"], model(row[None]))


@FORMATS
def test_text_is_refused_with_the_layers_name(target, tmp_path):
    words = keras.layers.StringLookup(vocabulary=["a"], name="words")
    inputs = keras.Input((None,), dtype="string", ragged=True)
    model = vs.Sequential([inputs, words, keras.layers.Embedding(2, 2), L.GRU(2)])
    with pytest.raises(ValueError, match=r"'words'.*takes text"):
        runtimes.export(model, tmp_path / "model", target)


def test_a_slow_call_is_refused_with_the_layers_name(tmp_path):
    model = model_of(keras.layers.Lambda(lambda x: tf.sort(x, 1), (None, 3), name="up"), L.GRU(2))
    with pytest.raises(ValueError, match=r"'up'.*once for each length"):
        vs.export(model, tmp_path / "model.onnx", format="onnx")


K = keras.layers
SHORT_ROWS = {
    "mean": lambda: [K.Dense(3), K.GlobalAveragePooling1D(), K.Dense(2)],
    "max": lambda: [K.GlobalMaxPooling1D()],
    "sum": lambda: [K.Lambda(lambda x: tf.reduce_sum(x, 1) + 1, output_shape=(3,))],
    "last": lambda: [K.Lambda(lambda x: x[:, -1], output_shape=(3,))],
    "convolution": lambda: [K.Conv1D(2, 3), L.GRU(2)],
    "pooling": lambda: [K.MaxPooling1D(4), K.Dense(2), L.GlobalPooling1D("mean")],
    "wrapped": lambda: [L.PerSequence(K.Conv1D(2, 3)), L.PerSequence(K.GlobalAveragePooling1D())],
}


@pytest.mark.parametrize("name", SHORT_ROWS)
def test_pooling_takes_short_rows_in_litert(name, tmp_path):
    model, x = model_of(*SHORT_ROWS[name]()), vs.ragged(draw([9, 0, 1, 2, 3, 4, 9], 3))
    close(tf.stack(runtimes.export(model, tmp_path / "model", "litert")(x)), model(x))


@pytest.mark.parametrize(("target", "op"), [("onnx", "Log1p"), ("onnx", "Lgamma"), ("litert", "Erf")])
def test_a_lacking_operator_is_named(target, op, tmp_path):
    odd = K.Lambda(lambda x: getattr(tf.raw_ops, op)(x=tf.abs(x) + 1), output_shape=(3,), name="odd")
    with pytest.raises(ValueError, match=f"'odd'.* uses TensorFlow's {op}, which"):
        runtimes.export(model_of(L.GlobalPooling1D("sum"), odd), tmp_path / "model", target)


@FORMATS
def test_an_operator_that_the_format_lacks_is_refused_and_the_earlier_file_stays(target, tmp_path):
    path = tmp_path / "model"
    runtimes.export(model_of(L.GlobalPooling1D("sum")), path, target)
    before = path.read_bytes()
    odd = keras.layers.Lambda(lambda x: tf.math.bessel_i0e(x), output_shape=(3,), name="odd")
    with pytest.raises(ValueError, match="'odd'"):
        runtimes.export(model_of(L.GlobalPooling1D("sum"), odd), path, target)
    assert os.listdir(tmp_path) == ["model"] and path.read_bytes() == before
    model = model_of(L.GlobalPooling1D("max"))
    close(runtimes.export(model, path, target)(X), model(X))


@FORMATS
def test_only_a_file_of_the_same_format_is_replaced(target, tmp_path):
    (tmp_path / "notes").write_text("Keep this.")
    for path in (tmp_path / "notes", tmp_path):
        with pytest.raises(FileExistsError, match="not replaced"):
            runtimes.export(tagger(), path, target)
    assert (tmp_path / "notes").read_text() == "Keep this."


@pytest.mark.parametrize(
    ("target", "module"), [("onnx", "tf2onnx"), ("litert", "ai_edge_litert.interpreter")]
)
def test_a_missing_extra_is_named(target, module, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{target}\]'"):
        runtimes.export(tagger(), tmp_path / "model", target)
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [classifier, tagger])
def test_litert_converts_a_keras_export_of_one_row(make, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model = make(keras.Sequential)
    model.export(tmp_path / "by_keras", verbose=False, input_signature=[tf.TensorSpec([1, None, 3])])
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "by_keras")).convert()
    runner = Interpreter(model_content=content).get_signature_runner("serving_default")
    close(*runner(**dict.fromkeys(runner.get_input_details(), ROWS[0][None])).values(), model(ROWS[0][None]))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [keras.Input((None, 3)), keras.layers.Masking(), L.GRU(2)],
        lambda: [keras.Input((None, 3), ragged=True), L.GlobalPooling1D("sum")],
    ],
)
def test_the_onnx_export_of_a_plain_keras_model_names_ours(layers, tmp_path):
    model = keras.Sequential(layers())
    model(X.to_tensor())
    with pytest.raises(ValueError, match=r"vs\.export"):
        model.export(tmp_path / "model.onnx", format="onnx")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_negative_numbers_in_onnx(dtype, tmp_path):
    import onnx

    x, row = keras.Input((None,), dtype=dtype, ragged=True), np.array([-15, -7, -1, 0, 2, 8], dtype)
    classes = K.Lambda(lambda x: tf.one_hot(tf.cast(x, tf.int32)[..., None], 3, axis=2)[..., 0], (None, 3))
    down, up = (K.Lambda(lambda x, by=by: x // by, (None,))(x) for by in (7, -7))
    outputs = {"down": down, "up": up, "left": x % 7, "over": x % -7, "classes": classes(x)}
    got = runtimes.export(vs.Model(x, outputs), tmp_path / "model", "onnx")(vs.ragged([row, row[:0]]))
    expected = {"down": row // 7, "up": row // -7, "left": row % 7, "over": row % -7}
    all_close(
        {name: own[0] for name, own in got.items()}, expected | {"classes": row[:, None] == np.arange(3)}
    )
    assert "OneHot" not in {node.op_type for node in onnx.load(tmp_path / "model").graph.node}


@FORMATS
def test_positions_far_into_a_stream(target, tmp_path):
    model = model_of(L.PositionEmbedding())
    served, start = runtimes.export(model, tmp_path / "model", target, stream=True), 987_654_321
    lengths = {"lengths": [2]} if target == "onnx" else {}
    reply = served.request(sequences=np.zeros((1, 2, 3)), state_0=[[start]], **lengths)
    angles = (start + np.arange(2)[:, None]) * [1, 1, 10000 ** (-2 / 3)]
    close(reply["outputs"][0], np.sin(angles + np.array([0, np.pi / 2, 0])))


@pytest.mark.parametrize("target", ["portable", "onnx"])
def test_a_request_of_no_rows_may_claim_any_width(target, tmp_path):
    x, width = keras.Input((None, 3), ragged=True), 2**30
    model = vs.Model(x, L.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True))
    served, nothing = runtimes.export(model, tmp_path / "model", target, stream=True), np.zeros((0, width, 3))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    reply = served.request(sequences=nothing, lengths=[], state_0=nothing, state_1=np.zeros((0, 1)))
    assert reply["outputs"].shape == (0, width, 3)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


def test_no_loop_returns_an_input_under_its_own_name(tmp_path):
    """OpenVINO would not load it."""
    import onnx

    runtimes.export(model_of(L.CRF(3)), tmp_path / "model", "onnx")
    bodies = [
        node.attribute[0].g for node in onnx.load(tmp_path / "model").graph.node if node.op_type == "Loop"
    ]
    assert bodies and not any({own.name for own in g.input} & {own.name for own in g.output} for g in bodies)
