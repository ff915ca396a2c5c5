"""How attention is spread over a device mesh."""

from megattn.parallel._sharding import Sharding

__all__ = ["Sharding"]
