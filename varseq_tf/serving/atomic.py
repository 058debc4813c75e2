"""Replaces an export in one step, so that a reader never sees half of it. No other file is ever lost."""

import contextlib
import ctypes
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    """What may be replaced."""

    name: str
    is_folder: bool
    # The files that `vs.export` wrote, if the path holds such an export, and otherwise none.
    written: Callable[[Path], set[Path]]


def checked_target(path: str | os.PathLike[str], kind: Kind) -> Path:
    if "://" in str(path):
        what = "folder" if kind.is_folder else "file"
        raise ValueError(f"Expected a local {what}, got {path}. Export locally, then copy the {what}.")
    target = Path(path).expanduser().resolve()
    if not target.exists():
        return target
    if target.is_dir() if kind.is_folder else target.is_file():
        is_empty = not any(target.iterdir()) if kind.is_folder else not target.stat().st_size
        if is_empty or kind.written(target):
            return target
    raise FileExistsError(
        f"{target} exists and is not {kind.name} that vs.export wrote, so it is not replaced. Move it "
        "away, or choose another path."
    )


@contextlib.contextmanager
def draft_of(target: Path, kind: Kind) -> Iterator[Path]:
    """A path to write to, in a folder of its own. It takes the target's place unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # A server watches for numbered folders, so it ignores this one even if a killed export leaves it.
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=target.parent) as scratch:
        draft = Path(scratch, "model")
        yield draft
        if checked_target(target, kind).is_dir():
            _replace_folder(draft, target, {path.relative_to(target) for path in kind.written(target)})
        else:
            draft.replace(target)


def _replace_folder(draft: Path, target: Path, written: set[Path]) -> None:
    """The user's files are in the new folder before the swap, so they are at their paths at every moment."""
    _link_others(target, draft, written, Path())
    # Outside the scratch folder, which is deleted whatever it holds.
    earlier = target.with_name(draft.parent.name.replace(".exporting-", ".replaced-"))
    working = Path.cwd()
    _swap(draft, target, earlier)
    if working.is_relative_to(target):
        os.chdir(working)
    _empty(earlier, target, written, Path())


def _link_others(target: Path, draft: Path, written: set[Path], folder: Path) -> None:
    for name in (folder / entry.name for entry in (target / folder).iterdir()):
        old, new = target / name, draft / name
        if name in written and not old.is_symlink():
            continue
        if os.path.ismount(old) or (os.path.lexists(new) and not (_is_folder(old) and _is_folder(new))):
            raise FileExistsError(
                f"{old} is in the way of the new export, and vs.export did not write it, so nothing is "
                "replaced. Move it away, or choose another path."
            )
        if _is_folder(old):
            new.mkdir(stat.S_IMODE(old.stat().st_mode) | stat.S_IRWXU, exist_ok=True)
            _link_others(target, draft, written, name)
            continue
        try:
            os.link(old, new, follow_symlinks=False)
        except (OSError, NotImplementedError):  # Some file systems have no hard links.
            shutil.copy2(old, new, follow_symlinks=False)


def _swap(draft: Path, target: Path, earlier: Path) -> None:
    """Puts the draft at `target`, and what was there at `earlier`."""
    draft.rename(earlier)
    if _exchange(earlier, target):
        return
    # Two renames: if the process dies between them, the earlier folder is whole under its new name.
    earlier.rename(draft)
    target.rename(earlier)
    try:
        draft.rename(target)
    except BaseException:
        earlier.rename(target)
        raise


def _empty(earlier: Path, target: Path, written: set[Path], folder: Path) -> None:
    """Deletes the earlier export file by file. All else moves over, since it may have changed meanwhile."""
    mode = stat.S_IMODE((earlier / folder).stat().st_mode)
    if not os.access(earlier / folder, os.W_OK):
        (earlier / folder).chmod(mode | stat.S_IRWXU)
    (target / folder).mkdir(exist_ok=True)
    for name in [folder / entry.name for entry in (earlier / folder).iterdir()]:
        old, new = earlier / name, target / name
        if _is_folder(old):
            _empty(earlier, target, written, name)
            continue
        if old.is_symlink() or name not in written:
            old.replace(new)  # Between two links to one file, this does nothing.
        old.unlink(missing_ok=True)
    (earlier / folder).rmdir()
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        (target / folder).chmod(mode)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically, where the system can: Linux, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    current_directory, exchange = -100, 2
    return (
        rename is not None and rename(current_directory, bytes(a), current_directory, bytes(b), exchange) == 0
    )
