"""The implementations behind `attention()`, and the choice among them.

Each back end's own package says which features it supports. Importing those packages loads no torch, so a config can
be checked quickly. docs/architecture.md shows how to add a back end.
"""

from megattn.backends.blockwise import Blockwise
from megattn.backends.flex import Flex
from megattn.backends.interface import Backend
from megattn.backends.pallas import Pallas, PallasCallJax
from megattn.backends.reference import Reference
from megattn.backends.registry import BACKENDS as BACKENDS
from megattn.backends.registry import PALLAS_BACKENDS as PALLAS_BACKENDS
from megattn.backends.registry import REGISTERED, register
from megattn.backends.registry import check_backend as check_backend
from megattn.core.operands import Result

__all__ = ["Backend", "Result", "register"]

REGISTERED.update({each.name: each for each in (Pallas(), PallasCallJax(), Flex(), Blockwise(), Reference())})
