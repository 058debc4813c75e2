"""Brings the data of a `fit` that BackupAndRestore resumes to where the unbroken run would have had it."""

import os
import warnings
from typing import Any

import keras
import tensorflow as tf

from varseq_tf._compat import keras_training
from varseq_tf.data import origins
from varseq_tf.data.shuffling import Shuffler
from varseq_tf.data.sources import Source
from varseq_tf.models import arguments

_BOOKMARK = "varseq_tf_shuffle"


def as_if_unbroken(model: keras.Model, x: Any, options: dict[str, Any]) -> Any:
    """The data to train on. A first run leaves a bookmark beside the backup, and a resumed run reads it."""
    given = options["callbacks"]
    callbacks = (
        given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given)
    )
    backup = next((own for own in callbacks if isinstance(own, keras.callbacks.BackupAndRestore)), None)
    if backup is None or not isinstance(x, Source | tf.data.Dataset):
        return x
    path = os.path.join(backup.backup_dir, _BOOKMARK)
    resumed_at = keras_training.backed_up_epochs(backup)
    if not resumed_at:
        _write_bookmark(x, options["initial_epoch"], path)
        return x
    x, started_at = _read_bookmark(x, options["initial_epoch"], path)
    return _after_epochs(model, x, max(resumed_at - started_at, 0), max(options["steps_per_epoch"] or 0, 0))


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
    if [own.seed for own in shufflers] == seeds:
        _checkpoint(shufflers, tf.Variable(numbers)).read(path)
    else:
        _warn("it is shuffled with another seed than before. Give `vs.data` the same `seed` in each run")
    return x, first_epoch


def _checkpoint(shufflers: list[Shuffler], numbers: tf.Variable) -> tf.train.Checkpoint:
    return tf.train.Checkpoint(numbers=numbers, places=[own.bookmark for own in shufflers])


def _after_epochs(model: keras.Model, x: Any, epochs: int, steps_per_epoch: int | None) -> Any:
    count = x.count if isinstance(x, Source) else int(x.cardinality())
    if not steps_per_epoch or 0 < count <= steps_per_epoch:
        # With several steps in one execution, Keras opens the data twice in each epoch.
        twice = not steps_per_epoch and count > 0 and model.steps_per_execution > 1
        return _after_passes(x, 2 * epochs if twice else epochs)
    if count > 0 and count % steps_per_epoch == 0:
        passes, rest = divmod(epochs * steps_per_epoch, count)
        x = _after_passes(x, passes)
        return arguments.for_keras(x).repeat().skip(rest) if rest else x
    # Only data in memory is sure to be read again as it was, and quickly.
    if count == tf.data.INFINITE_CARDINALITY and any(not own.is_stream for own in origins.of(x)):
        return x.skip(epochs * steps_per_epoch)
    _warn(
        f"it cannot be wound forward in epochs of {steps_per_epoch} steps. Leave `steps_per_epoch` out, or "
        "use `vs.data.batches(...).repeat()`"
    )
    return x


def _after_passes(x: Any, passes: int) -> Any:
    """Opening a dataset moves each of its shuffles on to the next order. Nothing is read."""
    for _ in range(passes):
        if not isinstance(x, Source):
            iter(x)
        elif x.shuffler is not None:
            x.shuffler.next_seed()
    return x


def _warn(reason: str) -> None:
    warnings.warn(
        f"The resumed fit reads its data in another order than the unbroken one: {reason}.", stacklevel=5
    )
