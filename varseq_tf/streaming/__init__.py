"""A model on one chunk of its sequences at a time."""

from varseq_tf.streaming.stepping import step

__all__ = ["step"]
