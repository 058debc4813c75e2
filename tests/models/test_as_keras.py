"""On dense input with no mask, a vs.Model does what a keras.Model does. The two run side by side."""

import collections
import functools
import inspect
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import torch
from helpers import all_close, draw, randomize, slow

import varseq_tf as vs

K = keras.layers
(X,), (Z,), (Y,), (W,) = draw([12], 3), draw([12], 3, seed=1), draw([12], 2, seed=2), draw([12], seed=3)
W, CLASSES = W**2, np.arange(12) % 2
HOOKS = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_") and "on_batch" not in name]


def recorder(calls, hooks):
    def hook(name, callback, *args, logs=None, **_):
        logs = args[-1] if args and isinstance(args[-1], dict) else logs or {}
        step = [own for own in args if isinstance(own, int)]
        calls.append((f"{name} {step} {list(logs)} {callback.params['steps']}", list(logs.values())))

    methods = {
        name: functools.partialmethod(lambda own, name, *a, **k: hook(name, own, *a, **k), name)
        for name in hooks
    }
    return type("Recorder", (keras.callbacks.Callback,), methods)()


def side_by_side(make, run, hooks=HOOKS):
    """`run(model, options)` must give the same results, calls, warnings and weights for both kinds."""
    found = []
    for kind in (keras.Model, vs.Model):
        calls, model = [], randomize(make(kind))
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = run(model, {"verbose": 0, "callbacks": [recorder(calls, hooks)]})
        ran_out = any("ran out of data" in str(own.message) for own in caught)
        names = (
            [path for path, _ in keras.tree.flatten_with_path(result)],
            [name for name, _ in calls],
            ran_out,
        )
        found.append((names, [result, [values for _, values in calls], model.get_weights()]))
    assert found[1][0] == found[0][0]
    all_close(found[1][1], found[0][1])


def simple(kind, sparse=False, **options):
    x = keras.Input((3,), sparse=sparse)
    model = kind(x, K.Dense(2)(x))
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"], **options)
    return model


def whole_job(data, options, model, *, size=None, **more):
    """`data()` gives the arguments anew for each use."""
    epochs = 1 if inspect.isgenerator(data()[0]) else 2
    history = model.fit(*data(), batch_size=size, epochs=epochs, shuffle=False, **options, **more).history
    logs = model.evaluate(*data(), batch_size=size, **options)
    return history, logs, model.predict(data()[0], size, **options)


def tuples(weights=False):
    return [(X[i : i + 4], Y[i : i + 4], *[W[i : i + 4]] * weights) for i in (0, 4, 8)]


class Listed(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return list(tuples(weights=True)[index])


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


FORMS = {
    "arrays": lambda: (X.astype(float), Y),
    "tensors": lambda: (tf.constant(X), tf.constant(Y, tf.float64)),
    "in lists": lambda: ([X], [Y]),
    "tables": lambda: (pd.DataFrame(X), pd.DataFrame(Y)),
    "torch tensors": lambda: (torch.tensor(X), torch.tensor(Y)),
    "SciPy": lambda: (scipy.sparse.csr_matrix(X), Y),
    "sparse tensor": lambda: (tf.sparse.from_dense(X), Y),
    "Dataset": lambda: (dataset(),),
    "Dataset of unknown size": lambda: (dataset().filter(lambda *_: True),),
    "PyDataset": lambda: (Listed(),),
    "generator": lambda: ((batch for batch in tuples(weights=True)),),
    "generator of SciPy": lambda: (((scipy.sparse.csr_matrix(x), y) for x, y in tuples()),),
    "DataLoader": lambda: (torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), batch_size=4),),
}


