"""Finds out how a class of transformers can be trained, by running a stand-in for it on a few tokens.

The reference is the class with its own attention, on one document. Nothing here goes by the name of a family.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, masking_utils

from megattn.common.errors import InputError
from megattn.core.trees import path_positions
from megattn.integrations.transformers.classes import Settings, build, one_line
from megattn.integrations.transformers.config import mask_keys
from megattn.integrations.transformers.experts import is_experts
from megattn.swap.api import planned
from megattn.swap.family import Plan, parameters_of
from megattn.swap.layer import Layer
from megattn.swap.plan import apply_plan, find_sites
from megattn.swap.registered import Unknown
from megattn.swap.request import Request
from megattn.swap.segment_ids import context_in
from megattn.swap.stand_in import with_stand_in

_Result = TypeVar("_Result")
_IDS = ("segment_ids",), ("seq_idx",), ("segment_ids", "seq_idx")  # Some recurrent layers restart by seq_idx.
_LENGTH = 6  # of the document that is watched
_ROUNDING = 1e-3  # of the largest output, between runs of different shapes
_UNTOUCHED = 1e-5  # between runs in which the watched tokens meet the same arithmetic


class Calling(NamedTuple):
    """How a model is told of a row's documents."""

    first_position: int = 0
    ids: tuple[str, ...] = ("segment_ids",)  # the arguments that get the ids

    def arguments(self, model: nn.Module, tokens: Tensor, ids: Tensor, positions: Tensor) -> dict[str, Any]:
        names = parameters_of(model)
        own = {"position_ids": positions.long() + self.first_position, "use_cache": False}
        given = {"input_ids": tokens.long()} | dict.fromkeys(self.ids, ids)
        return given | {name: x for name, x in own.items() if name in names or "**" in names}


@contextlib.contextmanager
def documents_as_given() -> Iterator[None]:
    """Keeps transformers from looking for documents in the positions. On XLA it would wait for the device to answer."""
    find = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find


@dataclasses.dataclass
class Facts:
    name: str  # of the class
    head: str = ""  # the modules are given by their names
    plan: Plan = dataclasses.field(default_factory=dict)  # It swaps every layer, and overrides nothing.
    blocks: list[str] = dataclasses.field(default_factory=list)
    layers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # attention's keys, in order of call
    called: set[str] = dataclasses.field(default_factory=set)
    idle: list[str] = dataclasses.field(default_factory=list)  # the inner models that text never reaches
    experts: dict[str, float] = dataclasses.field(default_factory=dict)  # the share of them that a token chooses
    routers: dict[str, int | None] = dataclasses.field(default_factory=dict)  # the place of the logits in the output
    vocab_size: int = 0
    scale: float = 1.0  # The logits are softcap * tanh(scale * head / softcap).
    softcap: float | None = None
    calling: Calling = dataclasses.field(default_factory=Calling)
    leak: str | None = None  # why documents cannot share a row
    has_trees: bool = False
    varying: str | None = None  # a module whose shapes follow the data
    solvers: set[str] = dataclasses.field(default_factory=set)  # the modules that solve triangular systems
    limits: dict[int, str] = dataclasses.field(default_factory=dict)  # on a row's length, with their causes
    balancing_weight: float = 0.0


def facts_of(settings: Settings, reference: str | None) -> Facts:
    return _facts_of(json.dumps(settings), reference)


@functools.lru_cache(16)
def _facts_of(settings: str, reference: str | None) -> Facts:
    model = build(json.loads(settings), reference)
    facts, config = Facts(type(model).__name__), model.config.get_text_config()
    try:
        known = [site.name for site in find_sites(model) if not isinstance(site.family, Unknown)]
        facts.plan = planned(model, known or None, {})[2]
        with torch.random.fork_rng([]):
            with_stand_in(model, lambda _: None, functools.partial(_examine, facts))
    except Exception as error:  # The model's own code can fail in any way.
        cause = one_line(error) if isinstance(error, ValueError) else f"a trial run fails with {error!r}"
        cause = re.split(r"[:.] (?:[Ll]eave|use|name|call) ", cause)[0]  # The swap's advice is for a caller of its own.
        raise InputError(f"{facts.name} cannot be trained, since {cause}: name another model") from error
    if (
        not getattr(config, "rope_parameters", None)
        and (longest := getattr(config, "max_position_embeddings", 0) or 0) > 0
    ):
        facts.limits[longest - facts.calling.first_position] = "it has positions for no more"
    if getattr(config, "output_router_logits", False):
        facts.balancing_weight = getattr(config, "router_aux_loss_coef", 0.0)
    return facts


def swap(model: nn.Module, plan: Plan) -> list[Any]:
    """Swaps without the swap's own guard against leaks, which reads each call's ids back. Returns those it knows of."""
    apply_plan(model, find_sites(model), plan, trial=False)
    leaks: list[Any] = []
    for context in filter(None, map(context_in, model.modules())):
        leaks, context.leaks, context.unsupported = [*leaks, *context.leaks], [], []
    return leaks


