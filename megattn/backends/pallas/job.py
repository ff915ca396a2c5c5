"""What a bridge is asked to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from megattn.core.serialization import deserialize
from megattn.core.settings import Settings
from megattn.core.split import Split


class Job(NamedTuple):
    backend: str
    settings: Settings | None  # None for the program that cuts int64 ids into words
    split: Split | None
    chip: str | None  # None for the interpreter

    def program(self) -> Callable[..., Any]:
        """A new function each time. This loads JAX."""
        from megattn.pallas import export, ids

        return ids.id_words if self.settings is None else export.program(self.settings, self.split, self.chip)


def read_job(text: str) -> Job:
    return Job(*deserialize(text))
