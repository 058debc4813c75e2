"""Models as their authors wrote them: in a `vs.Model` on ragged rows, and in a `keras.Model` on padded ones.

The models of other packages import them as they are made, so the rest runs without them.
"""

import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import varseq_tf as vs
from benchmarks import tutorial_models
from benchmarks.memory import in_new_process
from benchmarks.results import Row, Table, Target, column, geometric_mean
from benchmarks.scale import Scale
from benchmarks.timing import Run
from benchmarks.tutorial_models import BLOCKS, CLASSES, FEATURES, HEADS, LONGEST, WIDTH, WORDS
from benchmarks.workloads import lognormal

ROWS, MEDIAN, SIGMA = 32, 50, 0.8
LENGTHS = lognormal(math.log(MEDIAN), SIGMA, LONGEST)(np.random.default_rng(0), ROWS)
_SIDES = {"varseq_tf": True, "Keras": False}


class Builder(NamedTuple):
    """Calling it makes the model: a `vs.Model` of ragged input, or with `ours=False` a `keras.Model`."""

    body: Callable[[Any], Any]
    takes_ids: bool = False
    label: Callable[[np.ndarray], Any] = lambda row: len(row) % CLASSES
    multiple: int = 1  # of which each length must be one
    package: str = "keras"  # that the body imports

    def __call__(self, ours: bool = True) -> keras.Model:
        shape, dtype = ((None,), "int32") if self.takes_ids else ((None, FEATURES), "float32")
        x = keras.Input(shape, dtype=dtype, ragged=ours)
        return (vs.Model if ours else keras.Model)(x, self.body(x))

    def rows(self, lengths: Any = LENGTHS) -> list[np.ndarray]:
        random, rounded = np.random.default_rng(1), [n + -n % self.multiple for n in lengths]
        if self.takes_ids:
            return [random.integers(1, WORDS, n, np.int32) for n in rounded]
        return [random.standard_normal((n, FEATURES), np.float32) for n in rounded]


def _tcn(x: Any) -> Any:
    from tcn import TCN

    return layers.Dense(CLASSES)(TCN(WIDTH, dilations=(1, 2, 4, 8))(x))


def _lmu(x: Any) -> Any:
    from keras_lmu import LMU

    hidden = layers.SimpleRNNCell(WIDTH)
    lmu = LMU(1, WIDTH, MEDIAN, hidden, hidden_to_memory=True, memory_to_memory=True, input_to_hidden=True)
    return layers.Dense(CLASSES)(lmu(x))


def _cfc(x: Any) -> Any:
    from ncps.keras import CfC

    return layers.Dense(CLASSES)(CfC(WIDTH)(x))


def _gpt2(ids: Any) -> Any:
    from keras_hub.models import GPT2Backbone

    backbone = GPT2Backbone(WORDS, BLOCKS, HEADS, WIDTH, 2 * WIDTH, max_sequence_length=LONGEST)
    h = backbone({"token_ids": ids, "padding_mask": ops.not_equal(ids, 0)})
    return backbone.token_embedding(h, reverse=True)


def _hub_encoder(ids: Any) -> Any:
    from keras_hub.layers import TokenAndPositionEmbedding, TransformerEncoder

    h = TokenAndPositionEmbedding(WORDS, LONGEST, WIDTH, mask_zero=True)(ids)
    for _ in range(BLOCKS):
        h = TransformerEncoder(2 * WIDTH, HEADS)(h)
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(h))


def _itself(row: np.ndarray) -> np.ndarray:
    return row


def _signs(row: np.ndarray) -> np.ndarray:
    return (row[:, 0] > 0).astype(np.int32)


MODELS = {
    "keras-tcn's TCN": Builder(_tcn, package="tcn"),
    "keras-lmu's LMU": Builder(_lmu, package="keras_lmu"),
    "ncps's CfC": Builder(_cfc, package="ncps"),
    "KerasHub's GPT2Backbone": Builder(_gpt2, True, _itself, package="keras_hub"),
    "KerasHub's TransformerEncoder": Builder(_hub_encoder, True, package="keras_hub"),
    "convolutional autoencoder": Builder(tutorial_models.autoencoder, label=_itself, multiple=4),
    "speech, Conv2D in front": Builder(tutorial_models.speech, label=lambda row: _signs(row[::2])),
    "Transformer classifier": Builder(tutorial_models.classifier, True),
    "miniature GPT": Builder(tutorial_models.miniature_gpt, True, _itself),
    "rotary attention by hand": Builder(tutorial_models.rotary, True),
    "BiLSTM, attention pooling": Builder(tutorial_models.pooled_bilstm, True),
    "U-Net": Builder(tutorial_models.u_net, label=_signs, multiple=4),
}


