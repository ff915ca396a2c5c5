"""How attention is spread over a device mesh."""

from megattn.parallel.sharding import Sharding
from megattn.parallel.sharding import is_on_xla as is_on_xla
from megattn.parallel.sharding import split_of as split_of
from megattn.parallel.sharding import without_sequence as without_sequence

__all__ = ["Sharding"]
