"""Finds the parts of a model, other than its swapped attention, through which packed documents affect each other.

`_positions` parts the documents where that is possible. Any other crossing makes megattn refuse a packed call.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from megattn.layers.positions import positions_from_segments
from megattn.swap import _anatomy, _documents

_MIXES = re.compile(r"Mamba|Recurrent|DeltaNet|LinearAttention|ShortConv|Hyena|N[Gg]ram|Engram|TokenShift")
_CACHE = {"cache", "past_key_values", "cache_params"}
_ABSOLUTE = re.compile(r"^(wpe|pe)$|(^|_)pos(ition|itional)?s?(_|$|emb|enc)")
_RELATIVE = re.compile(r"rel|rot|rope|bias|freq|alibi", re.IGNORECASE)


@dataclass(frozen=True)
class Crossing:
    """One way in which a model lets documents affect each other.

    Attributes:
        kind: "state" carries the contents of earlier tokens along, and so does "unswapped" unless a dense mask parts
            them. "count" counts tokens from the start of the row, and so does "positions" unless the call has
            position_ids. "length" depends on the longest document, and "switch" on whether that exceeds `harmless`.
        cause: The part of the model, and what it does.
        harmless: The most tokens that a row can have without any effect.
        token: The id of a token without which a row has no such effect.
    """

    kind: Literal["state", "unswapped", "count", "positions", "length", "switch"]
    cause: str
    harmless: int = 0
    token: int | None = None


def find(model: nn.Module, hearing: Sequence[nn.Module], deaf: Mapping[str, nn.Module]) -> list[Crossing]:
    """Returns the crossings among the model's own modules, whose attention modules are in `hearing` and `deaf`."""
    modules, pretrained = dict(_anatomy.own_modules(model)), _anatomy.is_pretrained(model)
    own = set(modules.values())
    if own.isdisjoint(hearing) or (pretrained and not _anatomy.reads_text(model)):
        return []
    parameters, attention = _anatomy.parameters_of(model), {*hearing, *deaf.values()}
    found = [
        Crossing("unswapped" if _anatomy.calls_the_interface(module) else "state", f"{name} is not swapped")
        for name, module in deaf.items()
        if module in own
    ]
    if "segment_ids" in parameters:  # The model's own code is given the documents, and so answers for them.
        return found
    stacks = [name for name, x in modules.items() if isinstance(x, nn.ModuleList) and attention & set(x.modules())]
    for name, module in modules.items():
        # Beside its stack of layers, a transformers model may have convolutions that serve only images or sound.
        in_stack = not pretrained or any(_anatomy.inside(name, stack) for stack in stacks)
        is_block = name.rpartition(".")[0] in stacks
        if attention.isdisjoint(module.modules()) and _mixes_tokens(module, in_stack, pretrained and not is_block):
            found.append(Crossing("state", f"{name} ({type(module).__name__}) carries state from token to token"))
        if type(capacity := getattr(module, "expert_capacity", None)) is int:
            found.append(Crossing("count", f"{name} shares its experts' capacity among a row's tokens", capacity))
        if getattr(module, "trigram_input", False):
            found.append(Crossing("state", f"{name} joins each token with its neighbours"))
        if getattr(module, "token_dropout", False) is True and hasattr(module, "mask_token_id"):
            token: Any = module.mask_token_id
            found.append(Crossing("count", f"token_dropout scales {name} by the row's masked tokens", token=token))
    for name, table in position_tables(model, hearing).items():
        if any("pos" in parameter for parameter in parameters):
            found += [Crossing("positions", f"{name} counts positions from the start of the row")] * pretrained
        elif pretrained or type(table) is not nn.Embedding:
            found.append(Crossing("count", f"{name} counts positions from the start of the row"))
    if pretrained:
        found += _of_rope(model.config, getattr(model.config, "rope_parameters", None))
    # Crossings that differ only in their cause refuse the same calls, so the first of them is enough.
    return list({(x.kind, x.harmless, x.token): x for x in reversed(found)}.values())[::-1]


def _mixes_tokens(module: nn.Module, in_stack: bool, cache_tells: bool) -> bool:
    """A part that is not attention needs the cache only if its result depends on earlier tokens."""
    if _MIXES.search(type(module).__name__) and next(module.parameters(), None) is not None:
        return True
    slides = isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1
    recurs = isinstance(module, nn.RNNBase | nn.RNNCellBase)
    return in_stack and (slides or recurs or (cache_tells and not _CACHE.isdisjoint(_anatomy.parameters_of(module))))


