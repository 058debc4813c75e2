"""Stops training before NaN or infinity in the data reaches the weights.

Some models and losses expect NaN and deal with it. So a batch that holds any is stopped only if it does harm.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names, tensorflow_names
from varseq_tf.data import components
from varseq_tf.flat import checks, host, replicas, segments
from varseq_tf.flat.aliases import Batch, Nested
from varseq_tf.models import objective

FOR_NAN = "for_nan"  # in the names of the operations that an ordinary batch does not run
_START = "Training stopped before an update that would make the weights NaN"
_REMEDY = (
    "Fill the missing values, or drop those rows or steps. If NaN is padding, take it off with "
    "vs.ragged(array, mask=...). A label may be NaN for a whole step, or where its weight is 0."
)
_FOR_MISSING_LABELS = (
    "Those are missing labels, which a loss on whole rows cannot leave out. With any other loss they are not "
    "the cause: training has diverged, so lower the learning rate or clip the gradients."
)


class Guard:
    """For one batch."""

    def __init__(self, model: keras.Model, batch: Nested) -> None:
        self._batch = keras.utils.unpack_x_y_sample_weight(batch)
        values = [_values(part) for part in keras.tree.flatten(self._batch) if _is_float(part)]
        self.is_on = bool(values) and not tensorflow_names.is_compiling()  # XLA cannot raise.
        if self.is_on:
            with host.scope():  # where a batch comes from, so that no GPU is waited for
                self._suspect = _any_bad(values)
            self._where = "of one replica's batch" if replicas.exist() else "of this epoch, counted from 0"
            rows = objective.row_count(self._batch[0])
            self._first_row = 0 if replicas.exist() else model._objective.tracker.count_rows(rows)

    @tf.autograph.experimental.do_not_convert
    def watch(self, variables: Sequence[keras.Variable]) -> Callable[[Nested], Any]:
        """Returns a scope that takes more tensors, and is entered only if they and the variables stay finite.

        If not, the variables get back the values that they have now.
        """
        if not self.is_on:
            return lambda _: contextlib.nullcontext()
        watched = [variable.value for variable in variables if _is_float(variable.value)]
        # Replicas cannot assign inside a branch.
        undone = [] if tf.distribute.has_strategy() else [variable.value for variable in variables]

        def count_bad() -> tf.Tensor:
            """A variable may hold infinity on purpose, as a mask does."""
            with tf.name_scope(FOR_NAN):
                return tf.reduce_sum(tf.cast([_any_bad([variable]) for variable in watched], tf.int32))

        were_bad, *before = (
            _branch(
                self._suspect,
                lambda: [count_bad(), *map(tf.identity, undone)],
                lambda: [tf.constant(0), *(tf.zeros([], variable.dtype) for variable in undone)],
            )
            if variables
            else [0]
        )

        @tf.autograph.experimental.do_not_convert
        def scope(tensors: Nested) -> Any:
            values = [_values(tensor) for tensor in keras.tree.flatten(tensors) if _is_float(tensor)]

            def harms() -> tf.Tensor:
                return _any_bad(values) | (count_bad() > were_bad)

            def undo() -> tf.Tensor:
                pairs = zip(undone, before, strict=True)
                with tf.control_dependencies([variable.assign(value) for variable, value in pairs]):
                    return tf.constant(True)

            def check(stops: tf.Tensor) -> tf.Tensor:
                with tf.name_scope(FOR_NAN):
                    stops = _branch(stops, undo, _no) if undone else stops
                    row = self._first_row + _first_bad_row(self._batch)
                    message = f"{_START}: there is NaN or infinity in row {{}} {self._where}. {_REMEDY}"
                    return checks.require(stops, ~stops, message, row)

            if replicas.exist():  # They stop together, and cannot confer inside a branch.
                stops = replicas.total(tf.cast(_branch(self._suspect, harms, _no), tf.int32)) > 0
                return tf.control_dependencies([_branch(stops, lambda: check(stops), _no)])
            return tf.control_dependencies([_branch(self._suspect, lambda: check(harms()), _no)])

        return scope


def statistics(model: keras.Model) -> list[keras.Variable]:
    """The weights that a forward pass may change, such as BatchNormalization's."""
    frozen = {
        id(weight)
        for layer in keras_names.all_layers(model)
        if not layer.trainable
        for weight in layer.weights
    }
    return [weight for weight in model.non_trainable_weights if id(weight) not in frozen]


def around(model: keras.Model, step: Callable[[Nested], Nested]) -> Callable[[Nested], Nested]:
    """A user's own `train_step` shows no gradients, so its update is undone."""

    def guarded(batch: Nested) -> Nested:
        slots = [] if model.optimizer is None else model.optimizer.variables
        scope = Guard(model, batch).watch([*model.weights, *slots])
        logs = step(batch)
        with scope([]):
            return logs

    return guarded


@contextlib.contextmanager
def on_own_step(model: keras.Model) -> Iterator[None]:
    """While Keras makes its `train_function`, which takes the step from the model."""
    if not model._overrides("train_step"):
        yield
        return
    before = vars(model).get("train_step")
    vars(model)["train_step"] = around(model, model.train_step)
    try:
        yield
    finally:
        del vars(model)["train_step"]
        vars(model).update({} if before is None else {"train_step": before})


