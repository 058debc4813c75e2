"""The fast CPU engine: C++ in `cpp/`, bound as a TensorFlow op."""

from varseq_tf.engines.native.library import describe
from varseq_tf.engines.native.op import obstacle, run

__all__ = ["describe", "obstacle", "run"]
