"""Saves a run and resumes it on any mesh, opens what `model.init_from` names, and exports the result."""

from __future__ import annotations

from megattn.checkpoint.pretrained import Pretrained
from megattn.checkpoint.saved_run import SavedRun, find_checkpoint
from megattn.common.errors import InputError
from megattn.common.imports import require_installed


def open_pretrained(name: str, by_class: bool = False, reference: str | None = None) -> Pretrained:
    """Reads the settings of a model. Its weights are neither read nor downloaded yet. The rest is for `HubModel`."""
    if (checkpoint := find_checkpoint(name)) is not None:
        return SavedRun(*checkpoint)
    if "://" in name:
        raise InputError(
            f"{name} holds no checkpoint of megattn's: a Hugging Face model needs its name, such as Qwen/Qwen3-0.6B, "
            "or a local folder"
        )
    require_installed(("transformers",), f"{name} is no run or checkpoint, and reading a Hugging Face model", "hf")
    from megattn.checkpoint.hub_model import HubModel

    return HubModel(name, by_class, reference)
