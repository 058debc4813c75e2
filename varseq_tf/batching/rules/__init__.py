"""A rule does one of TensorFlow's operations on flat values, as if on each row alone."""

from varseq_tf.batching.rules import (  # noqa: F401  (Each adds its rules to the table.)
    elementwise,
    features,
    joining,
    layout,
    matrix_products,
    reductions,
    slicing,
    sliding_windows,
)
from varseq_tf.batching.rules.table import RULES, SIZE_INPUTS

__all__ = ["RULES", "SIZE_INPUTS"]
