"""Lists a data folder, and keeps account of what becomes of each file in it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from megattn.common.errors import InputError
from megattn.training.data.files import File, unreadable

_SYSTEM_FOLDERS = ("lost+found", "__MACOSX", "__pycache__")


@dataclass
class Ledger:
    """The files that were read, each with what it held, and the files that were left out, each with the reason."""

    read: list[tuple[File, str]] = field(default_factory=list)
    left_out: dict[File, str] = field(default_factory=dict)


def walk(root: Path, ledger: Ledger, output_dir: Path | None = None) -> list[Path]:
    """Returns everything under `root` that is no folder, at any depth and in sorted order. That includes broken links.

    Whatever is not entered or not returned is noted in `ledger`.
    """
    seen: dict[Path, Path] = {}
    links = collections.deque([root])
    output = None if output_dir is None else output_dir.resolve()

    def files_in(folder: Path) -> Iterator[Path]:
        if (real := folder.resolve()) in seen:
            ledger.left_out[folder] = f"it is the same folder as {seen[real]}"
        elif folder != root and root.resolve().is_relative_to(real):
            ledger.left_out[folder] = "it links to a folder that contains data.path"
        elif folder != root and real == output:
            ledger.left_out[folder] = "it is the run's own output"
        else:
            seen[real] = folder
            for path in sorted(folder.iterdir()):
                if reason := reason_to_skip(path.name):
                    ledger.left_out[path] = reason
                elif not path.is_dir():
                    yield path
                elif path.is_symlink():
                    links.append(path)  # Links wait, so that a folder is read under its own name if it has one here.
                else:
                    yield from files_in(path)

    files: list[Path] = []
    try:
        while links:
            files += files_in(links.popleft())
    except OSError as error:
        raise unreadable(error, root) from None
    return sorted(files)


def reason_to_skip(name: str) -> str | None:
    if name.startswith("."):
        return "it is hidden"
    return "it belongs to the system" if name in _SYSTEM_FOLDERS else None


def broken_link(path: Path) -> InputError:
    return InputError(f"{path} links to {path.readlink()}, which cannot be found: restore that, or remove the link")
