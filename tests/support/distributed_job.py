"""One training job, run under any strategy. As a script it is one of two workers.

Usage: distributed_job.py FOLDER [STEP_TO_DIE_AT], with TF_CONFIG set.
"""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import draw, draw_ids, randomize

import varseq_tf as vs

# In batches of 4, the last leaves one replica with no rows, and the second with no steps.
LENGTHS = [9, 7, 1, 2, 3, 5, 0, 0, 4]
IDS, FLOATS = draw_ids(LENGTHS, 9), draw(LENGTHS, 3)
TAGS, CLASSES = draw_ids(LENGTHS, 3, seed=1), np.arange(9) % 3
LOSS, EPOCHS = "sparse_categorical_crossentropy", 3


def data(features, labels):
    return {"ids": IDS, "floats": FLOATS}[features], {"steps": TAGS, "rows": CLASSES}[labels]


def make_model(features, labels):
    rnn = vs.layers.LSTM(4, return_sequences=True, kernel_regularizer="l2", activity_regularizer="l2")
    first = {
        "ids": lambda: [keras.Input((None,), dtype="int32", ragged=True), keras.layers.Embedding(9, 3)],
        "floats": lambda: [keras.Input((None, 3), ragged=True), keras.layers.AveragePooling1D(2, 1, "same")],
    }[features]()
    pooling = [vs.layers.FinalState(bidirectional=True)] if labels == "rows" else []
    return randomize(
        vs.Sequential([*first, vs.layers.Bidirectional(rnn), *pooling, keras.layers.Dense(3, "softmax")])
    )


def with_fit(strategy, features, labels, callbacks=(), shuffle=False):
    with strategy.scope():
        model = make_model(features, labels)
        model.compile(keras.optimizers.Adam(0.05), LOSS, metrics=["accuracy"])
    x, y = data(features, labels)
    batches = vs.data.batches(x, y, batch_size=4, shuffle=shuffle, seed=0).map(lambda *batch: batch)
    history = model.fit(batches, epochs=EPOCHS, validation_data=(x, y), callbacks=list(callbacks), verbose=0)
    predicted = model.predict(x, batch_size=4, verbose=0)
    return {
        "epochs": history.epoch,
        "last": {name: values[-1] for name, values in history.history.items()},
        "weights": model.get_weights(),
        "evaluate": model.evaluate(x, y, batch_size=2, verbose=0),
        "predict": [np.asarray(part) for part in tf.nest.flatten(predicted, expand_composites=True)],
    }


def with_tape(strategy, features, labels):
    with strategy.scope():
        model, optimizer = make_model(features, labels), keras.optimizers.SGD(0.5)
        optimizer.build(model.trainable_weights)
    loss = vs.losses.PerStep(LOSS)
    batches = strategy.experimental_distribute_dataset(vs.data.batches(*data(features, labels), batch_size=4))

    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return value

    @tf.function(input_signature=[batches.element_spec])
    def run(batch):
        return strategy.reduce("SUM", strategy.run(step, batch), None)

    return {"losses": [run(batch).numpy() for batch in batches], "weights": model.get_weights()}


def seen(strategy):
    """The rows that this process gets at each step of two shuffled epochs."""
    data = strategy.experimental_distribute_dataset(
        vs.data.batches(IDS, np.arange(9), max_tokens=12, shuffle=True)
    )
    return [[tf.concat(strategy.experimental_local_results(y), 0).numpy() for _, y in data] for _ in range(2)]


def as_json(results):
    return json.dumps(results, default=lambda array: array.tolist())


if __name__ == "__main__":
    strategy, folder = tf.distribute.MultiWorkerMirroredStrategy(), Path(sys.argv[1])
    steps = iter(range(100))
    keras.utils.set_random_seed(os.getpid())  # The workers must agree whatever their global seeds.

    def maybe_die(batch, logs):
        if [str(next(steps))] == sys.argv[2:]:
            os.kill(os.getpid(), 9)

    killer = keras.callbacks.LambdaCallback(on_train_batch_end=maybe_die)
    fitted = with_fit(
        strategy, "floats", "steps", [keras.callbacks.BackupAndRestore(folder / "backup"), killer]
    )
    (folder / "results.json").write_text(
        as_json({"fit": fitted, "tape": with_tape(strategy, "floats", "rows"), "seen": seen(strategy)})
    )
