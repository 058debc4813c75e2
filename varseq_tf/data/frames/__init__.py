"""From a long table, with one row for each step, to ragged sequences, and back."""

from varseq_tf.data.frames.result import FrameData
from varseq_tf.data.frames.tables import from_frame

__all__ = ["FrameData", "from_frame"]