@pytest.mark.parametrize(
    "form", ["arrays", "Dataset", *(slow(n) for n in FORMS if n not in ("arrays", "Dataset"))]
)
def test_every_form_of_data(form):
    size, is_sparse = 4 if len(FORMS[form]()) > 1 else None, "SciPy" in form or "sparse" in form
    if form == "Dataset of unknown size" and keras.__version__ < "3.16":
        pytest.skip("Keras 3.15 miscounts a pass whose size it does not know")
    side_by_side(
        lambda kind: simple(kind, is_sparse),
        lambda model, options: whole_job(FORMS[form], options, model, size=size),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "hooks", [HOOKS, [name for name in HOOKS if "batch" not in name]], ids=["batches", "epochs"]
)
def test_every_argument(hooks):
    def run(model, options):
        def fit(*data, **more):
            return model.fit(*data, **{"epochs": 2, "shuffle": False, **options, **more}).history

        held_out = (Z, Y, W)
        return [
            fit(X, Y, steps_per_epoch=3, validation_data=held_out, validation_steps=2),
            fit(X, Y, batch_size=4, steps_per_epoch=2, validation_split=0.25, validation_batch_size=3),
            fit(X, Y, batch_size=4, sample_weight=W, validation_data=list(held_out), validation_freq=[2]),
            fit(X, Y, batch_size=4, class_weight={0: 3.0}, initial_epoch=1, shuffle="batch"),
            fit(X, Y, batch_size=4, steps_per_epoch=5, epochs=1),
            fit(dataset(), steps_per_epoch=-1, validation_data=(dataset(),)),
            model.evaluate(X, Y, sample_weight=W, steps=2, return_dict=True, **options),
            model.predict(X, steps=4, **options),
            model.predict(dataset(), steps=-1, **options),
            model.train_on_batch(X, Y, class_weight={1: 2.0}),
            model.test_on_batch(X, Y, W, return_dict=True),
            model.predict_on_batch(X),
        ]

    side_by_side(simple, run, hooks)


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_test_begin"])
def test_a_stop_that_is_asked_for_early(hook):
    def run(model, options):
        def stop(*_, **__):
            setattr(model, "stop_evaluating" if "test" in hook else "stop_training", True)

        options["callbacks"].append(type("Stop", (keras.callbacks.Callback,), {hook: stop})())
        return model.fit(X, Y, 2, 2, shuffle=False, validation_data=(X, Y), **options).history

    side_by_side(simple, run, ["on_epoch_end"])


def outputs_of(x, structure):
    return keras.tree.map_structure(lambda name: K.Dense(2, name=name)(x), structure)


def total_of_parts(y_true, y_pred):
    return sum(keras.losses.mean_squared_error(y_true[key], y_pred[key]) for key in y_true)


