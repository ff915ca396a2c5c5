"""How attention is spread over a device mesh."""

from megattn.parallel._sharding import Sharding
from megattn.parallel._sharding import is_on_xla as is_on_xla
from megattn.parallel._sharding import split_of as split_of
from megattn.parallel._sharding import without_sequence as without_sequence

__all__ = ["Sharding"]
