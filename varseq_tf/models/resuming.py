"""Brings the data of a `fit` that BackupAndRestore resumes to where the unbroken run would have had it."""

import io
import json
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_training, tensorflow_names
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.data.sources import Source
from varseq_tf.models import accumulation, arguments, mid_epoch

_BOOKMARK, _REST = "varseq_tf_shuffle", "varseq_tf_rest.npz"


def as_if_unbroken(model: keras.Model, x: Any, options: dict[str, Any]) -> Any:
    """The data to train on. A first run leaves a bookmark beside the backup, and a resumed run reads it.

    It may put other callbacks in `options`.
    """
    given = options["callbacks"]
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = list(given.callbacks) if is_list else [own for own in keras.tree.flatten(given) if own]
    backup = next((own for own in callbacks if isinstance(own, keras.callbacks.BackupAndRestore)), None)
    if backup is None:
        return x
    path, steps = os.path.join(backup.backup_dir, _BOOKMARK), max(options["steps_per_epoch"] or 0, 0)
    resumed_at, done = keras_training.backed_up_place(backup)
    mid_epoch.tell_epoch(callbacks, resumed_at or options["initial_epoch"])
    rest = _Rest(backup, resumes=bool(resumed_at or done))
    if not is_list and (accumulation.is_wanted(model.optimizer) or backup.save_freq != "epoch"):
        callbacks.insert(callbacks.index(backup) + 1, rest)
        options["callbacks"] = callbacks
    is_known = isinstance(x, Source | tf.data.Dataset)
    if done:
        count = steps or (arguments.batch_count(x) if is_known else 0)
        shown = {
            "verbose": options["verbose"],
            "epochs": options["epochs"],
            "steps": count if count > 0 else None,
        }
        options["callbacks"] = mid_epoch.Resumed(
            callbacks,
            True,
            not is_list and options["verbose"] != 0,
            model,
            done=done,
            logs=rest.logs,
            **shown,
        )
    if not is_known:
        return x
    if not (resumed_at or done):
        _write_bookmark(x, options["initial_epoch"], path)
        return x
    x, started_at = _read_bookmark(x, options["initial_epoch"], path)
    return _after_epochs(model, x, max(resumed_at - started_at, 0), steps)


class _Rest(keras.callbacks.Callback):
    """Adds what a backup lacks: the logs so far, and the mean gradients that wait for their update."""

    def __init__(self, backup: keras.callbacks.BackupAndRestore, *, resumes: bool) -> None:
        super().__init__()
        self._backup, self._place = backup, keras_training.backed_up_place(backup)
        self._path, self._means = os.path.join(backup.backup_dir, _REST), {}
        if resumes and tf.io.gfile.exists(self._path):
            with tf.io.gfile.GFile(self._path, "rb") as file:
                self._means = dict(np.load(io.BytesIO(file.read())))
        self.logs = json.loads(str(self._means.pop("logs", "{}")))

    def on_train_begin(self, logs: Any = None) -> None:
        self.model._objective.accumulator.restore(self._means)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if (place := keras_training.backed_up_place(self._backup)) != self._place:
            self._place, buffer = place, io.BytesIO()
            numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, float)}
            np.savez(buffer, logs=json.dumps(numbers), **self.model._objective.accumulator.values())
            with tf.io.gfile.GFile(self._path + ".part", "wb") as file:
                file.write(buffer.getvalue())
            tf.io.gfile.rename(self._path + ".part", self._path, overwrite=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._backup.save_freq != "epoch":
            self.on_epoch_end(0, logs)


def _write_bookmark(x: Any, first_epoch: int, path: str) -> None:
    """The seeds are kept, since a run that was given none drew its own."""
    if shufflers := arguments.shufflers(x):
        tf.io.gfile.makedirs(os.path.dirname(path))
        numbers = tf.Variable([first_epoch, *(own.seed for own in shufflers)], dtype=tf.int64)
        _checkpoint(shufflers, numbers).write(path)


def _read_bookmark(x: Any, first_epoch: int, path: str) -> tuple[Any, int]:
    """`x` as it was when the first run began, and that run's first epoch."""
    if not arguments.shufflers(x) or not tf.io.gfile.exists(f"{path}.index"):
        return x, first_epoch
    numbers = tf.train.load_variable(path, "numbers/.ATTRIBUTES/VARIABLE_VALUE")
    first_epoch, *seeds = numbers.tolist()
    x = x.with_seed(seeds[0]) if isinstance(x, Source) and x.shuffler and x.shuffler.seed != seeds[0] else x
    shufflers = arguments.shufflers(x)
    if [own.seed for own in shufflers] != seeds:
        same = " and ".join(f"seed={seed}" for seed in seeds)
        raise _refusal(f"it is shuffled with another seed. Give `vs.data` the first run's, {same}")
    _checkpoint(shufflers, tf.Variable(numbers)).read(path)
    return x, first_epoch


def _checkpoint(shufflers: list[Shuffler], numbers: tf.Variable) -> tf.train.Checkpoint:
    return tf.train.Checkpoint(numbers=numbers, places=[own.bookmark for own in shufflers])


def _after_epochs(model: keras.Model, x: Any, epochs: int, steps_per_epoch: int | None) -> Any:
    count = arguments.batch_count(x)
    if not steps_per_epoch or 0 < count <= steps_per_epoch:
        # With several steps in one execution, Keras opens the data twice in each epoch.
        twice = not steps_per_epoch and count > 0 and model.steps_per_execution > 1
        return _after_passes(x, 2 * epochs if twice else epochs)
    if count > 0 and count % steps_per_epoch == 0:
        passes, rest = divmod(epochs * steps_per_epoch, count)
        x = _after_passes(x, passes)
        return arguments.for_keras(x).repeat().skip(rest) if rest else x
    if (
        count == tf.data.INFINITE_CARDINALITY
        or tensorflow_names.transformation(arguments.for_keras(x)) == "repeat"
    ):
        return x.skip(epochs * steps_per_epoch)
    if not epochs:
        return x
    raise _refusal(
        f"its passes do not divide into epochs of {steps_per_epoch} steps. Leave `steps_per_epoch` out, or "
        "`.repeat()` it"
    )


def _after_passes(x: Any, passes: int) -> Any:
    """Opening a dataset moves each of its shuffles on to the next order. Nothing is read."""
    for _ in range(passes):
        if not isinstance(x, Source):
            iter(x)
        elif x.shuffler is not None:
            x.shuffler.next_seed()
    return x


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"The fit cannot go on from its backup with the data where it left off: {reason}. The backup is kept."
    )
