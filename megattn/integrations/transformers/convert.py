"""Turns an attention module into a SparseSelfAttention, by running each guess at its settings beside a copy of it.

The copy has random weights, because real ones can hide a difference: a new norm's are all equal, and a bias is 0.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megattn.integrations.transformers.guesses import (
    INTERVAL,
    SCALE,
    SOFTCAP,
    TEMPERATURE,
    Guess,
    changed,
    dropout_fields,
    guesses,
    number,
    numbers_that_matter,
    rope_mappings,
)
from megattn.integrations.transformers.host import FAR, Arguments, Host, eager_copy
from megattn.integrations.transformers.parts import KEEP_IT, EarlierFirst, Parts, shrunk_numbers, shrunk_selector
from megattn.layers.config import AttentionConfig
from megattn.layers.self_attention import SparseSelfAttention
from megattn.layers.sharing import SharedKV, hand_on

Layer = TypeVar("Layer", bound=nn.Module)
_TOKENS = 12
_TOLERANCE = 2e-4  # of the largest output
# A short input would reach neither a real softcap nor a real interval. So both sides get these in their place.
_SOFTCAP, _INTERVAL = 2.0, 3


def convert(module: nn.Module, make: Callable[[AttentionConfig], Layer], changes: Mapping[str, Any]) -> Layer:
    """Returns the layer that `make` builds from the module's settings and the changes, with the module's weights."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an attention module, such as model.model.layers[0].self_attn, got {module!r}")
    if overrides := set(getattr(vars(module).get("_megattn"), "overrides", ())) - {"backend", "sharding", "tiling"}:
        raise ValueError(
            f"this module is swapped, with the override {', '.join(sorted(overrides))}: call megattn.swap.restore on "
            "its model, and pass the same as fields of the layer"
        )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        try:
            with torch.autocast("cpu", enabled=False):
                parts = Parts(module)
                guess = proven_guess(module, parts)
        except ValueError as error:
            raise ValueError(f"{type(module).__name__} cannot become a SparseSelfAttention: {error}") from error
        layer = make(dataclasses.replace(guess.config, **changes))
        with torch.enable_grad():  # A joined weight then needs a gradient if its pieces do.
            weights = parts.weights(module, guess.arrangement)
        _load(layer, weights, changes)
    return layer.to(weights["linear_proj.weight"].device).train(module.training)


def _load(layer: nn.Module, weights: Mapping[str, Tensor], changes: Mapping[str, Any]) -> None:
    """A parameter that one of the changes added keeps its first value."""
    own, dtype = dict(layer.named_parameters()), weights["linear_proj.weight"].dtype
    for name, weight in weights.items():
        if name not in own or own[name].shape != weight.shape:
            raise ValueError(f"the changes {dict(changes)} leave no place for the module's {name}: remove the cause")
    for name, old in own.items():
        source = weights.get(name, old)
        new = source.detach().to(old.device, source.dtype if name in weights else dtype, copy=True).contiguous()
        if isinstance(old, DTensor) and name in weights:
            new = distribute_tensor(new, old.device_mesh, old.placements)
        owner, _, leaf = name.rpartition(".")
        setattr(layer.get_submodule(owner), leaf, nn.Parameter(new, source.requires_grad))


class _Case(NamedTuple):
    description: str
    hidden: Tensor
    positions: Tensor
    arguments: Arguments
    tolerance: float
    shared: SharedKV | None = None

    @property
    def has_gaps(self) -> bool:
        return int(self.positions[-1]) >= len(self.positions)


def proven_guess(module: nn.Module, parts: Parts) -> Guess:
    """Returns the module's settings, or raises a ValueError that says what cannot be matched."""
    cases = list(_cases(module, Host(module), parts.fields["hidden_size"]))
    if parts.fields.get("shares_kv"):
        cases = [_with_shared_keys(case, parts.fields) for case in cases]
    stand_in, first = _copy(module), cases[0]
    run = functools.partial(_run, stand_in, first)
    real = {name: x.clone() for name, x in stand_in.state_dict().items()}
    _randomize(stand_in)
    few = shrunk_numbers(parts.fields.get("selector"))
    with changed(stand_in, few):
        wanted = [_shrunk_run(stand_in, case) for case in cases]
    known = parts.fields | first.arguments.mask_fields()
    with changed(stand_in, few):
        known |= dropout_fields(stand_in, run)
        active, limits = numbers_that_matter(stand_in, run)
    if limits := {name: x for name, x in limits.items() if name not in (*SOFTCAP, INTERVAL, *few)}:
        raise ValueError(f"the layer has no setting for its {_listed(limits)}: {KEEP_IT}")

    weights = functools.cache(functools.partial(parts.weights, stand_in))
    closest = (0, math.inf)  # minus the number of cases that passed, and the error in the next one
    for guess in guesses(module, parts, known):
        for index, case in enumerate(cases):
            error = _error(_shrunk(guess.config, case), weights(guess.arrangement), case, wanted[index])
            if not error <= case.tolerance:
                closest = min(closest, (-index, error))
                break
        else:
            stand_in.load_state_dict(real)
            error = _error(guess.config, parts.weights(stand_in, guess.arrangement), first, run())
            if not error <= first.tolerance:
                raise ValueError(f"with its own weights, the outputs differ by {error:.1e} of the largest: {KEEP_IT}")
            return guess
    suspects = parts.others + [
        _listed({name: x}) for name, x in active.items() if isinstance(x, float) and name not in SCALE + SOFTCAP
    ]
    if closest[0] or not suspects:
        suspects += [f"rope_parameters {dict(mapping)}" for mapping in rope_mappings(module) if mapping]
    raise ValueError(
        f"{cases[-closest[0]].description}, the closest settings differ from it by {closest[1]:.1e} of the largest "
        f"output. The cause may be its {', '.join(suspects)}{' or its ' * bool(suspects)}own code: "
        f"{KEEP_IT}"
    )


