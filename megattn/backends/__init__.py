"""The implementations behind `attention()`, and the choice among them.

Each back end's own package says which features it supports. Importing those packages loads no torch, so a config can
be checked quickly. docs/extending.md shows how to add a back end.
"""

from megattn.backends.interface import Backend
from megattn.backends.registry import BACKENDS as BACKENDS
from megattn.backends.registry import PALLAS_BACKENDS as PALLAS_BACKENDS
from megattn.backends.registry import check_backend as check_backend
from megattn.backends.registry import register
from megattn.core.operands import Result

__all__ = ["Backend", "Result", "register"]
