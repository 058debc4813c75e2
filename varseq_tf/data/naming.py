"""Finds the item of nested data that is at fault, and names it in an error."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

TIME_AXIS_HINT = "If each item is [features, steps], use vs.ragged(items, time_axis=-1)."


def item(name: str, index: int, levels: Sequence[np.ndarray | int]) -> str:
    """Names an item of the innermost level by its path from the outermost, as `x[2][0]`.

    Each level is given by its row splits, or by the one length of all its rows.
    """
    path = ""
    for level in reversed(levels):
        if isinstance(level, int):
            index, place = divmod(index, level)
        else:
            outer = int(np.searchsorted(level, index, side="right")) - 1
            index, place = outer, index - level[outer]
        path = f"[{place}]{path}"
    return f"{name}[{index}]{path}"


def explain_shapes(rows: list[Any], name: str, splits: list[np.ndarray]) -> NoReturn:
    shapes: dict[str, tuple[int, ...]] = {}
    for index, row in enumerate(rows):
        path = item(name, index, splits)
        try:
            shape = np.shape(row)
        except ValueError as error:
            raise ValueError(
                f"Expected the steps of {path} to have one shape, but they differ. For sequences of "
                f"sequences, use vs.ragged(items, ragged_rank={len(splits) + 2})."
            ) from error
        if not shape:
            raise ValueError(
                f"Expected {path} to be a sequence, got {row!r:.60}. Put a single sequence in a list, and "
                "split text into tokens first."
            )
        if shape != (0,):
            shapes[path] = shape
    (first, expected), *others = shapes.items()
    path, got = next(
        ((path, shape) for path, shape in others if shape[1:] != expected[1:]), (first, expected)
    )
    if len(got) != len(expected):
        remedy = "One of them lacks the feature axis: add it, as in item[:, None]."
    elif len({shape[:-1] for shape in shapes.values()}) == 1:
        remedy = TIME_AXIS_HINT
    else:
        remedy = (
            "Give every step the same number of features. For sequences of sequences, or a table of steps "
            "against steps, use vs.ragged(items, ragged_rank=2), or a higher rank."
        )
    raise ValueError(
        f"Expected the same feature axes in all items, but {first} has shape {expected} and {path} has "
        f"{got}. {remedy}"
    )


def explain_values(rows: list[Any], name: str, splits: list[np.ndarray]) -> None:
    """Raises unless the values are all numbers or all text."""
    text = None
    for index, row in enumerate(rows):
        for value in np.array(row, dtype=object).flat:
            if isinstance(value, np.ndarray) and value.ndim:
                _explain_vectors(rows, name, splits)
            text = isinstance(value, str | bytes) if text is None else text
            if not isinstance(value, (str | bytes) if text else (int | float | np.number | np.bool_)):
                raise ValueError(
                    f"Expected only {'text' if text else 'numbers'} in {name}, but "
                    f"{item(name, index, splits)} holds {value!r:.60}. Fill or drop missing values; "
                    "for sequences of sequences, pass ragged_rank."
                )


def _explain_vectors(rows: list[Any], name: str, splits: list[np.ndarray]) -> NoReturn:
    """For rows of objects that could not be stacked: finds the first that is unlike the first of all."""
    steps = (
        (f"{item(name, index, splits)}[{place}]", np.shape(step), step)
        for index, row in enumerate(rows)
        for place, step in enumerate(row if np.iterable(row) else [row])
    )
    first, expected, _ = next(steps)
    path, got, step = next((own for own in steps if own[1] != expected), (first, expected, None))
    raise ValueError(
        f"Expected steps of one shape in {name}, but {first} has shape {expected} and {path} "
        f"{f'has {got}' if got else f'is {step!r:.60}'}. Fill or drop missing values; for sequences of "
        "sequences, pass ragged_rank."
    )