LOSSES = {
    "a list under a name": ({"a": "a", "b": "b"}, {"b": ["mae"], "a": "mse"}, {"a": 1.0, "b": [3.0]}),
    "two on one output": ({"a": "a", "b": "b"}, {"a": ["mse", "huber"], "b": "mae"}, [1.0, 2.0, 3.0]),
    "nested": ({"a": ["c", "d"], "b": "b"}, {"a": ["mse", "mae"], "b": "mae"}, None),
    "one on a structure": ({"a": {"c": "c", "d": "d"}, "b": "b"}, {"a": total_of_parts, "b": "mae"}, None),
    "by name for a list": (["b", "a"], {"a": "mse", "b": "mae"}, {"a": 2.0, "b": 5.0}),
    "one object twice": (["a", "b"], [MSE := keras.losses.MeanSquaredError(), MSE], [1.0, 5.0]),
    "none for one": (["a", "b", "c"], ["mse", None, "mae"], None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_every_structure_of_losses(name):
    structure, loss, weights = LOSSES[name]

    def make(kind):
        x = keras.Input((3,))
        model = kind(x, outputs_of(x, structure))
        model.compile("sgd", loss, weights)
        return model

    y = keras.tree.map_structure(lambda name: Y * (ord(name) - 96), structure)
    side_by_side(make, lambda model, options: model.fit(X, y, 4, shuffle=False, **options).history)


def test_a_step_of_ones_own_gets_no_complaint_from_autograph(caplog):
    class Own(vs.Model):
        def test_step(self, data):
            x, y = data
            self.compute_loss(x, y, self(x), W)
            return self.compute_metrics(x, y, self(x), W)

        def train_step(self, data):
            logs = super().train_step(data)
            if logs["loss"] > 0:  # AutoGraph makes a branch of this.
                logs["loss"] += 1000
            return logs

    assert simple(Own).evaluate(X, Y, verbose=0)[0] > 0
    assert simple(Own).fit(X, Y, verbose=0).history["loss"][0] > 0
    assert "AutoGraph" not in caplog.text


def test_two_outputs_of_one_layer():
    def make(kind):
        x = keras.Input((4, 3))
        model = kind(x, K.LSTM(2, return_state=True, name="read")(x)[1:])
        model.compile("sgd", ["mse", "mse"], [1.0, 10.0])
        return model

    x, y = X.reshape(3, 4, 3), [Y[:3], Y[3:6]]
    side_by_side(make, lambda model, options: model.evaluate(x, y, **options))


@pytest.mark.slow
def test_nested_and_optional_inputs():
    class Join(keras.Layer):
        def call(self, a, b, c=None):
            return a + 2 * b if c is None else a + b + c

    def make(kind):
        a, b, c = keras.Input((3,)), keras.Input((3,)), keras.Input((3,), optional=True)
        model = kind({"pair": [a, b], "more": c}, K.Dense(2)(Join()(a, b, c)))
        model.compile("sgd", "mse")
        return model

    for more in (X, None):
        data = functools.partial(lambda more: ({"pair": [X, Z], "more": more}, Y), more)
        side_by_side(make, lambda model, options, data=data: whole_job(data, options, model, size=4))


Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.mark.parametrize("x", [[X, Z], slow(Pair(X, Z))], ids=["list", "named tuple"])
def test_a_subclassed_model_with_several_inputs_and_outputs(x):
    def make(kind):
        class Both(kind):
            def call(self, pair):
                return [self.dense(getattr(pair, "first", pair[0])), self.dense(pair[1])]

        model = Both()
        model.dense = K.Dense(2)
        model.dense.build((None, 3))
        model.compile("sgd", ["mse", "mae"])
        return model

    side_by_side(make, lambda model, options: whole_job(lambda: (x, [Y, -Y]), options, model, size=4))


def train_step(self, data):
    x, y = data
    with tf.GradientTape() as tape:
        loss = self.compute_loss(y=y + tf.ones((x.shape[0], 2)), y_pred=self(x))  # It needs a known size.
    self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
    return {"own": loss}


OVERRIDES = {
    "train_step": lambda base: train_step,
    "test_step": lambda base: functools.wraps(base.test_step)(
        lambda self, data: {"own": tf.reduce_sum(data[1])}
    ),
    "predict_step": lambda base: lambda self, data: {"own": 2 * self(data)},
    "compute_loss": lambda base: (
        lambda self, x, y, y_pred, sample_weight: 3 * base.compute_loss(self, x, y, y_pred)
    ),
    "compute_metrics": lambda base: lambda self, *a, **k: {**base.compute_metrics(self, *a, **k), "own": 1.0},
    "evaluate": lambda base: (
        lambda self, *a, **k: {"own": base.evaluate(self, *a, **k | {"return_dict": True})["loss"]}
    ),
}


@pytest.mark.parametrize("name", ["train_step", *map(slow, list(OVERRIDES)[1:])])
def test_every_overridden_step(name):
    def make(kind):
        class Own(kind):
            def call(self, x):
                return self.dense(x)

        model = type("Overriding", (Own,), {name: OVERRIDES[name](kind)})()
        model.dense = K.Dense(2)
        model(X)
        model.compile("sgd", "mse", metrics=None if name == "train_step" else ["mae"])
        return model

    side_by_side(
        make, lambda model, options: whole_job(lambda: (X, Y), options, model, size=4, validation_data=(Z, Y))
    )


def test_a_wrapped_function_of_the_users_own_is_called():
    def run(model, options):
        model.make_train_function()
        original, calls = model.train_function, []
        model.train_function = functools.wraps(original)(
            lambda iterator: calls.append(1) or original(iterator)
        )
        model.fit(X, Y, 4, shuffle=False, **options)
        return len(calls)

    side_by_side(simple, run)


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.each = K.TimeDistributed(K.Dense(2))

    def call(self, x):
        return self.each(x)


@pytest.mark.parametrize("layer", [lambda: K.TimeDistributed(K.Dense(2)), slow(Block)])
def test_time_distributed_keeps_all_the_steps(layer):
    def make(kind):
        x = keras.Input((None, 3))
        model = kind(x, layer()(x))
        model.compile("sgd", "mse")
        return model

    x, y = X.reshape(2, 6, 3), Y.reshape(2, 6, 2)
    spec = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, None, 2])
    data = tf.data.Dataset.from_generator(lambda: iter([(x, y)]), output_signature=spec).apply(
        tf.data.experimental.assert_cardinality(1)
    )
    side_by_side(
        make, lambda model, options: [whole_job(lambda: (data,), options, model), model.predict(x, **options)]
    )


def test_time_distributed_on_uneven_rows_is_right():
    layer, rows = K.TimeDistributed(K.Dense(2)), draw([5, 2, 5], 3)
    model = vs.Sequential([keras.Input((None, 3), ragged=True), vs.layers.PerSequence(layer)])
    all_close(list(model.predict(rows, verbose=0)), [layer(row[None])[0] for row in rows])
    model = vs.Sequential([keras.Input((None, 3), ragged=True), block := Block()])
    all_close(list(model.predict(rows, verbose=0)), [block(row[None])[0] for row in rows])

    class Summing(Block):
        def call(self, x):
            return self.each(tf.cumsum(x, 1))

    model = vs.Sequential([keras.Input((None, 3), ragged=True), block := Summing()])
    all_close(list(model.predict(rows, verbose=0)), [block(row[None])[0] for row in rows])
