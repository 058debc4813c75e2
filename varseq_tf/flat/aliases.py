"""Names for the types that recur in annotations."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

Batch: TypeAlias = tf.Tensor | tf.RaggedTensor

# A tensor, or lists, tuples and dicts of them to any depth, as `keras.tree` walks them. Also such a structure
# of their shapes, specs or masks. The nesting depends on the model, so a type checker cannot follow it.
Nested: TypeAlias = Any

# From the flat list of a call's tensors to its outputs, in any structure.
Function: TypeAlias = Callable[[list[Batch]], Nested]

# A dense or ragged tensor, or a value that converts to one.
TensorLike: TypeAlias = tf.Tensor | tf.RaggedTensor | np.ndarray | Sequence[object] | float

# None stands for an axis whose size is unknown or ragged.
Shape: TypeAlias = Sequence[int | None] | tf.TensorShape

# What Keras's `get_config` returns and `from_config` takes.
Config: TypeAlias = dict[str, Any]

# A name, function or object, as `compile` takes them.
LossLike: TypeAlias = str | Callable[..., tf.Tensor] | keras.Loss
MetricLike: TypeAlias = str | Callable[..., tf.Tensor] | keras.Metric
