"""`vs.generate`: continues prompts of token ids with any model that streams."""

from varseq_tf.generation.continuing import generate

__all__ = ["generate"]
