"""What a Dataset of `vs.data` remembers of how it was made."""

from typing import Any, NamedTuple

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data.shuffling import Shuffler


class Origin(NamedTuple):
    shuffler: Shuffler | None = None
    source: Any = None  # the `Source`, if it can stand for the dataset
    is_stream: bool = False  # If so, it is bucketed. If not, it is read from memory.
    rows: Any = (
        None  # the tensors that it was made from, whose first axis is the rows that a user would count
    )


def finish(dataset: tf.data.Dataset, origin: Origin) -> tf.data.Dataset:
    """The record is an attribute, so it is freed together with the dataset."""
    dataset._varseq_origin = origin
    return tensorflow_names.keeping_features(dataset)


def source_of(dataset: object) -> Any:
    """None unless the dataset is just as `batches` returned it."""
    return getattr(dataset, "_varseq_origin", Origin()).source


def of(dataset: object) -> list[Origin]:
    """The records of the dataset and of all that it was made from."""
    ancestors = tensorflow_names.ancestors(dataset) if isinstance(dataset, tf.data.Dataset) else []
    return [own._varseq_origin for own in ancestors if hasattr(own, "_varseq_origin")]


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Whether each pass has a new order."""
    kinds = map(tensorflow_names.transformation, tensorflow_names.ancestors(dataset))
    return "reshuffle" in kinds or any(origin.shuffler for origin in of(dataset))
