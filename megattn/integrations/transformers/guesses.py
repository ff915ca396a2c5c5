"""Lists the settings that a module might have, and finds which of its numbers matter by changing them in a copy."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megattn.integrations.transformers.parts import KEEP_IT, Arrangement, Parts, attribute
from megattn.layers.config import AttentionConfig
from megattn.layers.rope_scaling import KINDS

SOFTCAP = ("attn_logit_softcapping", "attention_logit_softcapping", "softcap")
SCALE = ("scaling", "scale", "softmax_scale")
TEMPERATURE, INTERVAL = "attn_scale", "floor_scale"  # Llama 4's, which count a token's index and not its position
Fields = dict[str, Any]
Run = Callable[[], Tensor]


class Guess(NamedTuple):
    config: AttentionConfig
    arrangement: Arrangement


def guesses(module: nn.Module, parts: Parts, known: Fields) -> Iterator[Guess]:
    """Yields the likeliest first. `known` holds the fields that need no guess."""
    base = AttentionConfig(**known, rotary_percent=0)
    options = [list(_ropes(module, base)), _scales(module, base), _softcaps(module), _temperatures(module)]
    if (base.qk_layernorm or base.qk_l2_norm) and not base.multi_latent_attention:
        options.append([{}, {"qk_norm_after_rope": True}])
    if base.qk_l2_norm:
        options.append([{}, {"qk_norm_across_heads": True}])
    # Guesses are sorted by how many of their choices are not the first.
    for choice in sorted(itertools.product(*map(enumerate, options)), key=lambda c: sum(rank > 0 for rank, _ in c)):
        fields = known | {name: value for _, option in choice for name, value in option.items()}
        with contextlib.suppress(ValueError):
            config = AttentionConfig(**fields)
            yield from (Guess(config, arrangement) for arrangement in parts.arrangements)


def number(module: nn.Module, *names: str) -> float | None:
    """Returns the first of these attributes that the module, or else its config, has as a number."""
    values = (attribute(owner, name) for owner in (module, module.config) for name in names)
    return next((value for value in values if type(value) in (int, float)), None)


def rope_mappings(module: Any) -> list[Mapping[str, Any]]:
    """Returns the config's rope_parameters. If each type of layer has its own, the module's type comes first."""
    given = attribute(module.config, "rope_parameters") or {}
    if not any(isinstance(value, Mapping) for value in given.values()):
        return [given]
    own = _of_layer(module, "layer_types")
    return [given[kind] for kind in sorted(given, key=lambda kind: kind != own) if isinstance(given[kind], Mapping)]


def _of_layer(module: Any, name: str) -> Any:
    values, index = attribute(module.config, name), getattr(module, "layer_idx", -1)
    return values[index] if isinstance(values, list | tuple) and index in range(len(values)) else None


def _ropes(module: Any, base: AttentionConfig) -> Iterator[Fields]:
    for mapping in rope_mappings(module):
        kind = mapping.get("rope_type", mapping.get("type", "default"))
        if kind not in KINDS:
            continue
        keys = [key for key in sum(KINDS[kind], ()) if key in mapping]
        scaling = {"rope_type": kind} | {key: mapping[key] for key in keys}
        if kind in ("yarn", "longrope", "dynamic"):
            scaling["max_position_embeddings"] = number(module, "max_position_embeddings")
        thetas = [_of_layer(module, "layer_rope_theta"), mapping.get("rope_theta", 10000.0)]
        channels = number(module, "rotary_dim", "rotary_ndims")
        shares = [mapping.get("partial_rotary_factor"), 1.0, channels and channels / base.head_size]
        pairings = [False] if base.multi_latent_attention else [False, True]
        for theta, share, pairing in itertools.product(_distinct(thetas), _distinct(shares), pairings):
            yield {
                "rope_scaling": scaling,
                "rotary_base": theta,
                "rotary_percent": share,
                "rotary_interleaved": pairing,
            }
    yield {"rotary_percent": 0.0}


def _scales(module: nn.Module, base: AttentionConfig) -> list[Fields]:
    """Latent attention's default scale depends on its RoPE, so there the module's own is always stated."""
    default = base.head_size**-0.5
    scales = _distinct([number(module, *SCALE), default, 1.0])
    return [
        {} if scale == default and not base.multi_latent_attention else {"softmax_scale": scale} for scale in scales
    ]


def _softcaps(module: nn.Module) -> list[Fields]:
    return [{"softcap": cap}, {}] if (cap := number(module, *SOFTCAP)) else [{}]


def _temperatures(module: nn.Module) -> list[Fields]:
    found = [(number(module, TEMPERATURE), number(module, INTERVAL), 1)]
    for mapping in rope_mappings(module):
        found.append((mapping.get("llama_4_scaling_beta"), mapping.get("original_max_position_embeddings"), 0))
    names = ("query_temperature", "query_temperature_interval", "query_temperature_offset")
    return [{}] + [dict(zip(names, (x, int(every), offset), strict=True)) for x, every, offset in found if x and every]


def _distinct(values: list[Any]) -> list[Any]:
    return [value for value in dict.fromkeys(values) if value]


@contextlib.contextmanager
def changed(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Changes those of the attributes that the module, its indexer or its config has set."""
    owners = (module, *_indexers(module), module.config)
    old = [(owner, name, x) for owner in owners for name in values if (x := vars(owner).get(name)) is not None]
    for owner, name, value in old:
        vars(owner)[name] = type(value)(values[name])
    try:
        yield
    finally:
        for owner, name, value in old:
            vars(owner)[name] = value


