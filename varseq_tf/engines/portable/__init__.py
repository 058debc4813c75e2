"""The engine of stock TensorFlow ops: any cell, dtype and device. It is what exports run."""

from varseq_tf.engines.portable.cells import run
from varseq_tf.engines.portable.loop import scan

__all__ = ["run", "scan"]
