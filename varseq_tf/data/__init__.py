"""tf.data pipelines of ragged batches."""

from varseq_tf.data.batching import batches
from varseq_tf.data.chunking import chunks
from varseq_tf.data.frames import from_frame
from varseq_tf.data.report import describe
from varseq_tf.data.streams import bucket_by_sequence_length
from varseq_tf.data.taking import take
from varseq_tf.data.windowing import windows

__all__ = ["batches", "bucket_by_sequence_length", "chunks", "describe", "from_frame", "take", "windows"]
