"""Calls a function in a process of its own.

Only one process can hold a TPU, libtpu reads its flags once, and a faulty kernel or compiler may abort or hang. So a
command does such work elsewhere, and a call that ends its process costs no other result.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_SECONDS = 600  # for one check


class Failure(NamedTuple):
    """Stands for the result of a call that raised an error, or that ended its process."""

    cause: str
    details: str  # the traceback, or the end of the process's output


def call_each(
    function: str, calls: Sequence[Sequence[Any]], environment: Mapping[str, str], seconds: float | None = None
) -> Iterator[Any]:
    """Yields the result of `module:function` for each list of arguments. The calls share a process while it lives."""
    waiting = list(calls)
    while waiting:
        with tempfile.TemporaryDirectory(prefix="megattn-") as folder, open(log := Path(folder, "log"), "wb") as errors:
            (request := Path(folder, "request")).write_bytes(pickle.dumps((function, waiting, seconds)))
            command = [sys.executable, "-m", __name__, str(request)]
            variables = {**os.environ, "MEGATTN_CACHE": folder, **environment}
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=variables) as child:
                assert child.stdout is not None
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    while waiting:
                        result = pickle.load(child.stdout)
                        del waiting[0]
                        yield Failure(*result[1:]) if result[0] else result[1]
            if waiting:
                del waiting[0]
                text = log.read_text(errors="replace")
                ended = f"its process ended with code {child.returncode}: {' '.join(text.splitlines()[-5:])}"
                is_late = "Timeout (" in text  # faulthandler's words
                yield Failure(f"it did not end within {seconds} seconds" if is_late else ended, text[-2000:])


def run_each(
    function: str, names: Sequence[str], *arguments: object, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Runs a check with each name and the arguments, and yields each name with the check's findings."""
    results = call_each(function, [(name, *arguments) for name in names], environment or {}, _SECONDS)
    for name, result in zip(names, results, strict=True):
        yield name, {"passed": False, "error": result.cause} if isinstance(result, Failure) else result


def _serve(function: str, calls: list[Sequence[Any]], seconds: float | None) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever else is printed goes to the log.
    for arguments in calls:
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            reply = pickle.dumps((False, pkgutil.resolve_name(function)(*arguments)))
        except Exception as error:  # Whatever a device's compiler raises is a result.
            reply = pickle.dumps((True, f"{type(error).__name__}: {error}", traceback.format_exc()))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve(*pickle.loads(Path(sys.argv[1]).read_bytes()))
