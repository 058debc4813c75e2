"""Resumes a `fit` at the batch after its backup. BackupAndRestore by itself starts that epoch again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


class Resumed(keras.callbacks.CallbackList):
    """Has the loop pass over the batches that are done, and hides those from the callbacks."""

    def __init__(self, *args: Any, done: int, logs: dict[str, float], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.done = done  # in the current epoch
        self._waiting: int | None = None  # an epoch that begins at its first batch that is not done
        self._batch, self._logs = 0, logs  # the logs of the batch that was backed up

    @property
    def is_skipping(self) -> bool:
        return self._batch < self.done

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.done:
            self._waiting = epoch
        else:
            super().on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batch = batch
        if not self.is_skipping and self._waiting is None:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.is_skipping:
            super().on_train_batch_end(batch, logs)

    def begin(self) -> None:
        """Before a batch is trained on."""
        if self._waiting is not None:
            self._begin_epoch()
            super().on_train_batch_begin(self._batch)

    def _begin_epoch(self) -> None:
        # The backup has this epoch's learning rate, which a schedule must not lower a second time.
        rates = [own for own in getattr(self.model.optimizer, "variables", []) if own.name == "learning_rate"]
        before = [rate.numpy() for rate in rates]
        epoch, self._waiting = self._waiting, None
        super().on_epoch_begin(epoch)
        for rate, value in zip(rates, before, strict=True):
            rate.assign(value)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._waiting is not None:  # All its batches were done, so the metrics have seen none.
            self._begin_epoch()
            for name in [name for name in logs if not name.startswith("val_")]:
                del logs[name]
            logs.update(self._logs)
        super().on_epoch_end(epoch, logs)
        self.done = 0


def tell_epoch(callbacks: list[keras.callbacks.Callback], epoch: int) -> None:
    """BackupAndRestore takes the first epoch of every run to be 0, until that has ended."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore) and callback.save_freq != "epoch":
            callback.on_epoch_end(epoch - 1)


@contextlib.contextmanager
def skipping(model: keras.Model, callbacks: Any) -> Iterator[None]:
    """For Keras's own loop, which hands `train_function` the iterator."""
    if not isinstance(callbacks, Resumed):
        yield
        return
    model.make_train_function()
    train = model.train_function

    def step(iterator: Any) -> Any:
        if not callbacks.is_skipping:
            callbacks.begin()
            return train(iterator)
        for _ in range(model.steps_per_execution):
            next(iterator, None)
        return {}

    model.train_function = step
    try:
        yield
    finally:
        if model.train_function is step:
            model.train_function = train
