"""Takes the place of another library's attention function, and calls megattn's while a swapped module is running."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import torch

from megattn import drop_in
from megattn.swap.redirect import threads


class Switch:
    """The arguments go by the original's own names, since each release of flash-attn has another order."""

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())  # A compiled function's attributes would stand for it.
        self.original, self.name = original, original.__name__
        self.defaults = {x.name: x.default for x in inspect.signature(original).parameters.values()}
        self.ours, whole = (getattr(drop_in, x) for x in (self.name, re.sub("_q?kvpacked", "", self.name)))
        self.known = {x for each in (self.ours, whole) for x in inspect.signature(each).parameters}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threads.running is None:
            return self.original(*args, **kwargs)
        given = dict(zip(list(self.defaults)[: len(args)], args, strict=True)) | kwargs
        for key, value in given.items():
            if key not in self.known and (isinstance(value, torch.Tensor) or value != self.defaults.get(key)):
                raise ValueError(
                    f"megattn's {self.name} has no argument {key}: leave it out, or do not swap this layer"
                )
        return self.ours(**{key: value for key, value in given.items() if key in self.known})

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that holds the function is pickled as if it had never been swapped."""
        return pkgutil.resolve_name, (f"{self.original.__module__}:{self.name}",)

    def __deepcopy__(self, memo: Any) -> Switch:
        return self