def with_layers(settings: Settings, reference: str | None, work: Callable[[Any, Any], _Result]) -> _Result:
    """Returns `work(layers, run)`, for a swapped stand-in's attention modules by name and a call that runs them."""
    facts = facts_of(settings, reference)

    def on(model: Any) -> _Result:
        for name in facts.experts:
            model.get_submodule(name).forward = lambda hidden_states, *_, **__: hidden_states
        tokens = torch.full((1, 2), 3) % facts.vocab_size
        return work({name: model.get_submodule(name) for name in facts.layers}, lambda: model(tokens, use_cache=False))

    return with_stand_in(build(settings, reference), lambda model: swap(model, facts.plan) and None, on)  # type: ignore[arg-type]


def _examine(facts: Facts, model: Any) -> None:
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    x = torch.randn(2, head.in_features) if isinstance(head, nn.Linear) else None
    if x is None or not torch.allclose(head(x), nn.functional.linear(x, head.weight, head.bias), atol=1e-5):
        raise ValueError(f"its output head is a {type(head).__name__}, and a loss in chunks needs a plain linear one")
    facts.head, facts.vocab_size = names[head], head.out_features
    for module in filter(is_experts, names):
        module.forward = functools.partial(_cheap_experts, facts, names[module], len(module.down_proj))
    special = [x for name, x in model.config.get_text_config().to_dict().items() if "token_i" in name]
    tokens = torch.tensor([[x for x in range(3, 99) if x not in special][: 4 * _LENGTH]]) % facts.vocab_size
    document = tokens[:, :_LENGTH]

    run = functools.partial(_into_head, model, head)
    with _watching(model, facts):
        want = run(input_ids=document, use_cache=False)
    if not want.isfinite().all():
        raise ValueError("a trial run gives NaN")
    _fit_logits(facts, model, head, document)
    _find_routers(facts, model, document)

    for leak in swap(model, facts.plan):
        if leak.kind in ("length", "switch"):
            facts.limits[leak.harmless] = leak.cause
        elif leak.kind == "count":
            facts.leak = leak.cause
    for name in facts.plan:
        vars(model.get_submodule(name))["_megattn"] = _Noting({"backend": "reference"}, facts=facts, name=name)
    with documents_as_given():
        _find_calling(facts, model, run, tokens, want)
    if not facts.layers:
        raise ValueError("none of its layers calls an attention that megattn can compute")

    # In training mode, the attention modules ask for their dropout.
    for name in facts.layers:
        model.get_submodule(name).training = True
    run(input_ids=document, use_cache=False)
    for keys in facts.layers.values():
        keys["hidden_size"] = head.in_features
    lists = [name for module, name in names.items() if isinstance(module, nn.ModuleList)]
    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    stacks = [name for name in outermost if any(layer.startswith(f"{name}.") for layer in facts.layers)]
    facts.blocks = [name for name in names.values() if name.rpartition(".")[0] in stacks and name in facts.called]
    inner = [name for module, name in names.items() if isinstance(module, PreTrainedModel) and name]
    facts.idle = [name for name in inner if not any(each.startswith(f"{name}.") for each in facts.called)]


