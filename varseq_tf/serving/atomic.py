"""Replaces a file or a folder in one step, so that a reader never sees half of it."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    """What may be replaced."""

    name: str
    is_folder: bool
    is_at: Callable[[Path], bool]


def checked_target(path: str | os.PathLike[str], kind: Kind) -> Path:
    if "://" in str(path):
        what = "folder" if kind.is_folder else "file"
        raise ValueError(f"Expected a local {what}, got {path}. Export locally, then copy the {what}.")
    target = Path(path).expanduser().resolve()
    if not target.exists():
        return target
    if target.is_dir() if kind.is_folder else target.is_file():
        is_empty = not any(target.iterdir()) if kind.is_folder else not target.stat().st_size
        if is_empty or kind.is_at(target):
            return target
    raise FileExistsError(
        f"{target} exists and is not {kind.name}, so it is not replaced. Delete it, or choose another path."
    )


@contextlib.contextmanager
def draft_of(target: Path, kind: Kind) -> Iterator[Path]:
    """A path to write to, in a folder of its own. It takes the target's place unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # A server watches for numbered folders, so it ignores this one even if a killed export leaves it.
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        yield draft
        _move_into_place(draft, checked_target(target, kind))


def _move_into_place(draft: Path, target: Path) -> None:
    if not (target.is_dir() and any(target.iterdir())):
        draft.replace(target)
    elif not _exchange(draft, target):
        # Two renames: if the process dies between them, the earlier model is whole under this name.
        earlier = target.with_name(f".replaced-{draft.parent.name}")
        target.rename(earlier)
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        earlier.rename(draft)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically, where the system can: Linux, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    current_directory, exchange = -100, 2
    return (
        rename is not None and rename(current_directory, bytes(a), current_directory, bytes(b), exchange) == 0
    )
