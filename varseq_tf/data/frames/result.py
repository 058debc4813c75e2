"""What `from_frame` returns, and the way from predictions back to the table."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from varseq_tf.data import reader, taking
from varseq_tf.data.frames.grouping import Grouping, stable_order
from varseq_tf.flat import host, sequences

if TYPE_CHECKING:
    import pandas as pd


class _Fields(NamedTuple):
    x: Any
    y: Any
    ids: np.ndarray


class FrameData(_Fields):
    """The sequences of a table. It unpacks as `(x, y, ids)`.

    Attributes:
        x: Ragged float32 `[sequences, (steps), features]`, or a dict of inputs.
        y: An array `[sequences]`, ragged `[sequences, (steps)]`, or None. A list of label columns adds a
            last axis. A missing step label is NaN.
        ids: `[sequences]`, in the order in which they first appear in the table.
        feature_names: What each entry of the feature axis holds.
        sample_weight: With `missing="carry"` and step labels, 0 at a step that lacks a label and 1
            elsewhere. Otherwise None.
    """

    feature_names: list[Hashable] | None = None
    sample_weight: tf.RaggedTensor | None = None
    _grouping: Grouping | None = None

    def _replace(self, **fields: Any) -> FrameData:
        data = super()._replace(**fields)
        vars(data).update(vars(self))
        return data

    def take(self, indices: Any) -> FrameData:
        """Some of the sequences, with their labels, weights, ids and places in the table.

        Args:
            indices: Numbers of sequences, counted from 0, in any order; a boolean mask; or a slice. A mask
                that is indexed by the id columns, as one from `groupby` is, is matched by id.
        """
        if self._grouping is not None and getattr(getattr(indices, "dtype", None), "kind", None) == "b":
            indices = _by_id(indices, self._grouping)
        rows = taking.row_numbers(indices, len(self.ids))
        x, y, ids, weights = taking.take((*self, self.sample_weight), rows)
        data = self._replace(x=x, y=y, ids=_marked(ids))
        data.sample_weight = weights
        data._grouping = None if self._grouping is None else self._grouping.take(rows)
        return data

    @host.for_data
    def align(self, predictions: Any) -> pd.DataFrame:
        """Predictions as a DataFrame. Its column is `prediction`, or `prediction_0` and so on for several.

        Args:
            predictions: One output, for these sequences in their order. If it is ragged, the result has the
                table's own index, which must have no repeats, and its order. If it has one entry for each
                sequence, the index is the ids. A Series or DataFrame that is indexed by the ids is matched
                by id.
        """
        import pandas as pd

        grouping = self._grouping
        if grouping is None or len(grouping.ids) != len(self.ids):
            raise ValueError(
                "This FrameData was rebuilt from its parts, and no longer knows its table. Use the result of "
                "from_frame, and its `take` for some of the sequences."
            )
        predictions = _one_output(_by_id(predictions, grouping))
        if isinstance(predictions, tf.RaggedTensor):
            by_position = stable_order(grouping.order)
            values = np.take(_steps(predictions, grouping), by_position, axis=0)
            index = _index_of(grouping, by_position)
        else:
            values, index = _for_each_sequence(predictions, grouping), grouping.ids
        values = values.reshape(len(values), int(np.prod(values.shape[1:])))
        width = values.shape[1]
        names = ["prediction"] if width == 1 else [f"prediction_{place}" for place in range(width)]
        return pd.DataFrame(values, index, names, copy=False)


def make(
    x: Any, y: Any, weights: tf.RaggedTensor | None, names: list[Hashable], grouping: Grouping
) -> FrameData:
    data = FrameData(x, y, _marked(np.asarray(grouping.ids)))
    data.sample_weight, data.feature_names, data._grouping = weights, names, grouping
    return data


def _marked(ids: np.ndarray) -> np.ndarray:
    if isinstance(ids, np.ndarray):  # `_replace` may have put a list there, which has no weak reference
        reader.table_ids[id(ids)] = ids
    return ids


def _by_id(table: Any, grouping: Grouping) -> Any:
    """A Series or DataFrame that is indexed by the ids, in their order. Anything else is read by position."""
    import pandas as pd

    if not isinstance(table, pd.Series | pd.DataFrame):
        return table
    index, ids = table.index, grouping.ids
    # The table's own row numbers may include every id, in any order.
    is_numbered = index.names == [None] and (
        index.equals(pd.RangeIndex(len(index))) or (index.dtype.kind in "iu" and len(index) != len(ids))
    )
    if index.names != ids.names and (
        is_numbered or index.nlevels != ids.nlevels or not ids.isin(index).all()
    ):
        return table
    if not index.is_unique or not ids.isin(index).all():
        got = f"lacks {ids[~ids.isin(index)][0]!r}" if index.is_unique else "has repeats"
        raise ValueError(
            f"Expected each id once in the index, but it {got}. To go by position, pass `.to_numpy()`."
        )
    return table.loc[ids]


def _one_output(predictions: Any) -> Any:
    is_list = isinstance(predictions, list) and any(isinstance(own, tf.RaggedTensor) for own in predictions)
    if is_list or isinstance(predictions, Mapping | tuple):
        raise ValueError(
            f"Expected the predictions of one output, got a {type(predictions).__name__} of "
            f"{len(predictions)}. Align each output by itself."
        )
    if tf.is_tensor(predictions):
        return sequences.real_steps(predictions)
    return reader.read(predictions, "predictions") if reader.is_ragged(predictions) else predictions


def _array(values: Any) -> np.ndarray:
    """A copy, with TensorFlow's bytes as text again."""
    is_text = tf.is_tensor(values) and values.dtype == tf.string
    return np.vectorize(bytes.decode, [object])(values) if is_text else np.array(values)