def _cases(module: nn.Module, host: Host, width: int) -> Iterator[_Case]:
    """Yields the shortest first, because transformers' dynamic RoPE remembers the longest that it has seen."""
    hidden = torch.randn(1, _TOKENS, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    longest = int(number(module, "max_position_embeddings") or FAR)
    positions = torch.arange(min(_TOKENS, longest))
    hidden, arguments = hidden[:, : len(positions)], host.arguments(positions)
    yield _Case("on a short document", hidden, positions, arguments, _TOLERANCE)
    yield _Case("on large inputs", hidden * 8, positions, arguments, 5 * _TOLERANCE)
    lengths = {longest, min(longest, 2048)}
    for mapping in rope_mappings(module):
        if original := mapping.get("original_max_position_embeddings"):
            lengths |= {original, original + 1}
        if mapping.get("rope_type") == "dynamic":
            lengths.add(3 * longest)
    for length in sorted({min(length, FAR) for length in lengths if length > _TOKENS}):
        spread = positions + (length - len(positions)) * (positions // 2) // (positions[-1] // 2 or 1)
        try:
            arguments = host.arguments(spread)
        except Exception as error:
            raise ValueError(f"its model fails at position {length - 1} ({error}): {KEEP_IT}") from error
        # In float32, the rounding error of an angle grows with the position.
        yield _Case(f"at positions up to {length - 1}", hidden, spread, arguments, _TOLERANCE + 2e-8 * length)


def _with_shared_keys(case: _Case, fields: Mapping[str, Any]) -> _Case:
    """Makes up the keys and values of an earlier layer, for both sides."""
    shape = (2, *case.hidden.shape[:2], fields["num_query_groups"], fields["kv_channels"])
    key, value = torch.randn(shape, generator=torch.Generator().manual_seed(2), dtype=torch.float32)
    hand_on(shared := SharedKV(), key, value, case.hidden)
    theirs: Any = {"shared_kv_states": collections.defaultdict(lambda: (key.transpose(1, 2), value.transpose(1, 2)))}
    return case._replace(arguments=case.arguments._replace(kwargs=case.arguments.kwargs | theirs), shared=shared)


def _copy(module: Any) -> nn.Module:
    memo: dict[int, Any] = {id(module.config): eager_copy(module.config)}
    for x in module.parameters():
        memo[id(x)] = nn.Parameter(x.detach().cpu().to(torch.float32, copy=True), requires_grad=False)
    return copy.deepcopy(module, memo).cpu().eval()  # type: ignore[no-any-return]


def _randomize(module: nn.Module) -> None:
    generator = torch.Generator().manual_seed(1)
    for name, x in module.named_parameters():
        if x.dim() == 2:
            is_transposed = not isinstance(module.get_submodule(name.rpartition(".")[0]), nn.Linear)
            x.normal_(0, 1.2 * x.shape[0 if is_transposed else 1] ** -0.5, generator=generator)
        else:
            x.normal_(0 if name.endswith("bias") else 0.8, 0.4, generator=generator)


def _run(module: nn.Module, case: _Case) -> Tensor:
    try:
        with EarlierFirst():
            out = case.arguments.run(module, case.hidden.clone())
    except Exception as error:
        raise ValueError(f"it does not run apart from its model ({error!r}): {KEEP_IT}") from error
    if out.shape != case.hidden.shape or not out.isfinite().all():
        raise ValueError(
            f"{case.description} its output is not finite, or is not of the input's shape. So a weight is not finite, "
            f"or it needs more from its model than hidden states, positions and a mask: {KEEP_IT}"
        )
    return out


def _shrunk_run(module: nn.Module, case: _Case) -> Tensor:
    values = dict.fromkeys(SOFTCAP, _SOFTCAP)
    if number(module, TEMPERATURE) and number(module, INTERVAL):
        values |= {TEMPERATURE: 0} if case.has_gaps else {INTERVAL: _INTERVAL}
    with changed(module, {name: value for name, value in values.items() if number(module, name)}):
        return _run(module, case)


def _shrunk(config: AttentionConfig, case: _Case) -> AttentionConfig:
    """Returns the config with the changes of `_shrunk_run`. Where positions jump, the module still counts indices."""
    changes: dict[str, Any] = {"softcap": config.softcap and _SOFTCAP}
    if config.selector is not None:
        changes["selector"] = shrunk_selector(config.selector)
    if config.query_temperature_offset:
        changes |= {"query_temperature": 0.0} if case.has_gaps else {"query_temperature_interval": _INTERVAL}
    if config.rope_scaling is None:  # This scales nothing, and rounds the frequencies as transformers does.
        changes["rope_scaling"] = {"rope_type": "linear", "factor": 1.0}
    return dataclasses.replace(config, **changes)


def _error(config: AttentionConfig, weights: Mapping[str, Tensor], case: _Case, wanted: Tensor) -> float:
    with torch.device("meta"):
        layer = SparseSelfAttention(dataclasses.replace(config, backend="reference")).eval()
    layer.load_state_dict({name: x.detach() for name, x in weights.items()}, assign=True)
    difference = layer(case.hidden, position_ids=case.positions[None], shared_kv=case.shared) - wanted
    return float(difference.abs().max() / wanted.abs().max().clamp(min=1e-30))


def _listed(values: Mapping[str, Any]) -> str:
    return " and ".join(f"{name} of {value}" for name, value in values.items())
