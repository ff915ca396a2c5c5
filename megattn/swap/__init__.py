"""Puts megattn's attention into existing models: Hugging Face's, nanoGPT's kind, Megatron-Core's and your own."""

import contextlib
import importlib

from megattn.models.megatron_weights import load_megatron_weights
from megattn.swap._adapters import register
from megattn.swap._api import restore, swap_attention
from megattn.swap._megatron import CoreAttention
from megattn.swap._report import report

__all__ = ["CoreAttention", "load_megatron_weights", "register", "report", "restore", "swap_attention"]


def register_with_transformers() -> None:
    """Makes the name "megattn" known to transformers. `import megattn` arranges for this to be called."""
    # A version of transformers that lacks the interfaces must still load. It then refuses the name itself.
    with contextlib.suppress(ImportError):
        importlib.import_module("megattn.swap._hf")
