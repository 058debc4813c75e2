"""The fast CPU engine: C++ in `cpp/`, bound as a TensorFlow op."""

from varseq_tf.engines.native import attention_op, library, program_op, step_ops
from varseq_tf.engines.native.library import describe
from varseq_tf.engines.native.op import can_serve, obstacle, run

__all__ = ["attention_op", "can_serve", "describe", "obstacle", "program_op", "run", "step_ops"]

# Loaded on import, so that a SavedModel that holds the op loads after `import varseq_tf`.
library.load()
