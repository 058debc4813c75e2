"""How an error points at one item of nested data."""

from collections.abc import Sequence

import numpy as np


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
