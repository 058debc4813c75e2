"""The engine of TensorFlow's own ops: any cell, dtype and device. Exports use it by default."""

from varseq_tf.engines.portable.cells import run

__all__ = ["run"]
