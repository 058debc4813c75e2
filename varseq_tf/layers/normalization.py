"""Scaling by a mean and variance that were taken from the real steps of a data set."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from varseq_tf._compat import keras_names
from varseq_tf.data import reader
from varseq_tf.flat import sequences
from varseq_tf.flat.aliases import Batch, Nested, Shape, TensorLike
from varseq_tf.flat.sequences import Sequences
from varseq_tf.layers.base import OwnLayer, Steps, register

_STEPS_AT_ONCE = 2**16  # bounds the float64 copy that `adapt` makes
_LEAST_DEVIATION = 1e-10  # Below it lies only the rounding error of numbers near 0.


@register
class Normalization(OwnLayer, keras.layers.Normalization):
    """`keras.layers.Normalization` for ragged or masked input. Every real step counts once in `adapt`.

    >>> layer = vs.layers.Normalization()
    >>> layer.adapt([np.array([[0.0], [4.0], [0.0]]), np.array([[4.0]])])
    >>> layer(vs.ragged([[[2.0], [6.0]]])).to_list()
    [[[0.0], [2.0]]]

    The arguments and weights are Keras's. `axis` may name only axes after that of the steps. It also takes
    one vector for each row, `[rows, features]`. A feature that was constant, or constant but for rounding,
    is only shifted by its mean, where Keras would divide it by 1e-7.
    """

    streams = True

    def __init__(
        self,
        axis: int | Sequence[int] | None = -1,
        mean: TensorLike | None = None,
        variance: TensorLike | None = None,
        invert: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(axis, mean, variance, invert, **kwargs)

    def __call__(
        self, inputs: Batch | keras.KerasTensor, *args: Any, **kwargs: Any
    ) -> Batch | keras.KerasTensor:
        # Inside a graph, Keras's preprocessing layers convert their input, which would lose its mask.
        return keras.Layer.__call__(self, inputs, *args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        self._check_shape(input_shape)
        super().build(tuple(input_shape))

    def _are_vectors(self, shape: Shape) -> bool:
        """Whether it is [rows, features], with no steps."""
        return len(shape) == 2 and shape[1] is not None and tuple(self.axis) in ((1,), (-1,))

    def _check_shape(self, shape: Shape) -> None:
        shape = tuple(shape)
        if not self._are_vectors(shape) and (
            len(shape) < 2
            or any(axis % len(shape) < 2 or shape[axis % len(shape)] is None for axis in self.axis)
        ):
            raise ValueError(
                f"Layer '{self.name}' expected [rows, steps, features, ...] or [rows, features], with `axis` "
                f"among the features; got {shape} and axis={self.axis}. For steps that are single numbers, "
                "use axis=None."
            )
        if self.mean is None:
            return
        built = tuple(self.mean.shape)
        if len(shape) != len(built) or any(shape[axis] != built[axis] for axis in self.axis):
            raise ValueError(
                f"Layer '{self.name}' expected input like that with which it was built or adapted, whose "
                f"statistics have shape {built}; got {shape}."
            )

    def _apply(self, inputs: Batch, mask: Batch | None, **options: Any) -> Nested:
        if not (tf.is_tensor(inputs) and self._are_vectors(inputs.shape)):
            return super()._apply(inputs, mask, **options)
        self._check_shape(self._shape_of(inputs, mask))
        outputs = self._scaled(inputs)
        self._regularize(outputs, tf.shape(outputs)[0])
        return outputs

    @staticmethod
    def _shape_of(x: Batch, mask: Batch | None) -> Shape:
        """An axis that has lengths is one of steps, whatever its size."""
        has_steps = isinstance(x, tf.RaggedTensor) or (mask is not None and len(mask.shape) > 1)
        return (x.shape[0], None, *x.shape[2:]) if has_steps else tuple(x.shape)

    def _compute(self, steps: Sequences, training: bool | None) -> Steps:
        self._check_shape(steps.source.shape)
        return Steps(self._scaled(steps.values))

    def _scaled(self, values: tf.Tensor) -> tf.Tensor:
        # The variables, and not Keras's copies of them, so that a traced model sees a later `adapt`.
        adapted = self.input_mean is None
        statistics = (
            (self.adapt_mean.value, self.adapt_variance.value) if adapted else (self.mean, self.variance)
        )
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        mean, variance = (tf.reshape(tf.cast(own, dtype), self.mean.shape[1:]) for own in statistics)
        scale, values = _scale(mean, variance), tf.cast(values, dtype)
        outputs = mean + values * scale if self.invert else (values - mean) / scale
        return tf.cast(outputs, self.compute_dtype)

    def adapt(self, data: TensorLike | tf.data.Dataset) -> None:
        """Takes a list of arrays, a ragged, masked or dense tensor, or a Dataset of such x or of (x, y)."""
        if self.input_mean is not None:
            raise ValueError(
                f"Layer '{self.name}' was given `mean` and `variance`. Leave them out to adapt it."
            )
        count, mean, squares = 0, np.zeros(()), np.zeros(())
        for values in self._real_steps(data):
            # Counted from the end, since the steps of all rows now lie on one axis.
            rank = len(self.mean.shape)
            kept = [values.ndim - rank + axis % rank for axis in self.axis]
            over = tuple(axis for axis in range(values.ndim) if axis not in kept)
            own_mean = values.mean(over)
            added = values.size // own_mean.size
            shift, share = own_mean - mean, added / (count + added)
            squares = squares + values.var(over) * added + shift**2 * count * share
            count, mean = count + added, mean + shift * share
        if not count or not np.isfinite(squares).all():
            got = "NaN or infinity. Fill in or leave out the missing values" if count else "no steps"
            raise ValueError(f"`adapt` expected steps of finite numbers, got {got}.")
        if (squares / count).max() > np.finfo(self.adapt_variance.dtype).max:
            raise ValueError(
                f"`adapt` expected a variance that fits {self.adapt_variance.dtype}, got "
                f"{(squares / count).max():.3g}. Rescale that feature first."
            )
        self.adapt_mean.assign(mean)
        self.adapt_variance.assign(squares / count)
        self.finalize_state()

    def _real_steps(self, data: Nested | tf.data.Dataset) -> Iterator[np.ndarray]:
        is_dataset = isinstance(data, tf.data.Dataset)
        if is_dataset and data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("`adapt` expected a Dataset that ends. Take `.repeat()` off, or add `.take(n)`.")
        for batch in data if is_dataset else [data]:
            x = reader.read(batch[0] if is_dataset and isinstance(batch, tuple) else batch, "data")
            if not tf.is_tensor(x):
                raise ValueError(
                    f"`adapt` expected the sequences of one input, got a {type(x).__name__}. Pass them as a "
                    "list, or choose the input with the Dataset's `map`."
                )
            self._check_shape(self._shape_of(x, keras_names.get_mask(x)))
            are_vectors = self._are_vectors(x.shape)
            if not self.built:
                self.build((None, x.shape[1] if are_vectors else None, *x.shape[2:]))
            values = x if are_vectors else sequences.from_input(x).values
            values = np.asarray(getattr(values, "flat_values", values))
            for start in range(0, len(values), _STEPS_AT_ONCE):
                yield values[start : start + _STEPS_AT_ONCE].astype(np.float64)


def _scale(mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
    """It is worked out in each call, so that it also holds for weights that were saved or set by others."""
    deviation = tf.sqrt(variance)
    rounding = tf.maximum(2 * float(np.finfo(mean.dtype.name).eps) * tf.abs(mean), _LEAST_DEVIATION)
    # The rounding error of a large constant may itself be above 1.
    return tf.where(
        deviation <= rounding, tf.maximum(deviation, 1), tf.maximum(deviation, keras.config.epsilon())
    )
