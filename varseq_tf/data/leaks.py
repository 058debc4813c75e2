"""Refuses a Dataset that is split by position after it is shuffled.

Each pass has a new order, so over the epochs both parts get every row.
"""

import itertools

import tensorflow as tf

from varseq_tf._compat import tensorflow_names
from varseq_tf.data import origins


def refuse_split(data: object) -> None:
    """Nothing but a split skips part of a shuffled pass. After `repeat`, a `skip` may be resuming a run."""
    for cut in _cuts(data):
        is_finite = cut.cardinality() != tf.data.INFINITE_CARDINALITY
        if tensorflow_names.transformation(cut) == "skip" and is_finite and origins.reshuffles(cut):
            raise _error("`skip`")


def refuse_overlap(training: object, validation: object) -> None:
    for first, second in itertools.product(_cuts(training), _cuts(validation)):
        kinds = sorted({tensorflow_names.transformation(first), tensorflow_names.transformation(second)})
        if first is second or kinds == ["take"]:  # These overlap on purpose.
            continue
        others = set(map(id, tensorflow_names.ancestors(second)))
        shared = [dataset for dataset in tensorflow_names.ancestors(first) if id(dataset) in others]
        if any(
            origins.reshuffles(part) or tensorflow_names.transformation(part) == "repeat" for part in shared
        ):
            raise _error(" and ".join(f"`{kind}`" for kind in kinds))


def _cuts(data: object) -> list[tf.data.Dataset]:
    made_from = tensorflow_names.ancestors(data) if isinstance(data, tf.data.Dataset) else []
    return list(filter(_goes_by_position, made_from))


def _goes_by_position(dataset: tf.data.Dataset) -> bool:
    kind, *before = map(tensorflow_names.transformation, tensorflow_names.ancestors(dataset))
    return kind in ("take", "skip", "shard") or (kind == "filter" and "enumerate" in before)


def _error(how: str) -> ValueError:
    return ValueError(
        f"Expected data that is split before it is shuffled or repeated, but got {how} afterwards, so "
        'training and validation would share rows. For windows, pass `hold_out` with subset="training" '
        'and with subset="validation". For rows, use vs.data.take or `validation_split`. In tf.data, '
        "split first, or shuffle with reshuffle_each_iteration=False."
    )
