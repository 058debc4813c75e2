"""Layers whose output is not what a loss should see: a CRF gives a path, and learns from its scores."""

from typing import NamedTuple, Protocol

import tensorflow as tf

from varseq_tf.ops.aliases import Batch
from varseq_tf.ops.sequences import Sequences


class Head(Protocol):
    name: str

    @property
    def _is_constrained(self) -> bool:
        """Whether some tags may have a probability of 0."""

    def _conditionals(self, steps: Sequences, tags: tf.Tensor, known: tf.Tensor | None = None) -> tf.Tensor:
        """`[N, tags]`: the logits of each step's tag, given all the scores and the known tags before."""


class Source(NamedTuple):
    """Where an output came from."""

    head: Head
    scores: Sequences


def attach(outputs: Batch, source: Source | None) -> Batch:
    """Sets `source` as an attribute, like a mask: nothing else reaches a loss in a user's own loop."""
    if source is not None:
        outputs._varseq_source = source
    return outputs


def source_of(outputs: Batch) -> Source | None:
    return getattr(outputs, "_varseq_source", None)
