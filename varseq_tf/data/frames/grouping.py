"""Which rows of a table make each sequence, and in what order."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from varseq_tf.data.frames import columns, times

if TYPE_CHECKING:
    import pandas as pd

# Sequences are sorted by time in blocks of about this many rows, which fit in the cache.
_BLOCK = 8192


@dataclasses.dataclass(frozen=True)
class Grouping:
    order: np.ndarray  # the position in the table of each step, sequence after sequence
    row_splits: np.ndarray
    ids: pd.Index
    index: pd.Index  # the table's own

    @property
    def starts(self) -> np.ndarray:
        return self.row_splits[:-1]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.row_splits)

    def take(self, sequences: np.ndarray) -> Grouping:
        lengths = self.lengths[sequences]
        row_splits = _splits(lengths)
        steps = np.repeat(self.starts[sequences] - row_splits[:-1], lengths) + np.arange(row_splits[-1])
        return Grouping(self.order[steps], row_splits, self.ids[sequences], self.index)

    def last_seen(self, seen: np.ndarray) -> np.ndarray:
        """For each step, the latest step of its sequence so far that is `seen`, or else the first."""
        latest = np.arange(len(seen)) * seen
        latest[self.starts] = self.starts
        return np.maximum.accumulate(latest)

    def one_for_each(
        self, column: pd.Series, values: np.ndarray, remedy: str, *, may_lack: bool = False
    ) -> np.ndarray:
        """Each sequence's one value, which any of its rows may hold."""
        values, first = values[self.order], self.starts
        seen = columns.observed(column)[self.order] if column.hasnans else np.ones(len(values), bool)
        if not seen.all():
            places = np.append(np.flatnonzero(seen), len(seen))
            found = places[np.searchsorted(places, first)]
            lacks = found >= self.row_splits[1:]
            if not may_lack:
                advice = "Fill it with fillna, or drop that sequence."
                columns.refuse(column, self.in_table(first[lacks]), "is missing in a whole sequence", advice)
            first = np.where(lacks, first, found)
        changes = seen & (values != np.repeat(values[first], self.lengths))
        columns.refuse(column, self.in_table(changes), "changes within a sequence", remedy)
        return np.asarray(values[first])

    def in_table(self, steps: np.ndarray | slice) -> np.ndarray:
        """A mask of the steps, as one of the table's rows."""
        rows = np.zeros(len(self.index), bool)
        rows[self.order[steps]] = True
        return rows


def group(frame: pd.DataFrame, id_names: list[Hashable], time: pd.Series | None) -> Grouping:
    """Sequences come in the order in which their ids first appear."""
    import pandas as pd

    codes, ids = _id_codes(frame[id_names[0]])
    for name in id_names[1:]:
        more, values = _id_codes(frame[name])
        codes = pd.factorize(codes * len(values) + more)[0]
    order, row_splits = stable_order(codes), _splits(np.bincount(codes))
    if len(id_names) > 1:
        ids = pd.MultiIndex.from_frame(frame[id_names].iloc[order[row_splits[:-1]]])
    grouping = Grouping(order, row_splits, ids.set_names(id_names), frame.index)
    if time is not None:
        _sort_by_time(grouping, time)
    return grouping


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of numbers from 0 to 2**32. Sorting key and position as one number is much faster."""
    packed = (keys.astype(np.uint64) << np.uint64(32)) | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= np.uint64(2**32 - 1)
    return packed.view(np.int64)


def _splits(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _id_codes(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Stray spaces would split one sequence in two, and a spreadsheet's total would become one."""
    codes, ids = column.factorize()
    if str(ids[-1]).strip().casefold() in ("total", "totals", "grand total", "sum"):
        only_last = (codes == len(ids) - 1) & (codes[:-1].max(initial=-1) < len(ids) - 1)
        columns.refuse(column, only_last, "ends with a row of totals", "Drop it, or rename the id.")
    if ids.dtype.kind in "OU":
        stripped = ids.map(lambda value: " ".join(value.split()) if isinstance(value, str) else value)
        remedy = f"Make the spaces uniform with frame[{column.name!r}].str.split().str.join(' ')."
        columns.refuse(column, stripped.duplicated()[codes], "has ids that differ only by spaces", remedy)
    return codes, ids


def _sort_by_time(grouping: Grouping, column: pd.Series) -> None:
    order, lengths = grouping.order, grouping.lengths
    moments = times.sortable(column)[order]
    follows = np.ones(len(order), bool)
    follows[grouping.starts] = False
    if not (follows[1:] & (moments[1:] <= moments[:-1])).any():
        return
    firsts = np.unique(np.searchsorted(grouping.row_splits, [*range(0, len(order), _BLOCK), len(order)]))
    for first, last in itertools.pairwise(firsts):
        block = slice(grouping.row_splits[first], grouping.row_splits[last])
        by_time = np.argsort(moments[block], kind="stable")
        sequences = np.repeat(np.arange(last - first, dtype=np.uint16), lengths[first:last])
        inner = by_time[np.argsort(sequences[by_time], kind="stable")]
        order[block], moments[block] = order[block][inner], moments[block][inner]
    follows[1:] &= moments[1:] == moments[:-1]
    remedy = (
        "If they belong to different sequences, add a column to `id_column`. If not, drop the repeats with "
        "drop_duplicates, or aggregate them."
    )
    columns.refuse(column, grouping.in_table(follows), "repeats a time within one id", remedy)
