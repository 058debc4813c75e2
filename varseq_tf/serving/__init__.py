"""SavedModels of stock CPU ops."""

from varseq_tf.serving.saving import export

__all__ = ["export"]
