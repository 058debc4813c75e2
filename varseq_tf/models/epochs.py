"""Sees to it that every epoch gets its batches."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from varseq_tf.data.sources import Source
from varseq_tf.models import arguments

NO_BATCHES = (
    "Expected batches, but the data gave none. If it can be read only once, as a generator can, it is used "
    "up: pass lists, a PyDataset, or a Dataset that makes a new generator for each pass."
)


def refuse_one_pass(options: dict[str, Any]) -> None:
    """With no number of steps, an epoch reads a generator to its end."""
    epochs = range(options["initial_epoch"] + 1, options["epochs"] + 1)
    frequency = options["validation_freq"]
    validations = (
        sum(epoch in frequency for epoch in epochs[:10_000])
        if isinstance(frequency, list)
        else len(epochs) // max(frequency, 1)
        if isinstance(frequency, int)
        else 0
    )
    for name, steps, passes in [
        ("x", "steps_per_epoch", len(epochs)),
        ("validation_data", "validation_steps", validations),
    ]:
        if inspect.isgenerator(options[name]) and (options[steps] or 0) <= 0 and passes > 1:
            raise ValueError(
                f"`{name}` is a generator, which would be used up by the first of {passes} passes. Pass "
                f"lists, a PyDataset or a Dataset. If it never ends, give `{steps}`."
            )


def filled(data: Any, steps: int | None, is_generator: bool) -> Any:
    """An epoch of sequences that reaches the end of the data goes on into the next pass."""
    if fits(data, steps) or not (is_generator or arguments.is_ragged(data)):
        return data
    return arguments.for_keras(data).repeat()


def fits(data: Any, steps: int | None) -> bool:
    """False if an epoch of that many steps may run out of batches."""
    if steps is None or steps <= 0 or not isinstance(data, Source | tf.data.Dataset):
        return True
    count = arguments.batch_count(data)
    return bool(count == tf.data.INFINITE_CARDINALITY or (count >= 0 and count % steps == 0))


class NeedsBatches(keras.callbacks.Callback):
    """For Keras's own loops, which would log a loss of 0 for a pass with no batches."""

    _has_trained = _has_tested = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._has_trained = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._has_trained = True

    def on_test_begin(self, logs: Any = None) -> None:
        self._has_tested = False

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._has_tested = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._has_trained:
            raise ValueError(NO_BATCHES)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._has_tested:
            raise ValueError(NO_BATCHES)


def watched(callbacks: Any) -> Any:
    return (
        callbacks
        if isinstance(callbacks, keras.callbacks.CallbackList)
        else [NeedsBatches(), *filter(None, keras.tree.flatten(callbacks))]
    )
