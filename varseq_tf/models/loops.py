"""The epochs of `fit` and `evaluate` on one device, with many steps in each call of the graph.

They do what Keras's loops do, in the same order. Cases that they do not support run on Keras's loops.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.callbacks import CallbackList

from varseq_tf._compat import keras_training, tensorflow_names
from varseq_tf.models import batch_step, epochs, feeds, mid_epoch, nan_guard, programs, truncation
from varseq_tf.models.feeds import Feed

_NO_LIMIT = 2**62


def can_run(model: keras.Model, mode: str) -> bool:
    """`mode` is "train", "test" or "predict"."""
    if model.run_eagerly or model.jit_compile or model.steps_per_execution != 1:
        return False
    if (
        tf.config.functions_run_eagerly()
        or not tf.executing_eagerly()
        or not keras_training.allows_own_loop(model)
    ):
        return False
    return _programs(model, mode) is not None


def _programs(model: keras.Model, mode: str) -> programs.Programs | None:
    """None if the user has put a function of their own in Keras's place."""
    getattr(model, f"make_{mode}_function")()
    known: programs.Programs | None = getattr(model, "_programs", {}).get(mode)
    return known if known is not None and known.replaced is getattr(model, f"{mode}_function") else None


def feed(model: keras.Model, mode: str, data: Any, wanted: int | None, *, once: bool = False) -> Feed | None:
    """None where Keras's own loop must run."""
    return (
        feeds.feed_of(data, whole_passes=not wanted and not once)
        if (wanted or 0) >= 0 and can_run(model, mode)
        else None
    )


def fit(
    model: keras.Model, feed: Feed, validation: Feed | None, options: dict[str, Any]
) -> keras.callbacks.History:
    total, wanted = options["epochs"], options["steps_per_epoch"]
    callbacks = callback_list(model, options, total, wanted or feed.count, add_history=True)
    model.stop_training = False
    callbacks.on_train_begin()
    logs, last, finished = None, dict[str, tf.Tensor](), True
    for epoch in range(keras_training.resumed_epoch(model) or options["initial_epoch"], total):
        model.reset_metrics()
        callbacks.on_epoch_begin(epoch)
        if finished or not wanted:
            feed.restart()
        last, finished = _epoch(model, "train", feed, wanted, callbacks, last)
        logs = dict(last)
        if validation is not None and keras_training.validates(model, epoch, options["validation_freq"]):
            found = evaluate(model, validation, options["validation_steps"], callbacks)
            logs |= {f"val_{name}": value for name, value in found.items()}
        callbacks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    if isinstance(model.optimizer, keras.optimizers.Optimizer) and total > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)
    return model.history


def evaluate(model: keras.Model, feed: Feed, wanted: int | None, callbacks: CallbackList) -> dict[str, float]:
    model.stop_evaluating = False
    callbacks.on_test_begin()
    model.reset_metrics()
    feed.restart()
    logs = keras_training.as_python(_epoch(model, "test", feed, wanted, callbacks, {})[0])
    callbacks.on_test_end(logs)
    return logs


def callback_list(
    model: keras.Model, options: dict[str, Any], total: int, count: int | None, **more: Any
) -> CallbackList:
    given, verbose = options["callbacks"], options["verbose"]
    if isinstance(given, CallbackList):
        return given
    return CallbackList(
        given, add_progbar=verbose != 0, verbose=verbose, epochs=total, steps=count, model=model, **more
    )


def _epoch(
    model: keras.Model,
    mode: str,
    feed: Feed,
    wanted: int | None,
    callbacks: CallbackList,
    logs: dict[str, tf.Tensor],
) -> tuple[dict[str, tf.Tensor], bool]:
    """The logs of `wanted` steps, or of the rest of the pass, and whether the pass is over."""
    first, more, stop = feed.position, True, "stop_training" if mode == "train" else "stop_evaluating"
    end = min(first + (wanted or _NO_LIMIT), _NO_LIMIT if feed.count is None else feed.count)
    singly = _needs_each_batch(callbacks, mode)
    resumed = callbacks if isinstance(callbacks, mid_epoch.Resumed) and mode == "train" else None
    if resumed:
        feed.skip(resumed.done)
    lean = not model._overrides(f"{mode}_step", "compute_metrics")
    while more and (start := feed.position) < end:
        getattr(callbacks, f"on_{mode}_batch_begin")(start - first)
        if resumed:
            resumed.begin()
        limit = start + 1 if singly or getattr(model, stop) else end
        limits = [tf.constant(start, tf.int64), tf.constant(limit, tf.int64)]
        position, more, found = _program(model, mode, feed, lean)([*feed.arguments(), *limits])
        feed.position, more = int(position), bool(more)
        if feed.position > start:
            logs = found
            getattr(callbacks, f"on_{mode}_batch_end")(feed.position - first - 1, logs)
        if getattr(model, stop):
            break
    else:
        if feed.position == 0 or (mode == "train" and wanted and feed.position - first < wanted):
            raise ValueError(epochs.NO_BATCHES)
    # A callback that sees each batch may have changed the metrics since the last.
    logs = logs if lean and not singly and feed.position > first else keras_training.epoch_logs(model, logs)
    return dict(logs), not more or feed.position == feed.count


def _program(model: keras.Model, mode: str, feed: Feed, lean: bool) -> Callable[..., Any]:
    if (known := _programs(model, mode)) is None:  # A callback may have compiled the model again.
        raise ValueError(f"`{mode}_function` was replaced during a run. Replace it before the run starts.")

    size = truncation.steps_of(model)

    def make() -> Callable[..., Any]:
        step: Callable[..., Any] = functools.partial(
            batch_step.step_without_logs, model, training=mode == "train"
        )
        step = tf.autograph.experimental.do_not_convert(step) if lean else getattr(model, f"{mode}_step")
        step = nan_guard.around(model, step) if mode == "train" and model._overrides("train_step") else step
        try:
            return programs.many_steps(feed, step, model.get_metrics_result if lean else None)
        except Exception:  # A user's code may need the sizes of a dense batch, which Keras's trace has.
            if size or any(
                isinstance(spec, tf.RaggedTensorSpec) for spec in tf.nest.flatten(feed.batch_spec)
            ):
                raise
        read = programs.many_steps(feed, lambda batch: batch, None)

        def one_step(tensors: list[tf.Tensor]) -> Any:
            position, more, batch = read([*tensors[:-1], tensors[-2] + 1])
            return position, more, known.replaced(iter([batch])) if more else {}

        return one_step

    return known.get(
        (type(feed), repr(feed.batch_spec), lean, size, tensorflow_names.is_deterministic()), make
    )


def _needs_each_batch(callbacks: CallbackList, mode: str) -> bool:
    hooks = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    hooks += ["on_batch_begin", "on_batch_end"] if mode == "train" else []

    def needs(callback: keras.callbacks.Callback) -> bool:
        kind, base = type(callback), keras.callbacks.Callback
        if kind is keras.callbacks.ProgbarLogger:
            return False
        if kind in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
            return bool(callback.save_freq != "epoch")
        return any(
            getattr(getattr(callback, hook), "__func__", None) is not getattr(base, hook) for hook in hooks
        )

    return type(callbacks) is not CallbackList or any(map(needs, callbacks.callbacks))
