"""An eager `vs.step` or `vs.generate` keeps its trace, and never gives a result that is out of date."""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import time
import types
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, draw, randomize

import varseq_tf as vs
from varseq_tf.batching.watching import Watch

X = vs.ragged(draw([5, 0, 2], 3))
OFFSET, settings = 1.0, types.ModuleType("settings")
settings.scale = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Holder:
    shared = 1.0

    def __init__(self):
        self.scale, self.vocabulary = 1.0, ["a"]

    def __call__(self):
        return self.scale

    @property
    def computed(self):
        return OFFSET

    @staticmethod
    def static():
        return OFFSET


@functools.lru_cache(maxsize=0)
def decorated():
    return OFFSET


@functools.lru_cache
def cached():
    return Holder()


class Single:
    instance = Holder()

    def __new__(cls):
        return cls.instance


class Attributes(dict):
    __getattr__ = dict.__getitem__


Mode = enum.Enum("Mode", "WIDE")
LOG, BY_KEY = logging.getLogger(__name__), Attributes(scale=1.0, mode=Mode.WIDE)
cached()


class Scale(keras.Layer):
    """`read` gets the layer, and gives the factor."""

    def __init__(self, read):
        super().__init__()
        self.pair = [1, 2]
        self.read, self.factor, self._terms, self.slotted = read, 1.0, [1.0], Slotted()
        self.holder, self.holders = Holder(), {"first": [Holder()]}
        self.nested = types.SimpleNamespace(inner=Holder(), sizes=[1.0], array=np.ones(1, "float32"))
        self.nested.order = [1, 2]
        self.nested.queue, self.partial = (
            collections.deque([1.0]),
            functools.partial(Holder.__call__, Holder()),
        )

    def call(self, x):
        return x * self.read(self)


def set_offset(_, patch):
    patch.setitem(globals(), "OFFSET", 2.0)


def sets(owner, name="scale"):
    return lambda layer, patch: patch.setattr(owner(layer), name, 2.0)


CHANGES = {
    "attribute": (lambda own: own.factor, sets(lambda own: own, "factor")),
    "private list": (lambda own: sum(own._terms), lambda own, _: own._terms.append(1.0)),
    "class": (lambda own: own.holder.shared, sets(lambda _: Holder, "shared")),
    "global": (lambda _: OFFSET, set_offset),
    "module": (lambda _: settings.scale, sets(lambda _: settings)),
    "object in an object": (lambda own: own.nested.inner.scale, sets(lambda own: own.nested.inner)),
    "list in an object": (lambda own: sum(own.nested.sizes), lambda own, _: own.nested.sizes.append(1.0)),
    "order": (lambda own: own.pair[0] * own.nested.order[0], lambda own, _: own.nested.order.reverse()),
    "array": (lambda own: float(own.nested.array[0]), lambda own, _: own.nested.array.fill(2)),
    "deque": (lambda own: own.nested.queue[-1], lambda own, _: own.nested.queue.append(2.0)),
    "object in a dict": (
        lambda own: own.holders["first"][0].scale,
        sets(lambda own: own.holders["first"][0]),
    ),
    "slots": (lambda own: own.slotted.scale, sets(lambda own: own.slotted)),
    "callable object": (lambda own: own.holder(), sets(lambda own: own.holder)),
    "partial": (lambda own: own.partial(), sets(lambda own: own.partial.args[0])),
    "property": (lambda own: own.holder.computed, set_offset),
    "static method": (lambda own: own.holder.static(), set_offset),
    "cache": (lambda _: cached().scale, sets(lambda _: cached())),
    "singleton": (lambda _: Single().scale, sets(lambda _: Single())),
    "trainable": (lambda own: 2 - own.trainable, lambda own, _: setattr(own, "trainable", False)),
    "keys as attributes": (lambda _: BY_KEY.scale, lambda _, patch: patch.setitem(BY_KEY, "scale", 2.0)),
    "beside an enum": (
        lambda own: vars(own)["factor"] * len(BY_KEY.mode.name) / 4,
        sets(lambda own: own, "factor"),
    ),
    "beside a log": (lambda own: LOG.debug("called") or own.factor, sets(lambda own: own, "factor")),
    "decorated": (lambda _: decorated(), set_offset),
    "by name": (lambda own: getattr(own.nested, "INNER".lower())(), sets(lambda own: own.nested.inner)),
}
GENERATOR, COUNTER = np.random.default_rng(0), itertools.count()
UNKNOWN = {
    "random": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
    "generator": lambda _: GENERATOR.normal(),
    "environment": lambda _: float(os.environ.get("SCALE", 1)),
    "time": lambda _: time.time() % 1,
    "iterator": lambda _: next(COUNTER),
}


