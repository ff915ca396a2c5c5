"""Finds an attention module's projections, norms and indexer, and puts their weights in Megatron's order."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from megattn.layers.heads import fuse_rows, split_rows
from megattn.layers.selectors.indexer import LAYER_NORM_EPSILON
from megattn.layers.selectors.settings import Selector

KEEP_IT = "keep the module, and give it our kernel with megattn.swap_attention"
# For each kind of selector, our names for the indexer's submodules and for its numbers.
_CHILDREN = {
    "indexer": {"q_proj": "linear_q", "k_proj": "linear_k", "q_norm": "q_norm", "k_norm": "k_norm"},
    "shared_indexer": {"wq_b": "linear_q", "wk": "linear_k", "weights_proj": "linear_weights", "k_norm": "k_norm"},
}
_NUMBERS = {
    "indexer": {"block_size": "block_size", "topk_blocks": "blocks", "local_blocks": "local_blocks"},
    "shared_indexer": {"index_topk": "blocks"},
}
_PROJECTIONS = {
    "query": ("q_proj", "q_gate_proj"),
    "key": ("k_proj",),
    "value": ("v_proj",),
    "fused": ("qkv_proj", "c_attn", "query_key_value", "Wqkv"),
    "gate": ("gate_proj", "g_proj"),
    "output": ("o_proj", "out_proj", "dense", "c_proj", "Wo"),
    "query_down": ("q_a_proj",),
    "query_up": ("q_b_proj",),
    "latent_down": ("kv_a_proj_with_mqa",),
    "latent_up": ("kv_b_proj",),
}
_NORMS = {
    "q_layernorm": ("q_norm", "q_layernorm", "query_layernorm", "q_a_layernorm", "qk_norm"),
    "k_layernorm": ("k_norm", "k_layernorm", "key_layernorm", "qk_norm"),
    "kv_layernorm": ("kv_a_layernorm",),
}
_LATENT_NAMES = {
    "query": "linear_q_proj",
    "query_down": "linear_q_down_proj",
    "query_up": "linear_q_up_proj",
    "latent_down": "linear_kv_down_proj",
    "latent_up": "linear_kv_up_proj",
}
# A projection that makes several things lists them head by head, or each as one block. In latent attention, "blocks"
# means that the first members of RoPE's pairs come before all the second ones.
Arrangement = Literal["heads", "blocks"]


def form_of(norm: nn.Module, name: str, width: int) -> dict[str, Any]:
    """Runs the norm on small and large rows, and returns the settings that give its results."""
    eps, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), getattr(norm, "weight", None)
    shape = "" if weight is None else f" of shape {list(weight.shape)}"
    if isinstance(eps, float) and (weight is None or weight.shape == (width,)):
        generator = torch.Generator().manual_seed(0)
        gamma, *rows = torch.randn(3, width, generator=generator, dtype=torch.float32)
        x = torch.stack([rows[0] * eps**0.5, rows[1] + 1])
        got = torch.func.functional_call(norm, {} if weight is None else {"weight": gamma}, x)
        forms: list[tuple[Any, dict[str, Any]]] = [(1.0, {"qk_l2_norm": True})]
        if weight is not None:
            forms = [
                (gamma + one, {"qk_layernorm": True, "layernorm_zero_centered_gamma": one}) for one in (False, True)
            ]
        for factor, form in forms:
            if torch.allclose(got, F.rms_norm(x, (width,), eps=eps) * factor, atol=1e-5, rtol=1e-5):
                return form | {"layernorm_epsilon": eps}
    raise ValueError(f"its {name}, a {type(norm).__name__}{shape}, is no RMS norm over {width} channels: {KEEP_IT}")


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


class Parts:
    """Knows which submodule plays which role. It serves the module and any copy of it.

    Attributes:
        fields: The settings that the weights and the norms show.
        arrangements: The orders that the weights' rows might have.
        others: The names of the submodules that have no role.
    """

    def __init__(self, module: nn.Module) -> None:
        children = {name: child for name, child in module.named_children() if not isinstance(child, nn.Identity)}
        self._names = {
            role: name for role, names in (_PROJECTIONS | _NORMS).items() for name in names if name in children
        }
        self._roles = self._projections(module)
        self._norms = [role for role in _NORMS if role in self._names]
        used = {self._names[role] for role in self._roles + self._norms}
        self.others = [name for name in children if name not in used and not isinstance(children[name], nn.Dropout)]
        self._of_indexer = indexer_names(module)
        self._check_tensors(module)
        self._shapes = {role: tuple(self._matrix(module, role).shape) for role in self._roles}
        self._is_latent = "latent_up" in self._roles
        if not self._is_latent:
            self._check_frozen_alike(module)
        self.fields = self._latent_sizes(module) if self._is_latent else self._grouped_sizes(module)
        self.fields |= self._biases(module) | self._norm_fields(module)
        if "v_norm" in self.others and not self._is_latent:
            self._add_value_norm(children["v_norm"])
        self.fields |= indexer_fields(module, self.fields)
        self.fields["learnable_sinks"] = isinstance(getattr(module, "sinks", None), Tensor)
        has_gated_query = self.fields.get("attention_output_gate") and "gate" not in self._roles
        is_open = self._is_latent or "fused" in self._roles or has_gated_query
        self.arrangements: tuple[Arrangement, ...] = ("heads", "blocks") if is_open else ("heads",)

    def weights(self, module: nn.Module, arrangement: Arrangement) -> dict[str, Tensor]:
        """Returns the layer's parameters. Those that need no reordering are the module's own tensors."""
        matrices = {role: self._matrix(module, role) for role in self._roles}
        biases = {role: bias for role in self._roles if (bias := self._child(module, role).bias) is not None}
        if self.fields["add_qkv_bias"] or (self.fields["add_bias_linear"] and not self._is_latent):
            wanting = [role for role in self._roles if role.endswith("_down" if self._is_latent else "")]
            biases = {r: matrices[r].new_zeros(len(matrices[r])) for r in wanting if r != "output"} | biases
        arrange = self._latent_rows if self._is_latent else self._grouped_rows
        found: dict[str, Tensor] = {}
        for kind, tensors in (("weight", matrices), ("bias", biases)):
            named = {"linear_proj": tensors.pop("output")} if "output" in tensors else {}
            named |= arrange(tensors, arrangement) if tensors else {}
            found |= {f"{name}.{kind}": x for name, x in named.items()}
        if self.fields.get("qk_layernorm"):
            found |= {f"{role}.weight": self._child(module, role).weight for role in self._norms}
        found |= {ours: module.get_parameter(theirs) for theirs, ours in self._of_indexer.items()}
        return found | ({"sinks": module.get_parameter("sinks")} if self.fields["learnable_sinks"] else {})

    def _add_value_norm(self, norm: nn.Module) -> None:
        epsilon = form_of(norm, "v_norm", self.fields["kv_channels"])["layernorm_epsilon"]
        if self.fields.setdefault("layernorm_epsilon", epsilon) != epsilon:
            raise ValueError(f"its v_norm has another epsilon than its other norms, {epsilon}: {KEEP_IT}")
        self.fields["v_l2_norm"] = True
        self.others.remove("v_norm")

    def _check_frozen_alike(self, module: nn.Module) -> None:
        for kind in ("weight", "bias"):
            tensors = {self._names[x]: getattr(self._child(module, x), kind) for x in self._roles if x != "output"}
            trained = {name: x.requires_grad for name, x in tensors.items() if x is not None}
            if any(trained.values()) and (frozen := [name for name, x in trained.items() if not x]):
                raise ValueError(
                    f"{frozen[0]}.{kind} is frozen, but becomes part of a linear_qkv.{kind} that is trained: freeze "
                    f"all of {', '.join(trained)}, or none"
                )

    def _child(self, module: nn.Module, role: str) -> Any:
        return module.get_submodule(self._names[role])

    def _matrix(self, module: nn.Module, role: str) -> Tensor:
        child = self._child(module, role)
        return child.weight.T if isinstance(child, Conv1D) else child.weight  # type: ignore[no-any-return]

    def _projections(self, module: nn.Module) -> list[str]:
        latent, gate = ["latent_down", "latent_up", "output"], ["gate"] if "gate" in self._names else []
        for roles in (
            ["query_down", "query_up", *latent],
            ["query", *latent],
            ["query", "key", "value", *gate, "output"],
            ["fused", *gate, "output"],
            *[["query", "key", "output"]] * (getattr(module, "v_proj", 0) is None),  # The keys serve as values.
            *[["query", "output"]] * (getattr(module, "is_kv_shared_layer", None) is True),
        ):
            if all(role in self._names for role in roles):
                return roles
        raise ValueError(
            f"it has {' and '.join(dict.fromkeys(self._names.values())) or 'no projection of a known name'}, but needs "
            "q_proj, k_proj, v_proj and o_proj, or their fused or latent forms. Pass one layer's whole self-attention, "
            "such as model.model.layers[0].self_attn"
        )

    def _check_tensors(self, module: nn.Module) -> None:
        claimed = {"sinks", *self._of_indexer, *(f"{self._names[role]}.weight" for role in self._roles + self._norms)}
        claimed |= {f"{self._names[role]}.bias" for role in self._roles}
        if "latent_up" in self._roles:
            claimed -= {f"{self._names[role]}.bias" for role in self._roles if not role.endswith(("_down", "output"))}
        seen: dict[int, str] = {}
        for name, x in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
            if name.endswith("inv_freq"):
                continue
            if name not in claimed or not isinstance(x, nn.Parameter):
                raise ValueError(f"the layer has no place for its {name}: {KEEP_IT}")
            if x.is_meta or type(x) is not nn.Parameter or not x.is_floating_point() or x.element_size() < 2:
                raise ValueError(
                    f"its {name} is a {type(x).__name__} of {x.dtype} on {x.device}: "
                    "load the model with real weights that are neither quantized nor sharded"
                )
            if seen.setdefault(id(x), name) != name or name == "qk_norm.weight":
                raise ValueError(f"its {name} serves two purposes, and the layer's weights do not: {KEEP_IT}")
        for role in self._roles:
            if not isinstance(child := self._child(module, role), (nn.Linear, Conv1D)):
                raise ValueError(f"its {self._names[role]} is a {type(child).__name__}, and no linear layer: {KEEP_IT}")

    def _expect(self, shapes: dict[str, tuple[int, int]]) -> None:
        for role, shape in self._shapes.items():
            if shape != shapes[role]:
                raise ValueError(
                    f"its {self._names[role]} takes {shape[1]} channels to {shape[0]}, where the layer's would take "
                    f"{shapes[role][1]} to {shapes[role][0]}: {KEEP_IT}"
                )

    def _grouped_sizes(self, module: nn.Module) -> dict[str, Any]:
        size, (hidden, width) = _size(module, "head_dim", "head_size"), self._shapes["output"]
        if shares := self._roles == ["query", "output"]:
            keys = width // _size(module, "num_key_value_groups")
        else:
            keys = self._shapes["key"][0] if "key" in self._shapes else (self._shapes["fused"][0] - width) // 2
        heads, groups = max(width // size, 1), max(keys // size, 1)
        doubled = "gate" not in self._shapes and self._shapes.get("query", (0,))[0] == 2 * width
        counts = {"query": heads * (1 + doubled), "key": groups, "value": groups, "gate": heads}
        counts["fused"] = heads + 2 * groups
        self._expect({role: (n * size, hidden) for role, n in counts.items()} | {"output": (hidden, heads * size)})
        sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_query_groups": groups, "kv_channels": size}
        sizes |= {"shares_kv": shares, "keys_as_values": self._roles == ["query", "key", "output"]}
        return sizes | {"attention_output_gate": doubled or "gate" in self._shapes}

    def _latent_sizes(self, module: nn.Module) -> dict[str, Any]:
        hidden, width = self._shapes["output"]
        value, plain, turned = (_size(module, name) for name in ("v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"))
        heads, rank, query_rank = width // value, self._shapes["latent_up"][1], self._shapes.get("query_up", (0, 0))[1]
        self._expect(
            {"query": (heads * (plain + turned), hidden), "output": (hidden, heads * value)}
            | {"query_down": (query_rank, hidden), "query_up": (heads * (plain + turned), query_rank)}
            | {"latent_down": (rank + turned, hidden), "latent_up": (heads * (plain + value), rank)}
        )
        sizes = {"hidden_size": hidden, "num_attention_heads": heads, "multi_latent_attention": True}
        sizes |= {"qk_head_dim": plain, "qk_pos_emb_head_dim": turned, "v_head_dim": value}
        return sizes | {"kv_lora_rank": rank, "q_lora_rank": query_rank or None}

    def _biases(self, module: nn.Module) -> dict[str, bool]:
        biased = {role for role in self._roles if self._child(module, role).bias is not None}
        is_implied = "output" in biased and not self._is_latent
        return {"add_bias_linear": "output" in biased, "add_qkv_bias": bool(biased - {"output"}) and not is_implied}

    def _norm_fields(self, module: nn.Module) -> dict[str, Any]:
        if not self._norms:
            return {}
        fields, widths = self.fields, {}
        if self._is_latent:
            ranks = {"q_layernorm": fields["q_lora_rank"], "kv_layernorm": fields["kv_lora_rank"]}
            widths = {role: rank for role, rank in ranks.items() if rank}
        first = getattr(self._child(module, self._norms[0]), "weight", None)
        across = not self._is_latent and first is not None and first.shape != (fields["kv_channels"],)
        if not self._is_latent:
            for role, count in (("q_layernorm", "num_attention_heads"), ("k_layernorm", "num_query_groups")):
                if role == "q_layernorm" or not fields["shares_kv"]:
                    widths[role] = fields["kv_channels"] * (fields[count] if across else 1)
        names = " and ".join(dict.fromkeys(self._names[role] for role in self._norms))
        if list(widths) != self._norms:
            raise ValueError(f"it has {names}, where the layer has {' and '.join(widths)}, or no norm: {KEEP_IT}")
        forms = [form_of(self._child(module, role), self._names[role], width) for role, width in widths.items()]
        if forms[0] != forms[-1]:
            raise ValueError(f"its {names} differ, as {forms[0]} and {forms[-1]}: {KEEP_IT}")
        return forms[0] | {"qk_norm_across_heads": across}

    def _grouped_rows(self, rows: dict[str, Tensor], arrangement: Arrangement) -> dict[str, Tensor]:
        heads, groups, size = (self.fields[name] for name in ("num_attention_heads", "num_query_groups", "kv_channels"))
        if "fused" in rows:
            counts = [heads // groups * size, size, size]
            pieces = split_rows(rows["fused"], counts if arrangement == "heads" else [n * groups for n in counts])
            rows = rows | dict(zip(("query", "key", "value"), pieces, strict=True))
        elif self.fields["attention_output_gate"] and "gate" not in rows:
            order = "(h two d)" if arrangement == "heads" else "(two h d)"
            query, gate = rearrange(rows["query"], f"{order} ... -> two (h d) ...", two=2, d=size)
            rows = rows | {"query": query, "gate": gate}
        return {"linear_qkv": fuse_rows([rows[x] for x in ("query", "gate", "key", "value") if x in rows], groups)}

    def _latent_rows(self, rows: dict[str, Tensor], arrangement: Arrangement) -> dict[str, Tensor]:
        def paired(x: Tensor, heads: int) -> Tensor:
            x, turned = x.unflatten(0, (heads, -1)), self.fields["qk_pos_emb_head_dim"]
            pairs = rearrange(x[:, -turned:], "h (two n) ... -> h (n two) ...", two=2)
            return torch.cat([x[:, :-turned], pairs], 1).flatten(0, 1)

        heads = dict.fromkeys(("query", "query_up"), self.fields["num_attention_heads"]) | {"latent_down": 1}
        return {
            _LATENT_NAMES[role]: paired(x, heads[role]) if arrangement == "blocks" and role in heads else x
            for role, x in rows.items()
        }


def attribute(owner: Any, name: str) -> Any:
    """Returns None if there is no such attribute, or if a config holds a different value for each layer."""
    try:
        return getattr(owner, name, None)
    except RuntimeError:
        return None


def _size(module: nn.Module, *names: str) -> int:
    for owner in (module, getattr(module, "config", None)):
        for name in names:
            if isinstance(size := attribute(owner, name), int) and size > 0:
                return size
    raise ValueError(f"neither it nor its config has a {names[0]} above 0: {KEEP_IT}")
