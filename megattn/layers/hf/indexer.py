"""Finds a module's indexer, in MiniMax's form or in DeepSeek's, and reads its settings and weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megattn.layers.hf.advice import KEEP_IT
from megattn.layers.hf.norms import form_of
from megattn.layers.selectors.indexer import LAYER_NORM_EPSILON
from megattn.layers.selectors.settings import Selector

# For each kind of selector, our names for the indexer's submodules and for its numbers.
_CHILDREN = {
    "indexer": {"q_proj": "linear_q", "k_proj": "linear_k", "q_norm": "q_norm", "k_norm": "k_norm"},
    "shared_indexer": {"wq_b": "linear_q", "wk": "linear_k", "weights_proj": "linear_weights", "k_norm": "k_norm"},
}
_NUMBERS = {
    "indexer": {"block_size": "block_size", "topk_blocks": "blocks", "local_blocks": "local_blocks"},
    "shared_indexer": {"index_topk": "blocks"},
}


def _kind(module: nn.Module) -> str | None:
    if not isinstance(indexer := getattr(module, "indexer", None), nn.Module):
        return None
    children = dict(indexer.named_children())
    fitting = (kind for kind, names in _CHILDREN.items() if names.keys() == children.keys())
    return next((kind for kind in fitting if all(type(getattr(indexer, x, None)) is int for x in _NUMBERS[kind])), None)


def indexer_names(module: nn.Module) -> dict[str, str]:
    """Returns the layer's name for each parameter of the module's indexer, if that has a known form."""
    if (kind := _kind(module)) is None:
        return {}
    names = {f"indexer.{theirs}.weight": f"indexer.{ours}.weight" for theirs, ours in _CHILDREN[kind].items()}
    return names | ({"indexer.k_norm.bias": "indexer.k_norm.bias"} if kind == "shared_indexer" else {})


def indexer_fields(module: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the indexer adds to `fields`."""
    if (kind := _kind(module)) is None:
        return {}
    indexer, hidden = module.indexer, fields["hidden_size"]
    own = {ours: getattr(indexer, theirs) for theirs, ours in _CHILDREN[kind].items()}
    if not all(isinstance(child, nn.Linear) for name, child in own.items() if name.startswith("linear")):
        raise ValueError(f"a projection of its indexer is no linear layer: {KEEP_IT}")
    size, found = own["linear_k"].out_features, dict[str, Any]()
    selector = {ours: getattr(indexer, theirs) for theirs, ours in _NUMBERS[kind].items()}
    if kind == "indexer":
        heads = fields.get("num_query_groups", 1)
        for name in ("q_norm", "k_norm"):
            form = form_of(own[name], f"indexer.{name}", size)
            found = {key: form.get(key) for key in ("layernorm_epsilon", "layernorm_zero_centered_gamma")}
            if any(value is None or fields.get(key, value) != value for key, value in found.items()):
                raise ValueError(f"its indexer.{name} differs from its other norms, as {form}: {KEEP_IT}")
            fields = fields | found
    else:
        heads, norm = own["linear_weights"].out_features, own["k_norm"]
        selector |= {"block_size": 1, "local_blocks": 0, "heads": heads}
        if type(norm) is not nn.LayerNorm or norm.eps != LAYER_NORM_EPSILON or norm.bias is None:
            raise ValueError(f"its indexer.k_norm is {norm}, and no LayerNorm with eps {LAYER_NORM_EPSILON}: {KEEP_IT}")
    wanted = {"linear_q": (heads * size, fields.get("q_lora_rank") or hidden), "linear_k": (size, hidden)}
    for name, shape in wanted.items():
        if (given := tuple(own[name].weight.shape)) != shape:
            raise ValueError(f"its indexer has a weight of {given}, where the layer's {name} has {shape}: {KEEP_IT}")
    return found | {"selector": Selector(kind, head_size=size, **selector)}  # type: ignore[arg-type]


def shrunk_selector(selector: Selector) -> Selector:
    """Returns settings under which even a short document has keys to leave out."""
    local = min(selector.local_blocks, 2)
    size = 1 if selector.kind == "shared_indexer" else 2
    return dataclasses.replace(selector, block_size=size, blocks=local + 4 // size, local_blocks=local)


def shrunk_numbers(selector: Selector | None) -> dict[str, int]:
    """Returns the attributes of the module's indexer that say what `shrunk_selector` does."""
    if selector is None:
        return {}
    return {theirs: getattr(shrunk_selector(selector), ours) for theirs, ours in _NUMBERS[selector.kind].items()}


class EarlierFirst(TorchFunctionMode):
    """Makes `topk` take the earlier of equal scores, as we do. torch leaves that open, and a ReLU gives many."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_stable_topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
