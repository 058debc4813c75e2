"""Lets Ctrl-C stop a graph. Python handles a signal only in the main thread, and only outside TensorFlow."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import tensorflow as tf

from varseq_tf._compat import tensorflow_names

_Result = TypeVar("_Result")
_WORKER = futures.ThreadPoolExecutor(1, "varseq_generate")  # Its thread starts with its first job.
_of_thread = threading.local()


def flag() -> tf.Tensor:
    """The handle of this thread's flag, for a loop to watch with `is_raised`."""
    if not hasattr(_of_thread, "flag"):
        _of_thread.flag = tf.Variable(False, trainable=False)
    return _of_thread.flag.handle


def is_raised(handle: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool), [])


def run(graph: Callable[[], _Result]) -> _Result:
    """Calls a graph that watches `flag()`, while the main thread stays free for signals."""
    if threading.current_thread() is not threading.main_thread():
        return graph()
    device = tensorflow_names.requested_device() or None

    def on_device() -> _Result:
        with tf.device(device):
            return graph()

    try:
        job = _WORKER.submit(on_device)
        while not futures.wait([job], 0.1).done:  # On some systems a signal does not end a wait.
            pass
    except BaseException:
        vars(_of_thread).pop("flag").assign(True)  # The next call gets a new one.
        raise
    return job.result()
