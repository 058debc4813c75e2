"""A release that lacks a private name gives an error or a warning, never other numbers."""

import ast
import builtins
import functools
import importlib
import re
import tempfile
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import ROOT, all_close, draw, randomize

import varseq_tf as vs
from varseq_tf._compat import keras_names, keras_training, private, saved_model_names, tensorflow_names
from varseq_tf.batching import tracing

K, L = keras.layers, vs.layers
ROWS, Y = draw([3, 1], 2), np.ones((2, 1))
LOOKUPS = ("get", "function", "method")


def named():
    """Every name that the package looks up, read from its source."""
    found = set()
    for path in (ROOT / "varseq_tf" / "_compat").glob("*_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("private.") in LOOKUPS:
                found |= {own.value for own in ast.walk(node.args[-1]) if isinstance(own, ast.Constant)}
    return {name for name in found if isinstance(name, str)}


def small(*layers):
    return randomize(vs.Sequential([keras.Input((None, 2), ragged=True), *layers]))


def fit(x=ROWS, y=Y, **options):
    model = small(K.Dropout(0.5, seed=0), L.GlobalPooling1D("sum"), K.Dense(1))
    model.compile("adam", "mse", metrics=["mae"])
    return model.fit(x, y, shuffle=False, verbose=0, **options).history, model.get_weights()


def calls():
    x = keras.Input((None, 2), ragged=True)
    h = K.Dense(2, activity_regularizer="l2")(x)
    h = L.MultiHeadAttention(1, 1, use_gate=True)(h, h)
    model = randomize(vs.Model(x, L.FinalState(bidirectional=False)(L.GRU(1, return_sequences=True)(h))))
    stacked = randomize(small(K.Lambda(lambda x: x * 2), L.RNN([K.GRUCell(1)])))
    return vs.layer_outputs(model, ROWS)[model.layers[-1].name], vs.step(stacked, ROWS)


@tf.custom_gradient
def doubled(x):
    return 2 * x, lambda upstream: 2 * upstream


class Unusual(keras.Layer):
    def build(self, shape):
        self.plain = tf.Variable(2.0)

    def call(self, x):
        x = tf.function(lambda x: x * self.plain, autograph=False)(doubled(x))
        return tf.while_loop(lambda x: tf.reduce_max(x) > 1, lambda x: [x / 2], [x])[0]


def traced_code():
    with warnings.catch_warnings(action="ignore"):
        return small(Unusual())(vs.ragged(ROWS))


def single_functions():
    """Those that only an export, a strategy or an unusual model reaches."""
    layer, dataset = K.Dense(1), tf.data.Dataset.from_tensors(vs.ragged(ROWS))
    keras_names.build(layer, keras.KerasTensor((None, 2)))
    keras_names.built_shape(layer), keras_names.calls_of(layer), tensorflow_names.spec_of_none()
    list(tensorflow_names.saved_nodes(b"")), list(tensorflow_names.keeping_features(dataset).rebatch(1))
    with tensorflow_names.as_if_saving():
        keras_training.backed_up_place(keras.callbacks.BackupAndRestore(tempfile.gettempdir() + "/none"))
    tensorflow_names.replica_spec(types_of_replicas())
    keras_training.array_adapter(Y), list(tensorflow_names.ancestors(dataset))
    for source in (Batches(), torch.utils.data.DataLoader([1])):
        keras_training.converting_adapter(source, None, None, False)
    keras_names._check_logits.__wrapped__()
    with keras_names.own_call_context(), tf.Graph().as_default():
        keras_names.inherited_training(), tensorflow_names.constant_value(tf.constant(1))
    tensorflow_names.capturing_graph({}, []), tensorflow_names.transformation(dataset.shuffle(1))
    keras_training.batches_seen(keras.optimizers.SGD()), saved_model_names.signatures_and_assets(b"\xff")
    tracing.run(lambda values: values, [], layer), keras_training.loss_options(keras.losses.Huber())
    keras_training.keras_loss_name("mse"), tensorflow_names.count_of_inputs("Add")
    with keras.StatelessScope(collect_losses=True):
        keras_names.losses_of_trial([layer], lambda: None), keras_names.added_losses(layer)
        keras_names.assign_now(layer.bias, tf.zeros([1]))
    return 0


def types_of_replicas():
    from tensorflow.python.distribute import values

    return values.PerReplicaSpec(tf.TensorSpec([]))


class Batches(keras.utils.PyDataset):
    pass


def evaluate_and_predict():
    model = small(L.GlobalPooling1D("sum"))
    model.compile("sgd", "mse")
    return model.evaluate(ROWS, np.ones((2, 2)), verbose=0), small(K.Dense(1)).predict(
        ROWS, 1, verbose=0
    ).values


JOBS = [single_functions, calls, traced_code, evaluate_and_predict, lambda: fit(validation_data=(ROWS, Y))]
AT_IMPORT = {"Functional", "get_keras_mask", "default"}


def hide(monkeypatch, hidden, seen):
    """The name is gone for the package, as if it had been renamed. Keras and TensorFlow go on working."""

    def look_up(owner, name):
        seen.add(name)
        if name == hidden:
            raise AttributeError(name)
        return builtins.getattr(owner, name)

    monkeypatch.setattr(private, "getattr", look_up, raising=False)


@functools.cache
def usual(job):
    seen = set()
    with pytest.MonkeyPatch.context() as monkeypatch:
        hide(monkeypatch, None, seen)
        return job(), seen


@pytest.mark.slow
def test_each_private_name_is_taken_away_in_turn(monkeypatch):
    reached = set().union(*(usual(job)[1] for job in JOBS))
    assert sorted(named() - reached - AT_IMPORT) == []
    fallbacks = set()
    for name in sorted(reached - AT_IMPORT):
        job = next(job for job in JOBS if name in usual(job)[1])
        hide(monkeypatch, name, set())
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                all_close(job(), usual(job)[0])
            except private.Unsupported as error:
                said = str(error)
            else:
                said = " ".join(str(own.message) for own in caught)
                fallbacks.add(name)
        assert f"`{name}`" in said and "Keras 3.15 to" in said, name
    assert {"_call_flat", "_should_eval", "_set_attr", "_momentums", "_backend_update_step"} <= fallbacks


@pytest.mark.parametrize("name", sorted(AT_IMPORT))
def test_a_name_that_the_import_needs(name, monkeypatch):
    hide(monkeypatch, name, set())
    with pytest.raises(private.Unsupported, match=f"`{name}`.*Install a tested release"):
        keras_names.mark_as_default(lambda: None)
        spec = importlib.util.find_spec(keras_names.__name__)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_a_module_that_has_moved():
    with pytest.raises(private.Unsupported, match="`thing`"):
        private.get("keras.src.nowhere", "thing")


def test_training_does_not_rest_on_what_keras_noted_of_the_call():
    class Noisy(vs.Model):
        def call(self, x, training=False):
            return x * 0 * self.unused + float(training)

    model = Noisy()
    model.unused = model.add_weight(())
    model.compile("sgd", "mse")
    del model._call_has_training_arg
    assert model.fit(Y, Y, verbose=0).history["loss"] == [0]


@pytest.mark.parametrize(("library", "version"), [(keras, "3.99.0"), (tf, "3.0.0-rc1")])
def test_a_newer_release_gets_one_warning_that_names_it(library, version, monkeypatch):
    monkeypatch.setattr(library, "__version__", version)
    with pytest.warns(UserWarning, match=f"not been tested on .*{re.escape(version)}") as caught:
        private.warn_if_newer()
    assert len(caught) == 1