def model_of(*layers):
    return randomize(vs.Sequential([keras.Input((None, 3), ragged=True), *layers]))


@pytest.mark.parametrize("name", CHANGES)
def test_the_watch_sees_a_change(name, monkeypatch):
    read, change = CHANGES[name]
    before = Watch(layer := Scale(read))
    assert not before.unknown and Watch(layer).settings == before.settings and read(layer) == 1
    assert before.holds()
    change(layer, monkeypatch)
    assert read(layer) == 2 and not before.holds() and Watch(layer).settings != before.settings


@pytest.mark.parametrize("name", UNKNOWN)
def test_the_watch_names_what_it_cannot_look_into(name):
    assert Watch(Scale(UNKNOWN[name])).unknown.split(" > ")[1] == "read"


def test_what_no_call_reads_is_not_watched():
    layer = Scale(lambda own: own.holder.scale / np.sqrt(2) * keras.random.uniform(()))
    layer.holder.generator = np.random.default_rng(0)
    watch = Watch(layer)
    layer.holder.vocabulary.append("b")
    assert watch.holds() and not watch.unknown


@pytest.mark.slow
def test_an_eager_step_keeps_its_trace_until_something_changes(monkeypatch):
    model = model_of(Scale(CHANGES["module"][0]), dense := keras.layers.Dense(2), vs.layers.GRU(2))
    for change in (
        lambda: dense.bias.assign([1, 2]),
        lambda: monkeypatch.setattr(settings, "scale", 3.0),
        lambda: setattr(dense, "activation", keras.activations.tanh),
    ):
        before = vs.step(model, X)[0]
        with monkeypatch.context() as patch:
            patch.setattr(vs.graph.chunked, "stepper_for", None)  # The kept trace needs no Python.
            close(vs.step(model, X[:2])[0], before[:2])
        change()
        close(after := vs.step(model, X)[0], model(X))
        assert not np.allclose(before, after)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(vs.step(model, X)[0])
    assert tape.gradient(total, dense.bias) is not None


class Eager(vs.layers.SequenceLayer):
    streams = True

    def call_flat(self, values, row_splits):
        return tf.constant(2 * values.numpy())

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scale(lambda _: 2 + 0 * time.time()), "read > time"),
        (Eager, "fails in a graph"),
    ],
)
def test_a_step_that_stays_eager_says_so_once(make, reason):
    model = model_of(make())
    with pytest.warns(UserWarning, match=f"runs eagerly.*{reason}") as caught:
        for _ in range(3):
            close(vs.step(model, X)[0], 2 * X)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_only_values_that_keep_changing_give_a_warning():
    model = model_of(layer := Scale(CHANGES["attribute"][0]))
    with warnings.catch_warnings(action="error"):
        for factor in range(8):
            layer.factor = float(factor)
            for _ in range(4):
                close(vs.step(model, X)[0], factor * X)
    with pytest.warns(UserWarning, match="keep changing"):
        for factor in range(8):
            layer.factor = float(factor)
            close(vs.step(model, X)[0], factor * X)


@pytest.mark.slow
def test_generate_traces_again_for_what_it_cannot_watch():
    signs = random.Random(0)
    first = signs.getstate()
    tokens = keras.Input((None,), dtype="int32", ragged=True)
    table = keras.layers.Embedding(2, 2, keras.initializers.Identity())
    model = vs.Model(tokens, Scale(lambda _: 1.0 if signs.getstate() == first else -1.0)(table(tokens)))
    with pytest.warns(UserWarning, match="traced again at each call"):
        assert vs.generate(model, [[0]], max_steps=2).to_list() == [[0, 0]]
    signs.random()
    assert vs.generate(model, [[0]], max_steps=2).to_list() == [[1, 0]]
