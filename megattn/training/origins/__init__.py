"""Opens what `model.init_from` names: a Hugging Face model, or one of megattn's own runs or checkpoints."""

from __future__ import annotations

from megattn.common.errors import InputError
from megattn.common.imports import require_installed
from megattn.training.origins.base import Origin
from megattn.training.origins.saved import SavedOrigin, find_checkpoint


def open_origin(name: str) -> Origin:
    """Reads the settings of a model. Its weights are neither read nor downloaded yet."""
    if (checkpoint := find_checkpoint(name)) is not None:
        return SavedOrigin(*checkpoint)
    if "://" in name:
        raise InputError(
            f"{name} holds no checkpoint of megattn's: a Hugging Face model needs its name, such as Qwen/Qwen3-0.6B, "
            "or a local folder"
        )
    require_installed(("transformers",), f"{name} is no run or checkpoint, and reading a Hugging Face model", "hf")
    from megattn.training.origins.published import PublishedOrigin

    return PublishedOrigin(name)
