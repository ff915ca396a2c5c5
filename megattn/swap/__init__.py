"""Puts megattn's attention into existing models: Hugging Face's, nanoGPT's kind, Megatron-Core's and your own."""

from megattn.swap._adapters import register
from megattn.swap._api import restore, swap_attention
from megattn.swap._megatron import CoreAttention
from megattn.swap._megatron_weights import load_megatron_weights
from megattn.swap._report import report

__all__ = ["CoreAttention", "load_megatron_weights", "register", "report", "restore", "swap_attention"]