def position_tables(model: nn.Module, attention: Sequence[nn.Module]) -> dict[str, nn.Module | Tensor]:
    """Returns the model's own learned or sinusoidal embeddings of absolute positions, by name."""
    within = {part for module in attention for part in module.modules()}
    tables: dict[str, nn.Module | Tensor] = {}
    for prefix, module in _anatomy.own_modules(model):
        if module in within or re.search("vis|image|patch|audio", prefix) or prefix.rpartition(".")[0] in tables:
            continue
        parts: list[Any] = [*module.named_children(), *module.named_parameters(recurse=False)]
        parts += [(name, x) for name, x in module.named_buffers(recurse=False) if x.is_floating_point()]
        for name, part in parts:
            described = f"{prefix.rpartition('.')[2]} {name} {type(part).__name__}"
            if _ABSOLUTE.search(name) and not _RELATIVE.search(described) and _holds_table(part):
                tables.setdefault(f"{prefix}.{name}" if prefix else name, part)
    return {name: part for name, part in tables.items() if name.rpartition(".")[0] not in tables}


def _holds_table(part: nn.Module | Tensor) -> bool:
    if isinstance(part, Tensor):
        return part.dim() > 1
    held = [*part.named_parameters(), *part.named_buffers()]
    return "Sinusoid" in type(part).__name__ or any(x.dim() > 1 and not _RELATIVE.search(name) for name, x in held)


def _of_rope(config: Any, rope: Any) -> list[Crossing]:
    """RoPE depends only on distances, except in these variants. Each type of layer may have settings of its own."""
    if not isinstance(rope, Mapping):
        return []
    found = [crossing for each in rope.values() for crossing in _of_rope(config, each)]
    kind, original = str(rope.get("rope_type")), rope.get("original_max_position_embeddings", 0)
    if rope.get("llama_4_scaling_beta"):
        found.append(Crossing("positions", "llama_4_scaling_beta scales each query by its position", original))
    if "dynamic" in kind or kind == "longrope":
        limit = original if kind == "longrope" else config.max_position_embeddings
        cause = f"rope_type {kind!r} takes its frequencies from the longest document, once that is over {limit} tokens"
        found.append(Crossing("switch" if kind == "longrope" else "length", cause, limit))
    return found


def refuse_packed(
    crossings: Sequence[Crossing], ids: Tensor, real: Tensor | None, given: Mapping[str, Any], length: int
) -> None:
    """Raises an error if the documents in `ids` [B, S] would affect each other. `length` includes cached tokens."""
    for crossing in crossings:
        if crossing.kind == "positions" and given.get("position_ids") is not None:
            continue
        # A negative segment id is padding to attention, but a layer with a state takes that token in like any other.
        counted = real
        if crossing.kind not in ("state", "unswapped") and given.get("segment_ids") is not None:
            counted = ids >= 0 if real is None else real & (ids >= 0)
        wrong = _documents.packed_rows(ids, counted)
        if crossing.kind in ("length", "switch"):
            wrong = wrong & _lengths_differ(crossing, ids, counted, given.get("position_ids") is not None, length)
        elif crossing.harmless:
            wrong = wrong & (torch.full_like(ids[:, 0], length, dtype=torch.long) > crossing.harmless)
        if crossing.token is not None:
            wrong = wrong & ((given["input_ids"] == crossing.token).any(1) if "input_ids" in given else False)
        fix = "give each document a row of its own, with any padding in attention_mask"
        if crossing.kind == "positions":
            fix = "pass position_ids that restart with each document, or call megattn.swap_attention(model) first"
        _documents.refuse_if(wrong, f"this call packs documents, which would not stay apart: {crossing.cause}; {fix}")


def _lengths_differ(crossing: Crossing, ids: Tensor, real: Tensor | None, restarts: bool, length: int) -> Tensor:
    """Returns the rows with a document that would get other RoPE frequencies if it ran alone."""
    ids = ids if real is None else torch.where(real, ids, -1)
    sizes = positions_from_segments(ids) + positions_from_segments(ids.flip(1)).flip(1) + 1
    longest = torch.where(ids >= 0, sizes, 0).amax() if restarts else torch.full_like(sizes[0, 0], length)
    shorter = sizes <= crossing.harmless if crossing.kind == "switch" else sizes < longest
    return (shorter & (ids >= 0)).any(1) & (longest > crossing.harmless)
