"""Loads an exported model with transformers, and compares its logits with those of megattn's own model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from megattn.common.errors import InputError
from megattn.integrations.transformers.export import Translation
from megattn.models.gpt import GPT
from megattn.models.weights import StoredWeights

_TOKENS = 128
_TOLERANCE = 2e-3  # This is for logits of up to 20 in size, and grows in proportion to larger ones.


@torch.no_grad()
def prove(folder: Path, weights: StoredWeights, translation: Translation, dtype: torch.dtype) -> float:
    """Returns the greatest difference, or raises if it is too large.

    Both models compute in float32 from weights that are rounded to `dtype`, and hold only the weight in use.
    """
    config = translation.config
    assert config.vocab_size is not None
    tokens = torch.randint(config.vocab_size, (1, _TOKENS), generator=torch.Generator().manual_seed(0))

    def rounded(name: str, _: Tensor) -> Tensor:
        shift = translation.shift(name)
        return weights.read(name).add_(shift).to(dtype).float().sub_(shift)

    with torch.device("meta"):
        ours = GPT(config, config.vocab_size)
    want = _fetching(ours.eval(), rounded)(tokens, torch.zeros_like(tokens), torch.arange(_TOKENS)[None])
    got = _fetching(_load(folder, translation, dtype), lambda _, weight: weight.float())(tokens).logits
    error = float((got - want).abs().max())
    if not error <= _TOLERANCE * max(1, float(want.abs().max()) / 20):
        raise _refusal(translation, f"its logits differ from megattn's by {error:.2g}")
    return error


def _load(folder: Path, translation: Translation, dtype: torch.dtype) -> nn.Module:
    from transformers import AutoModelForCausalLM

    from megattn.integrations.transformers.modeling import MegattnForCausalLM

    loader: Any = AutoModelForCausalLM if translation.is_stock else MegattnForCausalLM
    model, report = loader.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    for kind in ("missing_keys", "unexpected_keys"):
        if report[kind]:
            raise _refusal(translation, f"transformers reports the {kind} {sorted(report[kind])[:3]}")
    if hasattr(embedding := model.get_input_embeddings(), "embed_scale"):  # Gemma has rounded this factor to `dtype`.
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
    return model  # type: ignore[no-any-return]


def _refusal(translation: Translation, fault: str) -> InputError:
    return InputError(
        f"the export as {translation.settings['architectures'][0]} was discarded, because {fault}. The checkpoint is "
        "unharmed: try another release of transformers, and report this"
    )


class _Fetch(nn.Module):
    def __init__(self, fetch: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = fetch


def _fetching(model: nn.Module, fetch: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """Makes the model call `fetch(name, parameter)` whenever it needs a weight."""
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        step = _Fetch(functools.partial(fetch, name))
        parametrize.register_parametrization(model.get_submodule(owner), leaf, step, unsafe=True)
    return model