def _cheap_experts(
    facts: Facts, name: str, count: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Like the experts, this treats each token on its own."""
    facts.experts[name] = top_k_index.shape[1] / count
    return hidden_states.roll(1, 1) * (top_k_weights * top_k_index.cos()).sum(1, keepdim=True)


def _into_head(model: nn.Module, head: nn.Module, **arguments: Any) -> Tensor:
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())):
        model(**arguments)
    if len(seen) != 1 or seen[0].shape[:-1] != arguments["input_ids"].shape:
        raise ValueError("it does not call its output head once, on one vector for each token")
    return seen[0]


@contextlib.contextmanager
def _watching(model: nn.Module, facts: Facts) -> Iterator[None]:
    """Notes which modules run, and which of them do what XLA would not compile once and for all."""
    running: list[str] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(func, "__name__", "")
            if name in ("nonzero", "tolist", "unique", "masked_select") or (name == "where" and len(args) == 1):
                facts.varying = facts.varying or (
                    running[-1] if any(map(str.isdecimal, running[-1].split("."))) else None
                )
            if func is torch.linalg.solve_triangular:
                facts.solvers.add(running[-1])
            return func(*args, **kwargs or {})

    def enter(name: str, *_: Any) -> None:
        running.append(name)
        facts.called.add(name)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks, Watch():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


def _fit_logits(facts: Facts, model: nn.Module, head: nn.Module, document: Tensor) -> None:
    """Feeds known values to whatever follows the head."""
    given = torch.linspace(-60, 60, _LENGTH * facts.vocab_size).view(1, _LENGTH, -1)
    given[0, 0, :2] = torch.tensor([2.0**-12, 2.0**40])
    with head.register_forward_hook(lambda *_: given.clone()):
        got = model(input_ids=document, use_cache=False).logits
    facts.scale, top = float(f"{got[0, 0, 0] * 2**12:.7g}"), float(got[0, 0, 1])
    facts.softcap = None if math.isclose(top, facts.scale * 2**40, rel_tol=1e-4) else top
    if got.shape != given.shape or not torch.allclose(got, after_head(given, facts), rtol=1e-5, atol=1e-5):
        raise ValueError("it does more to its logits than to scale and cap them, which a loss in chunks cannot follow")


def after_head(x: Tensor, facts: Facts) -> Tensor:
    x = x if facts.scale == 1 else x * facts.scale
    return x if facts.softcap is None else facts.softcap * torch.tanh(x / facts.softcap)


def _find_routers(facts: Facts, model: Any, document: Tensor) -> None:
    """The routers are the modules whose results the model returns as `router_logits`."""
    made: list[tuple[str, int | None, Any]] = []

    def note(name: str, _: Any, __: Any, out: Any) -> None:
        made.extend((name, place, x) for place, x in (enumerate(out) if isinstance(out, tuple) else [(None, out)]))

    with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):  # A class need not know the argument.
        for name, module in model.named_modules() if facts.experts else ():
            hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        logits = (
            model(input_ids=document, use_cache=False, output_router_logits=True).router_logits if facts.experts else ()
        )
        if [x.shape[-1] for x in logits] == [len(model.get_submodule(name).down_proj) for name in facts.experts]:
            facts.routers = dict([next((name, place) for name, place, x in made if x is each) for each in logits])


def _find_calling(facts: Facts, model: Any, run: Any, tokens: Tensor, want: Tensor) -> None:
    """Looks for a call in which the document gives what it gives alone, whatever the tokens around it are."""
    parts = document, before, after, _ = tokens.split(_LENGTH, 1)

    def outputs(calling: Calling, row: list[Tensor], ids: list[int], parents: Tensor | None = None) -> Tensor:
        segments = torch.tensor(ids, dtype=torch.int32).repeat_interleave(torch.tensor([x.shape[1] for x in row]))[None]
        positions = torch.where(segments < 0, 0, path_positions(segments, parents))
        tree = {} if parents is None else {"segment_parents": parents}
        return run(**calling.arguments(model, torch.cat(row, 1), segments, positions), **tree)  # type: ignore[no-any-return]

    def is_near(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
        return bool((got - wanted).abs().max() <= tolerance * want.abs().max())

    paddings = {x.padding_idx + 1 for x in model.modules() if isinstance(getattr(x, "padding_idx", None), int)}
    for first in sorted({0, *paddings}):
        alone = outputs(Calling(first), [document, after], [0, -1])
        if is_near(alone[:, :_LENGTH], want, _ROUNDING):
            facts.calling = Calling(first)
            break
    else:
        raise ValueError("with megattn's attention and padding after a document, it gives other outputs than alone")
    changed = outputs(facts.calling, [document[:, :-2], before[:, :2], parts[3]], [0, 0, -1])
    if not is_near(changed[:, : _LENGTH - 2], alone[:, : _LENGTH - 2], _UNTOUCHED):
        raise ValueError("its tokens see the ones that they must predict")

    watched = slice(_LENGTH - 1, 2 * _LENGTH - 1)
    for calling in () if facts.leak else [facts.calling._replace(ids=names) for names in _IDS]:
        with contextlib.suppress(Exception):  # A class need not know the argument.
            one, other = (outputs(calling, [x[:, 1:], document, after], [0, 1, -1]) for x in (before, parts[3]))
            if is_near(one[:, watched], want, _ROUNDING) and is_near(one[:, watched], other[:, watched], _UNTOUCHED):
                facts.calling = calling
                break
    else:
        facts.leak = facts.leak or "one of its layers carries a state or a count from token to token"
        return
    with contextlib.suppress(Exception):
        tree = outputs(facts.calling, [document[:, :3], before, document[:, 3:]], [0, 1, 2], torch.tensor([[-1, 0, 0]]))
        facts.has_trees = is_near(tree[:, -3:], want[:, 3:], _ROUNDING)


@dataclasses.dataclass(eq=False, kw_only=True)
class _Noting(Layer):
    """Describes the calls that it gets without ids or padding, in the keys of `model.attention`."""

    facts: Facts
    name: str

    def results(self, request: Request, training: bool) -> list[Tensor]:
        (_, heads, _, size), (_, groups, _, value_size) = request.q.shape, request.v.shape
        keys: dict[str, Any] = {"num_attention_heads": heads, "num_query_groups": groups, "kv_channels": size}
        if value_size != size and groups == heads:
            keys |= {"kv_channels": None, "multi_latent_attention": True, "v_head_dim": value_size}
            keys |= {"qk_head_dim": size // 2, "qk_pos_emb_head_dim": size - size // 2}
        keys |= {"rotary_percent": 0.0, "softmax_scale": None if request.scale is None else float(request.scale)}
        keys |= {"softcap": request.softcap, "learnable_sinks": request.sinks is not None}
        keys |= {} if request.mask is None else mask_keys(request.mask) or {}
        self.facts.layers[self.name] = keys | {"attention_dropout": float(request.dropout or 0)}
        return super().results(request, False)