def padded(rows: list[Any]) -> np.ndarray:
    if np.ndim(rows[0]) == 0:
        return np.array(rows)
    return keras.utils.pad_sequences(rows, dtype=rows[0].dtype, padding="post")


def training_step(model: keras.Model, rows: list[np.ndarray]) -> Run:
    batch = vs.ragged(rows) if isinstance(model, vs.Model) else tf.constant(padded(rows))

    @tf.function
    def step(x: Any) -> Any:
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(model(x, training=True))
        return tape.gradient(total, model.trainable_weights)

    return lambda: step(batch)


def first_step(name: str, ours: bool, lengths: Any = LENGTHS) -> float:
    """The milliseconds from making the model to the end of `fit` on one batch."""
    builder = MODELS[name]
    importlib.import_module(builder.package)
    rows = builder.rows(lengths)
    labels = list(map(builder.label, rows))
    x, y = (rows, labels) if ours else (padded(rows), padded(labels))
    has_classes = np.issubdtype(np.asarray(labels[0]).dtype, np.integer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True) if has_classes else "mse"
    start = time.perf_counter()
    model = builder(ours)
    model.compile("adam", loss, run_eagerly=tf.config.functions_run_eagerly())
    model.fit(x, y, batch_size=ROWS, verbose=0)
    return 1000 * (time.perf_counter() - start)


def public(scale: Scale) -> Iterator[Table]:
    lengths, steps, waits, refused = scale.choose(LENGTHS, [2, 3]), list[Row](), list[Row](), list[str]()
    for name in scale.choose(list(MODELS), ["convolutional autoencoder"]):
        builder = MODELS[name]
        if importlib.util.find_spec(builder.package) is None:
            print(f"{name} is left out, since `{builder.package}` is missing. `make bench` installs it.")
            continue
        rows = builder.rows(lengths)
        runs = {"Keras": training_step(builder(ours=False), rows)}
        try:
            runs = {"varseq_tf": training_step(builder(), rows), **runs}
            runs["varseq_tf"]()
        except ValueError as error:
            print(f"{name} is refused: {error}")
            refused.append(name)
            continue
        times = scale.race(runs)
        steps.append({"model": name, **times, "ratio": times["Keras"] / times["varseq_tf"]})
        # In one process, whichever came second would find Keras's and TensorFlow's caches filled.
        times = {key: in_new_process(scale, first_step, name, ours, lengths) for key, ours in _SIDES.items()}
        waits.append({"model": name, **times, "cost": times["varseq_tf"] / times["Keras"]})
    yield Table(
        "Public models",
        f"A training step of a model as its authors wrote it, at width {WIDTH}, on {ROWS} rows whose lengths "
        f"are log-normal with a median of {MEDIAN}. The longest has {LENGTHS.max()} steps, and the mean is "
        f"{LENGTHS.mean():.0f}. The same code runs in a `vs.Model` on ragged rows, and in a `keras.Model` "
        "without XLA on rows padded to the longest. There it has a mask only if the model makes one, so "
        "the padding changes most of Keras's results. The models that name no package are written here in "
        "the styles of tutorials. For the autoencoder and the U-Net, lengths are rounded up to a multiple "
        "of 4. `make bench` installs the other packages, whose models are left out without them."
        + "".join(f" A `vs.Model` refuses this one: {name}." for name in refused),
        steps,
        [
            Target("a public model's training step, geometric mean", geometric_mean(steps, "ratio"), 2.5),
            Target("a public model's training step, worst", min(column(steps, "ratio")), 1),
            Target("public models that are refused", len(refused), 0, at_most=True, unit=""),
        ],
    )
    yield Table(
        "The wait for a public model's first step",
        "From making the model to the end of `fit` with Adam on that batch. Each time is of one run in a "
        "new process, after the imports. The cost is our time over Keras's.",
        waits,
        [Target("the wait for a public model, geometric mean", geometric_mean(waits, "cost"), 1.3, True)],
    )
