"""What a bridge is asked to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from megattn._spec import Spec
from megattn._split import Split
from megattn.backends._spelling import read


class Job(NamedTuple):
    backend: str
    spec: Spec | None  # None for the program that cuts int64 ids into words
    split: Split | None
    chip: str | None  # None for the interpreter

    def program(self) -> Callable[..., Any]:
        """A new function each time. This loads JAX."""
        from megattn.pallas import _export, _ids

        return _ids.id_words if self.spec is None else _export.program(self.spec, self.split, self.chip)


def read_job(text: str) -> Job:
    return Job(*read(text))
