"""The recurrence: one signature, three implementations, and one function that chooses."""

from varseq_tf.engines.engine_choice import NAMES, Choice, choose, may_attend, may_fuse, working_dtype
from varseq_tf.engines.job import Cell, Custom, Job, Result, Weights

__all__ = [
    "NAMES",
    "Cell",
    "Choice",
    "Custom",
    "Job",
    "Result",
    "Weights",
    "choose",
    "may_attend",
    "may_fuse",
    "working_dtype",
]
