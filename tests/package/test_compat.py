"""Each private name of Keras and TensorFlow that the package relies on still behaves.

`TrialRun` and the true case of `has_other_workers` are exercised in test_distribute.py, and
`like_functional` in test_formats.py. `converting_adapter` is in test_reading.py, the rescaling of
activity losses in test_routes.py, and `is_exporting_onnx` in test_converted.py. `backed_up_place`,
`shuffled` and `ancestors` are in test_resuming.py.
"""

import re

import keras
import numpy as np
import tensorflow as tf
from helpers import ROOT, close

from varseq_tf._compat import keras_names, keras_training, tensorflow_names


def test_no_other_module_imports_private_code():
    for path in (ROOT / "varseq_tf").rglob("*.py"):
        assert path.parent.name == "_compat" or not re.search(
            r"keras\.src|tensorflow\.(python|core)|\b_keras_", path.read_text()
        )


def test_saving_retraces_and_says_so(tmp_path):
    seen, module = [], tf.Module()
    module.function = tf.function(
        lambda: seen.append(tensorflow_names.is_saving()) or tf.sin(1.0), input_signature=[]
    )
    module.function()
    tf.saved_model.save(module, tmp_path)
    assert seen == [False, True]
    assert "Sin" in {
        node.op for node in tensorflow_names.saved_nodes((tmp_path / "saved_model.pb").read_bytes())
    }
    with tensorflow_names.as_if_saving():
        assert tensorflow_names.is_saving()


def test_what_tapes_watch():
    x, y = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert tensorflow_names.is_watched([y, x]) and not tensorflow_names.is_watched([y])


def test_wants_gradient():
    class Op:
        skip_input_indices = (0,)

    # test_native.py shows that a real tape fills this in.
    assert [tensorflow_names.wants_gradient(Op, index) for index in (0, 1)] == [False, True]


def test_the_requested_device_is_seen_from_inside_a_trace():
    def inner_scope():
        with tf.device("CPU:1"):
            seen.append(tensorflow_names.requested_device())

    seen = [tensorflow_names.requested_device()]
    tf.function(inner_scope)()
    with tf.device("CPU:1"):
        tf.function(lambda: seen.append(tensorflow_names.requested_device()))()
    assert seen[0] == "" and all(name.endswith("CPU:1") for name in seen[1:])


def test_a_lone_process_has_no_other_workers():
    assert tensorflow_names.has_other_workers() is False


def test_masks_go_to_and_from_keras_layers():
    assert keras_names.get_mask(keras.layers.Masking()(np.array([[[1.0], [0.0]]]))).numpy().tolist() == [
        [True, False]
    ]
    masked = keras_names.with_mask(tf.constant([[[1.0], [5.0]]]), tf.constant([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(masked) == 1


def test_loss_names_resolve_as_in_compile():
    y_true, y_pred = tf.zeros([1]), tf.fill([1, 2], 0.5)
    close(keras_training.resolve_loss("crossentropy", y_true, y_pred)(y_true, y_pred), np.log(2))


def test_which_losses_take_logits():
    for from_logits in (False, True):
        assert (
            keras_training.takes_logits(keras.losses.SparseCategoricalCrossentropy(from_logits))
            is from_logits
        )
    assert keras_training.takes_logits(keras.losses.Loss()) is False


def test_dropout_masks_can_be_replaced():
    cell = keras.layers.GRUCell(2, dropout=0.5, recurrent_dropout=0.5)
    cell.get_dropout_mask(tf.ones([1, 2])), cell.get_recurrent_dropout_mask(tf.ones([1, 2]))
    keras_names.set_dropout_masks(cell, ("input", "recurrent"))
    assert (cell.get_dropout_mask(None), cell.get_recurrent_dropout_mask(None)) == ("input", "recurrent")


def test_layers_and_graphs():
    dense, dropout = keras.layers.Dense(2), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((3,)), dense, dropout])
    graph = keras_names.graph_of(model)
    assert isinstance(graph, keras_names.Functional) and keras_names.graph_of(dense) is None
    assert [layer for layer in keras_names.all_layers(model) if layer in (dense, dropout)] == [dense, dropout]
    assert keras_names.takes(dropout, "training") and not keras_names.takes(dropout, "mask")
    assert tuple(keras_names.built_shape(dense)) == (None, 3)
    assert [call.operation for call in keras_names.calls(graph)] == [dense, dropout]
    assert keras_names.producer(graph.outputs[0]).operation is dropout
    assert [call.inputs for call in keras_names.calls_of(dense)] == [graph.inputs]
    assert keras_names.inner_layers(model)[1:3] == [dense, dropout]
    assert keras_names.match_inputs(graph, {graph.inputs[0].name: 7, "other": 8}) == [7]
    assert keras_names.standardize_inputs(graph, np.ones((1, 3), "int32"))[0].dtype == tf.float32
    assert keras_names.is_builtin(keras.layers.Dense) and not keras_names.is_builtin(type(model.name))
    assert keras_names.required_arguments(keras.layers.MultiHeadAttention(1, 1)) == 2


def test_logits_follow_a_softmax():
    chances = keras_names.rearranged(
        lambda t: t[:1], keras.activations.softmax(tf.constant([[0.0, 40.0]] * 2))
    )
    close(keras.losses.sparse_categorical_crossentropy(tf.zeros([1]), chances), [40])


def test_the_options_of_a_loss():
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    assert keras_training.ignored_class(loss) == -1 and keras_training.is_sparse(loss)
    assert all(map(keras_training.is_keras_loss, [loss, "mse", keras.losses.huber]))
    assert not any(map(keras_training.is_keras_loss, [lambda a, b: a - b, type("Own", (keras.Loss,), {})()]))
    assert keras_training.is_builtin_loss(loss) and not keras_training.is_sparse(keras.losses.Huber())


def test_a_trial_leaves_the_call_around_it_alone():
    dropout = keras.layers.Dropout(0.9)

    class Outer(keras.Layer):
        def call(self, x):
            with keras_names.own_call_context(), keras_names.inferring_shapes():
                assert keras_names.is_inferring_shapes()
                dropout(x, training=True)
            return dropout(x)

    close(Outer()(tf.ones([1, 9])), np.ones((1, 9)))


def test_weights_are_read_in_the_compute_dtype():
    dense = keras.layers.Dense(1, dtype="mixed_float16")
    dense.build((None, 1))
    with keras_names.autocast(dense):
        assert tf.convert_to_tensor(dense.kernel).dtype == tf.float16


def test_a_spec_that_keeps_its_features_is_still_a_plain_spec():
    rows = tf.RaggedTensor.from_row_lengths(tf.ones([3, 2]), [1, 2])
    dataset = tensorflow_names.keeping_features(tf.data.Dataset.from_tensors(rows))
    assert dataset.element_spec == tf.type_spec_from_value(rows)
    assert [batch.values.shape for batch in dataset.rebatch([2, 0]).take(2)] == [(3, 2), (0, 2)]


def test_a_flat_call_of_a_loop_that_stays_a_function():
    @tf.function
    def count(limit):
        (result,) = tf.while_loop(lambda i: i < limit, lambda i: (i + 1,), (0,))
        tensorflow_names.keep_as_function_call()
        return result

    traced = count.get_concrete_function(tf.TensorSpec([], tf.int32))
    (loop,) = (op for op in traced.graph.get_operations() if "While" in op.type)
    assert loop.get_attr("_lower_using_switch_merge") is False
    assert tensorflow_names.flat_caller(traced)([tf.constant(3)]) == 3