def refusing(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """For a step that XLA compiles, in which nothing can be stopped."""
    message = (
        "A batch holds NaN or infinity in its row {}, and under jit_compile=True it could make the weights "
        "NaN unseen. Fill the missing values, or compile with jit_compile=False."
    )

    def refuse(*parts: Any) -> Any:
        batch = parts if type(dataset.element_spec) is tuple else parts[0]
        row = _first_bad_row(keras.utils.unpack_x_y_sample_weight(batch), any_label=False)
        checks.require(row, row < 0, message, row)
        return batch

    return dataset.map(tf.autograph.experimental.do_not_convert(refuse))


@contextlib.contextmanager
def naming_rows(data: Iterable[Nested]) -> Iterator[None]:
    """`data` is what the batches were cut from, in which the user's numbers of the rows can be found."""
    try:
        yield
    except ValueError as error:
        if _START not in str(error):
            raise
        for whole in data:
            parts = keras.utils.unpack_x_y_sample_weight(whole)
            for any_label, remedy in ((False, _REMEDY), (True, _FOR_MISSING_LABELS)):
                for name, flags in _faults(parts, any_label):
                    if len(rows := np.flatnonzero(flags)):
                        message = f"{_START}: {name} has NaN or infinity in {_listed(rows)}. {remedy}"
                        raise ValueError(message) from None
        raise


def _listed(rows: np.ndarray) -> str:
    others = ", ".join(map(str, rows[1:9])) + (" and more" if len(rows) > 9 else "")
    return f"row {rows[0]} (and in {others})" if others else f"row {rows[0]}"


def _no() -> tf.Tensor:
    return tf.constant(False)


def _branch(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    result = tf.compat.v1.cond(condition, if_true, if_false, strict=True)  # A list of one stays a list.
    if not tf.executing_eagerly():
        tensorflow_names.keep_as_function_call()
    return result


def _is_float(tensor: object) -> bool:
    dtype = getattr(tensor, "dtype", None)
    return isinstance(dtype, tf.DType) and bool(dtype.is_floating)


def _values(tensor: Any) -> tf.Tensor:
    return tensor.flat_values if isinstance(tensor, tf.RaggedTensor) else getattr(tensor, "values", tensor)


def _any_bad(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """A sum is the cheapest test. One that overflows is of no use as a gradient either."""
    sums = [tf.reduce_sum(own if own.dtype.size > 2 else tf.cast(own, tf.float32)) for own in tensors]
    return ~tf.math.is_finite(tf.add_n([tf.cast(own, tf.float32) for own in sums] or [0.0]))


@host.for_data
def _first_bad_row(batch: tuple[Nested, Nested, Nested], any_label: bool = True) -> tf.Tensor:
    """-1 if there is none."""
    rows = [tf.where(flags)[:1, 0] for _, flags in _faults(batch, any_label)]
    return tf.concat([*rows, tf.constant([-1], tf.int64)], 0)[0]


def _faults(batch: tuple[Nested, Nested, Nested], any_label: bool = True) -> Iterator[tuple[str, tf.Tensor]]:
    """The rows of each part that are not finite, with the likeliest cause of harm first."""
    x, y, weight = (
        [
            (name, part)
            for name, part in components.leaves(keras.tree.lists_to_tuples(value), key)
            if _is_float(part) and part.shape.rank
        ]
        for value, key in zip(batch, components.NAMES, strict=True)
    )
    for name, part in (*x, *weight):
        yield name, _rows_with(part, ~tf.math.is_finite(_values(part)))
    for name, part in y:
        flags = _rows_with(part, ~tf.math.is_finite(_values(part)) & ~_is_missing(part))
        yield (
            name,
            flags & _rows_with(weight[0][1], _values(weight[0][1]) != 0)
            if len(weight) == len(y) == 1
            else flags,
        )
    for name, part in y if any_label else []:
        yield name, _rows_with(part, ~tf.math.is_finite(_values(part)))


def _is_missing(labels: Batch) -> tf.Tensor | bool:
    """For each number, whether the whole of its step is NaN."""
    values, inner = _values(labels), 1 if isinstance(labels, tf.RaggedTensor) else 2
    if isinstance(labels, tf.SparseTensor) or (inner == 2 and labels.shape.rank < 3):
        return tf.constant(False)
    return tf.reduce_all(tf.math.is_nan(values), list(range(inner, values.shape.rank)), keepdims=True)


def _rows_with(tensor: Batch, flags: tf.Tensor) -> tf.Tensor:
    """`flags` has one for each of the tensor's values."""
    flags = tf.cast(tf.reduce_any(flags, list(range(1, flags.shape.rank))), tf.int64)
    if isinstance(tensor, tf.SparseTensor):
        flags = tf.math.unsorted_segment_sum(flags, tensor.indices[:, 0], tensor.dense_shape[0])
    for splits in getattr(tensor, "nested_row_splits", ())[::-1]:
        flags = segments.lengths_of(tf.gather(segments.splits_of(flags), splits))
    return flags > 0
