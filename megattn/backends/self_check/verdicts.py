"""Remembers how each configuration fared, and which one `megattn tune` found fastest, in memory and on disk.

A file that cannot be read or written counts as absent, so a damaged or read-only cache costs only time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from megattn.backends.self_check.outline import Outline, kernel_sizes
from megattn.common.cache_folder import cache_folder, make_private, remove_unused
from megattn.core.serialization import serialize
from megattn.core.tiling import TUNED_PATHS, Tiles, Tiling
from megattn.hardware import compiler_flags, devices, versions
from megattn.masks.queries import parts

FORMAT = 1
_PACKAGE = Path(__file__).parents[2]
_SOURCES = ("backends", "core", "formulas", "hardware", "masks", "pallas")  # the rooms that shape a kernel
_known: dict[Path, KernelVerdict] = {}
_running: set[Path] = set()


class KernelVerdict(NamedTuple):
    fault: str | None  # None if the configuration passed


class VerdictFile:
    """The verdict on one part, for this kind of device, these versions and these compiler flags."""

    def __init__(self, part: Outline, device: torch.device) -> None:
        settings = part.settings.at_any_hop() if part.backend == "flex" else part.settings
        flags = sorted(os.environ.get(compiler_flags.VARIABLE, "").split())
        facts = part.backend, serialize(settings), kernel_sizes(part.backend, part.operands), part.trains, flags
        self.path, self._part = _path(_name_of(device), facts, "verdict"), part
        # A user's own class of mask may have other code under the same name next time.
        self._lasts = all(type(mask).__module__.startswith("megattn.") for mask in parts(settings.mask))

    def read(self, on_disk: bool = True) -> KernelVerdict | None:
        if on_disk and self.path not in _known:
            stored = _read(self.path) if self._lasts else {}
            if isinstance(fault := stored.get("fault", 0), str | None):
                _known[self.path] = KernelVerdict(fault and f"{fault} (delete {self.path} to try it again)")
            elif (marker := self._left_by_an_abort()) is not None:
                _known[self.path] = KernelVerdict(
                    f"an earlier process ended while trying it (delete {marker} to try again)"
                )
        return _known.get(self.path)

    def write(self, verdict: KernelVerdict, lasting: bool) -> None:
        _known[self.path] = verdict
        if lasting and self._lasts:
            with contextlib.suppress(OSError):
                _write(self.path, configuration=f"{self._part.backend}, {self._part}", fault=verdict.fault)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Leaves a marker behind if the process dies. While it lives it holds a lock, which tells the two apart."""
        marker = self.path.with_suffix(f".{uuid.uuid4().hex[:8]}.running")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove, marker.with_suffix(".lock"))
                stack.enter_context(filelock.FileLock(marker.with_suffix(".lock"), timeout=0))
                _running.add(marker)
                stack.callback(_remove, marker)
                marker.touch()
            yield

    def _left_by_an_abort(self) -> Path | None:
        with contextlib.suppress(OSError):
            for marker in self.path.parent.glob(f"{self.path.stem}.*.running"):
                lock = filelock.FileLock(marker.with_suffix(".lock"), timeout=0)
                with contextlib.suppress(OSError, NotImplementedError), lock:  # A lock that is held raises OSError.
                    if marker.exists():
                        return marker
        return None


def forget_running() -> None:
    """Removes this process's markers. Call it when the process is stopped from outside, for no fault of a kernel."""
    for marker in list(_running):
        _remove(marker)


def store_winner(part: Outline, chip: str, tiling: Tiling | None, without: tuple[str, ...]) -> Path:
    """Returns the file that now holds the winner. Unlike a verdict's, an error in writing it is raised."""
    _write(path := _winner_path(part, chip), configuration=str(part), winner=as_text(tiling, without))
    return path


def stored_winner(part: Outline, chip: str) -> str | None:
    """Returns the winner for this part, in the form that `from_text` reads."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return as_text(*from_text(_read(_winner_path(part, chip))["winner"]))
    return None


def as_text(tiling: Tiling | None, without: tuple[str, ...]) -> str:
    passes = (None, None) if tiling is None else (tiling.forward, tiling.backward)
    return json.dumps([*(tiles and [tiles.query, tiles.key, tiles.heads] for tiles in passes), without])


def from_text(text: str) -> tuple[Tiling | None, tuple[str, ...]]:
    forward, backward, without = json.loads(text)
    tiling = Tiling(forward and Tiles(*forward), backward and Tiles(*backward)) if forward or backward else None
    return tiling, tuple(path for path in TUNED_PATHS if path in without)


def _winner_path(part: Outline, chip: str) -> Path:
    """A winner serves any number of rows, at any place in a mesh and under any compiler flags."""
    settings = part.settings._replace(split=None, shard=None, key_shard=None, tiling=None, without=())
    names, dims = part.operands.flatten()
    sizes = names, [x.shape[1:] for x in dims], part.operands.q.dtype
    return _path(chip, (serialize(settings), sizes), "winner")


def _path(device: str, facts: tuple[Any, ...], kind: str) -> Path:
    digest = hashlib.sha256(repr((FORMAT, device, facts)).encode()).hexdigest()
    return cache_folder() / "kernels" / _installation() / f"{kind}-{digest[:32]}.json"


@functools.cache
def _installation() -> str:
    digest = hashlib.sha256(repr(versions.installed()).encode())
    for path in sorted(path for room in _SOURCES for path in (_PACKAGE / room).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _name_of(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else devices.tpu_chip(device.type)
    return f"{device.type} {name or platform.machine()}"


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and (stored.get("format"), stored.get("name")) == (FORMAT, path.stem):
            return stored
    return {}


def _write(path: Path, **fields: Any) -> None:
    if not path.parent.exists():  # Each installation has a folder, so this is when others may have become useless.
        make_private(path.parent.parent)
        remove_unused(path.parent.parent)
        path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"format": FORMAT, "name": path.stem, **fields}, indent=1) + "\n")


def _remove(path: Path) -> None:
    _running.discard(path)
    with contextlib.suppress(OSError):
        path.unlink()
