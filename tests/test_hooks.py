"""Each private name of Keras and TensorFlow that the package relies on still behaves.

`TrialRun` and the true case of `has_other_workers` are exercised in test_distribute.py, and
`like_functional` in test_formats.py.
"""

import re

import keras
import numpy as np
import tensorflow as tf
from helpers import ROOT, close

from varseq_tf import hooks


def test_no_other_module_imports_private_code():
    for path in (ROOT / "varseq_tf").rglob("*.py"):
        assert path.name == "hooks.py" or not re.search(
            r"keras\.src|tensorflow\.(python|core)|\b_keras_", path.read_text()
        )


def test_saving_retraces_and_says_so(tmp_path):
    seen, module = [], tf.Module()
    module.function = tf.function(lambda: seen.append(hooks.is_saving()) or tf.sin(1.0), input_signature=[])
    module.function()
    tf.saved_model.save(module, tmp_path)
    assert seen == [False, True]
    assert "Sin" in {node.op for node in hooks.saved_nodes((tmp_path / "saved_model.pb").read_bytes())}
    with hooks.as_if_saving():
        assert hooks.is_saving()


def test_what_tapes_watch():
    x, y = tf.constant(1.0), tf.constant(2.0)
    for persistent in (False, True):
        with tf.GradientTape(persistent) as tape:
            tape.watch(x)
            assert hooks.is_watched([y, x]) and not hooks.is_watched([y])
            assert hooks.is_watched_repeatedly([x]) == persistent


def test_wants_gradient():
    class Op:
        skip_input_indices = (0,)

    # test_native.py shows that a real tape fills this in.
    assert [hooks.wants_gradient(Op, index) for index in (0, 1)] == [False, True]


def test_the_requested_device_is_seen_from_inside_a_trace():
    def inner_scope():
        with tf.device("CPU:1"):
            seen.append(hooks.requested_device())

    seen = [hooks.requested_device()]
    tf.function(inner_scope)()
    with tf.device("CPU:1"):
        tf.function(lambda: seen.append(hooks.requested_device()))()
    assert seen[0] == "" and all(name.endswith("CPU:1") for name in seen[1:])


def test_a_lone_process_has_no_other_workers():
    assert hooks.has_other_workers() is False


def test_masks_go_to_and_from_stock_layers():
    assert hooks.get_mask(keras.layers.Masking()(np.array([[[1.0], [0.0]]]))).numpy().tolist() == [
        [True, False]
    ]
    masked = hooks.with_mask(tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(masked) == 1


def test_loss_names_resolve_as_in_compile():
    y_true, y_pred = tf.zeros([1]), tf.fill([1, 2], 0.5)
    close(hooks.resolve_loss("crossentropy", y_true, y_pred)(y_true, y_pred), np.log(2))


def test_which_losses_take_logits():
    for from_logits in (False, True):
        assert hooks.takes_logits(keras.losses.SparseCategoricalCrossentropy(from_logits)) is from_logits
    assert hooks.takes_logits(keras.losses.Loss()) is False


def test_dropout_masks_can_be_replaced():
    cell = keras.layers.GRUCell(2, dropout=0.5, recurrent_dropout=0.5)
    hooks.set_dropout_masks(cell, ("input", "recurrent"))
    assert (cell.get_dropout_mask(None), cell.get_recurrent_dropout_mask(None)) == ("input", "recurrent")


def test_layers_and_graphs():
    dense, dropout = keras.layers.Dense(2), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((3,)), dense, dropout])
    graph = hooks.graph_of(model)
    assert isinstance(graph, hooks.Functional) and hooks.graph_of(dense) is None
    assert [layer for layer in hooks.all_layers(model) if layer in (dense, dropout)] == [dense, dropout]
    assert hooks.takes(dropout, "training") and not hooks.takes(dropout, "mask")
    assert tuple(hooks.built_shape(dense)) == (None, 3)
    assert [call.operation for call in hooks.calls(graph)] == [dense, dropout]
    assert hooks.producer(graph.outputs[0]).operation is dropout
    outputs = hooks.run_graph(
        graph, tf.zeros([1, 3]), lambda _, x, training: x + int(training), training=True
    )
    assert outputs.numpy().tolist() == [[2, 2, 2]]
