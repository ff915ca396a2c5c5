"""Runs checks in a process of their own.

Only one process can hold a TPU, and a faulty kernel may abort or hang its process. So the command itself never opens
the device, and a check that ends its process costs no other result.
"""

from __future__ import annotations

import faulthandler
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_SECONDS = 600  # for one check


def run_each(
    function: str, names: Sequence[str], *arguments: object, environment: dict[str, str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Calls `module:function` with each name and the arguments, and yields each name with its result."""
    waiting = list(names)
    while waiting:
        with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "wb") as errors:
            command = [sys.executable, "-m", __name__, json.dumps([function, waiting, arguments, _SECONDS])]
            variables = os.environ | {"MEGATTN_CACHE": folder} | (environment or {})
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=variables) as process:
                for line in process.stdout or ():
                    yield waiting.pop(0), json.loads(line)
            if waiting:
                yield waiting.pop(0), {"passed": False, "error": _cause(process.returncode, log)}


def _cause(code: int, log: Path) -> str:
    text = log.read_text(errors="replace")
    if "Timeout (" in text:  # faulthandler's words
        return f"it did not end within {_SECONDS} seconds"
    return f"its process ended with code {code}: {' '.join(text.splitlines()[-5:])}"


def _serve(function: str, names: list[str], arguments: list[object], seconds: float) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever else is printed goes to the log.
    for name in names:
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            result = pkgutil.resolve_name(function)(name, *arguments)
        except Exception as error:  # Whatever the device's compiler raises is a result.
            result = {"passed": False, "error": f"{type(error).__name__}: {error}"}
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
