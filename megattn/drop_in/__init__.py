"""Stand-ins for other libraries' attention functions, with their arguments, layouts and results.

Each also takes `backend` and `sharding`, as `megattn.attention` does. In a swapped module, the swap's overrides apply.
"""

from megattn.drop_in.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from megattn.drop_in.flex import flex_attention
from megattn.drop_in.sdpa import flash_attention, scaled_dot_product_attention

__all__ = [
    "flash_attention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flex_attention",
    "scaled_dot_product_attention",
]
