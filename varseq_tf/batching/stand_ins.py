"""Catches the calls of layers during a trace, by a `call` on each object. No class of Keras's changes."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

_lock = threading.Lock()


def tracer() -> Any:
    """That of the graph which this thread is making, if it is one of our traces."""
    return None if tf.executing_eagerly() else getattr(tf.compat.v1.get_default_graph(), "tracer", None)


class _StandIn:
    """In any other graph or thread, it passes the call on."""

    def __init__(self, layer: keras.Layer) -> None:
        functools.update_wrapper(self, layer.call)
        self.layer, self.usual, self.on_the_object, self.traces = (
            layer,
            layer.call,
            vars(layer).get("call"),
            0,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (found := tracer()) is None:
            return self.usual(*args, **kwargs)
        return found.call(self.layer, self.usual, args, kwargs)


@contextlib.contextmanager
def on(layers: Sequence[keras.Layer]) -> Iterator[None]:
    with _lock:
        for layer in layers:
            if not isinstance(vars(layer).get("call"), _StandIn):
                vars(layer)["call"] = _StandIn(layer)
            vars(layer)["call"].traces += 1
        placed = [vars(layer)["call"] for layer in layers]
    try:
        yield
    finally:
        with _lock:
            for stand_in in placed:
                stand_in.traces -= 1
                if not stand_in.traces and vars(stand_in.layer).pop("call") and stand_in.on_the_object:
                    vars(stand_in.layer)["call"] = stand_in.on_the_object
