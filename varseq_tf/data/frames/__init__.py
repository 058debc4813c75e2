"""From a long table, with one row for each step, to ragged sequences, and back."""

from varseq_tf.data.frames.reading import from_frame
from varseq_tf.data.frames.result import FrameData

__all__ = ["FrameData", "from_frame"]
