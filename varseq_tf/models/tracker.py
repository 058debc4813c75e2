"""The epoch mean of the loss, in which every step has the same weight whatever its batch."""

import enum

import keras
import tensorflow as tf


class Extra(enum.Enum):
    """The parts of the loss that belong to no output."""

    PENALTIES = "penalties"
    # If a subclass overrides `compute_loss`, it adds the difference between these two.
    ASKED = "asked"
    RETURNED = "returned"


class _Mean(keras.metrics.Metric):
    """A running mean. It sums in float64 to stay exact over a long epoch, and in one variable for speed."""

    def __init__(self, name: str) -> None:
        super().__init__(name="part")
        self._sums = self.add_variable(shape=(2,), initializer="zeros", dtype="float64", name="sums")
        self.name = name  # An output's name may hold a "/", which a variable's may not.

    def update_state(self, value: tf.Tensor, count: tf.Tensor | int = 1) -> None:
        value, count = tf.cast(value, tf.float64), tf.cast(count, tf.float64)
        self._sums.assign_add(tf.stack([tf.math.multiply_no_nan(value, count), count]))

    def result(self) -> tf.Tensor:
        return tf.cast(tf.math.divide_no_nan(*tf.unstack(self._sums.value, 2)), self.dtype)


class _Rows(keras.metrics.Metric):
    def __init__(self) -> None:
        super().__init__(name="rows")
        self.total = self.add_variable(shape=(), initializer="zeros", dtype="int64", name="total")


class LossTracker(keras.metrics.Mean):
    """The weighted sum of the parts' means. If a custom step updates it, it is a plain mean, as in Keras."""

    def __init__(self) -> None:
        super().__init__(name="loss")
        self._parts: dict[int | Extra, tuple[_Mean, float]]
        object.__setattr__(self, "_parts", {})  # untracked, since Keras would sort its keys
        self._rows: _Rows
        object.__setattr__(self, "_rows", _Rows())

    def add(
        self, key: int | Extra, value: tf.Tensor, count: tf.Tensor, weight: float = 1.0, name: str = ""
    ) -> None:
        """Counts one batch of a part. The compiled losses are numbered."""
        if key not in self._parts:
            self._parts[key] = (_Mean(f"{name}_loss"), weight)
        self._parts[key][0].update_state(value, count)

    def count_rows(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns how many the epoch had before these."""
        rows = tf.cast(rows, tf.int64)
        return self._rows.total.value.assign_add(rows) - rows

    @property
    def outputs(self) -> list[keras.metrics.Metric]:
        """The mean of each output's loss, where there are several."""
        means = [mean for key, (mean, _) in self._parts.items() if isinstance(key, int)]
        return means if len(means) > 1 else []

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *(v for mean, _ in self._parts.values() for v in mean.variables)]

    def result(self) -> tf.Tensor:
        if not self._parts:
            return super().result()
        means = {key: weight * mean.result() for key, (mean, weight) in self._parts.items()}
        asked, returned = means.pop(Extra.ASKED, 0.0), means.pop(Extra.RETURNED, None)
        exact = sum(means.values())
        if returned is not None:
            exact += tf.where(tf.math.is_finite(asked), returned - asked, 0)
        return tf.where(self.count.value > 0, super().result(), exact)

    def reset_state(self) -> None:
        super().reset_state()
        self._rows.reset_state()
        for mean, _ in self._parts.values():
            mean.reset_state()