def _check_count(got: int, grouping: Grouping) -> None:
    if got != len(grouping.ids):
        raise ValueError(
            f"Expected predictions for {len(grouping.ids)} sequences, got {got}. Predict on the `x` of this "
            "same data; for some of the sequences, use data.take(indices).align(predictions)."
        )


def _steps(predictions: tf.RaggedTensor, grouping: Grouping) -> np.ndarray:
    lengths = predictions.row_lengths().numpy()
    _check_count(len(lengths), grouping)
    if (differs := lengths != grouping.lengths).any():
        row = int(differs.argmax())
        raise ValueError(
            f"Sequence {row}, of id {grouping.ids[row : row + 1].tolist()[0]!r}, has {grouping.lengths[row]} "
            f"steps but {lengths[row]} predictions. Predict on the `x` of this same data, not on shuffled "
            "batches, with a model that keeps every step."
        )
    if predictions.ragged_rank > 1:
        raise ValueError(
            f"Expected one value or vector at each step, got shape {predictions.shape}. Pool the inner axis."
        )
    return _array(predictions.values)


def _for_each_sequence(predictions: Any, grouping: Grouping) -> np.ndarray:
    values = _array(predictions)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"Expected predictions that are ragged, or of shape [sequences] or [sequences, columns], got "
            f"{values.shape}. Unpad steps with vs.ragged(predictions, lengths=...), or reshape other axes."
        )
    _check_count(len(values), grouping)
    return values


def _index_of(grouping: Grouping, by_position: np.ndarray) -> pd.Index:
    index, order = grouping.index, grouping.order
    if not index.is_unique:
        repeated = index[index.duplicated()].tolist()[0]
        raise ValueError(
            f"Expected a table whose index tells its rows apart, but {repeated!r} repeats, so predictions "
            "would land on other rows. Do `table = table.reset_index(drop=True)`, and call from_frame again. "
            "The predictions stay valid."
        )
    is_whole = len(order) == len(index) and grouping.in_table(slice(None)).all()
    return index if is_whole else index[order[by_position]]