def numbers_that_matter(module: Any, run: Run) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the numbers that shape this output, and the limits that it does not reach.

    A limit, such as a clip or a number of keys to select, changes the output when it shrinks but not when it grows.
    """
    spy, owners = _Spy(module.config), [module, *(x for x in _indexers(module) if hasattr(x, "config"))]
    try:
        for owner in owners:
            owner.config = spy
        before = run()
    finally:
        for owner in owners:
            owner.config = spy.config

    def matters(name: str, value: float) -> bool:
        with changed(module, {name: value}):
            return not torch.allclose(run(), before, rtol=0, atol=1e-5 * before.abs().max().item())

    active, limits = {}, {}
    held = {name: value for owner in (*_indexers(module), module) for name, value in vars(owner).items()}
    for name, value in (spy.read | held).items():
        if type(value) not in (int, float) or value <= 0:
            continue
        with contextlib.suppress(ValueError):  # The module no longer runs, so this was a size.
            if matters(name, value * 2):
                active[name] = value
            elif matters(name, 2 if isinstance(value, int) else min(value / 2, 0.5)):
                limits[name] = value
    return active, limits


def _indexers(module: Any) -> list[Any]:
    return [child for name, child in module.named_children() if name == "indexer"]


class _Spy:
    def __init__(self, config: Any) -> None:
        self.config, self.read = config, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return self.read.setdefault(name, getattr(self.config, name))


def dropout_fields(module: Any, run: Run) -> dict[str, float]:
    """Returns the rates that the module uses in training, and checks that training changes nothing else."""
    expected = run()
    try:
        module.train()
        with _DropoutLog() as log:
            out = run()
    finally:
        module.eval()
    rates = {"attention_dropout" if x.dim() == 4 else "output_dropout": rate for x, rate in log.calls}
    is_known = all(x.shape[-2:] == (out.shape[1],) * 2 if x.dim() == 4 else torch.equal(x, out) for x, _ in log.calls)
    if not is_known or len(rates) < len(log.calls) or not torch.equal(out, expected):
        raise ValueError(f"in training it does more than drop attention weights and outputs: {KEEP_IT}")
    return rates


class _DropoutLog(TorchFunctionMode):
    """Notes each dropout, and leaves it out."""

    def __init__(self) -> None:
        self.calls: list[tuple[Tensor, float]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.dropout:
            return func(*args, **kwargs or {})
        if kwargs["training"] and kwargs["p"]:
            self.calls.append((args[0], kwargs["p"]))
        return args[0]
