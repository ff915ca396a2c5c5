"""The families that `swap_attention` knows. A module belongs to the first one that matches it."""

from megattn.integrations.calls import Calls
from megattn.integrations.megatron.core_attention import Megatron
from megattn.integrations.nanogpt import NanoGPT
from megattn.integrations.transformers.family import TRANSFORMERS

FAMILIES = (TRANSFORMERS, Megatron(), NanoGPT(), Calls())
