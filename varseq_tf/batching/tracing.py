"""Traces a call on placeholders, to learn what it does without doing it."""

import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import keras
import tensorflow as tf

from varseq_tf._compat import keras_names, private, tensorflow_names
from varseq_tf.batching import attributes
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Function, Nested

_Result = TypeVar("_Result")


class Spec(NamedTuple):
    """A tensor to try a call on."""

    shape: tuple[int | None, ...]
    dtype: tf.DType
    ragged: bool = False

    def sized(self, rows: int, steps: int) -> "Spec":
        """With these in place of its unknown sizes."""
        sizes = ((steps if axis else rows) if size is None else size for axis, size in enumerate(self.shape))
        return self._replace(shape=tuple(sizes))

    def placeholder(self) -> Batch:
        if not self.ragged:
            return tf.compat.v1.placeholder(self.dtype, self.shape)
        depth = sequences.ragged_rank(self.shape)
        values = tf.compat.v1.placeholder(self.dtype, [None, *self.shape[depth + 1 :]])
        splits = [tf.compat.v1.placeholder(tf.int64, [None]) for _ in range(depth)]
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)


class Trial(NamedTuple):
    inputs: list[Batch]
    outputs: Nested
    graph: tf.Graph
    adds_loss: bool
    changes_state: bool  # other than that of its random numbers


class Effects(keras.StatelessScope):
    """Holds back what a `call` assigns, so that a trial leaves no trace."""

    def __init__(self, values: Sequence[tuple[keras.Variable, tf.Tensor]] = ()) -> None:
        super().__init__(values, collect_losses=True)
        self.outer = keras_names.stateless_scope()
        self.updates: list[tuple[keras.Variable, tf.Tensor]] = []

    @property
    def seeds(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The updates that only move random numbers on."""
        return [own for own in self.updates if is_seed(own[0])]

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        super().add_update(update)
        self.updates.append(update)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        own = super().get_current_value(variable)
        return self.outer.get_current_value(variable) if own is None and self.outer else own


def is_seed(variable: keras.Variable) -> bool:
    return "seed_generator_state" in variable.path


def summary(error: Exception, width: int = 120) -> str:
    """Without what Keras wraps round it."""
    text = str(error).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0]
    return f"{type(error).__name__}: {textwrap.shorten(text, width)}"


def attempt(function: Callable[..., _Result], *args: object) -> _Result | Exception:
    """Layers refuse input with errors of every type, so any is returned."""
    try:
        return function(*args)
    except private.Unsupported:
        raise
    except Exception as error:
        return error


def run(
    function: Function, specs: Sequence[Spec], operation: keras.Operation, graph: tf.Graph | None = None
) -> Trial | Exception:
    """`function` calls `operation`."""

    def trace() -> Trial:
        with (
            warnings.catch_warnings(action="ignore"),
            attributes.restored(operation),
            keras.StatelessScope(collect_losses=True) as scope,
            keras_names.own_call_context(),
            keras_names.inferring_shapes(),
            tensorflow_names.scratch_graph() if graph is None else graph.as_default() as used,
        ):
            inputs = [spec.placeholder() for spec in specs]
            outputs = function(inputs)
            keras_names.refuse_dropped_steps(operation)
        state = (
            [*operation.weights, *operation.metrics_variables] if isinstance(operation, keras.Layer) else []
        )
        changed = any(scope.get_current_value(variable) is not None for variable in state)
        return Trial(inputs, outputs, used, bool(scope.losses), changed)

    return attempt(trace)
