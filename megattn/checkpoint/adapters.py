"""Exports a run's LoRA: merged into its weights, or as an adapter that peft loads onto the model it started from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megattn.checkpoint import open_pretrained
from megattn.checkpoint.hub_model import HubModel
from megattn.checkpoint.pretrained import Pretrained
from megattn.common.errors import InputError
from megattn.integrations.lora import MergedWeights, adapters_in, peft_config
from megattn.integrations.transformers import classes
from megattn.integrations.transformers.export import translate
from megattn.models.config import differences
from megattn.models.weights import StoredWeights

_MERGE = "leave out --adapter, which merges it into a whole model"


def merged_weights(run: Pretrained) -> StoredWeights:
    if (lora := run.config.lora) is None:
        return run.weights
    own = None if run.config.transformers is None else classes.build(run.config.transformers, run.config.model_class)
    transposed = [] if own is None else [name for name, x in own.named_modules() if isinstance(x, Conv1D)]
    return MergedWeights(run.weights, lora.alpha / lora.rank, transposed)


def adapter_of(run: Pretrained) -> tuple[Any, dict[str, Tensor]]:
    """Returns peft's config and tensors. Raises unless the origin with this adapter is the run's model."""
    if (lora := run.config.lora) is None:
        raise InputError(f"{run.name} was trained without model.lora, and so has no adapter: leave out --adapter")
    origin, config = _origin_of(run), replace(run.config, lora=None)
    for key, change in differences(origin.config, config).items():
        if not key.endswith(("dropout", "pdrop", "output_router_logits", "router_aux_loss_coef")):
            raise InputError(f"the run changed {key} {change}, which an adapter cannot say: {_MERGE}")
    base = MergedWeights(run.weights, 0)
    for name in base.shapes:
        if name not in origin.weights.shapes or not base.read(name).equal(origin.weights.read(name)):
            raise InputError(f"the run's {name} differs from that of {origin.name}, and no adapter holds it: {_MERGE}")

    translation = None if config.transformers is not None else translate(config, 1, origin.published()["model_type"])
    theirs, tensors, targets = dict(origin.empty_class().named_modules()), dict[str, Tensor](), []
    for module, names in adapters_in(run.weights).items():
        down, whole = map(run.weights.read, names)
        # A fused projection's adapter becomes one for each of its parts. They all have the same A.
        for name, up in [(module, whole)] if translation is None else translation.convert(f"{module}.weight", whole):
            targets.append(target := name.removesuffix(".weight"))
            if not isinstance(theirs.get(target), nn.Linear | Conv1D):
                raise InputError(f"{origin.name} has no linear layer {target}: {_MERGE}")
            tensors |= {f"base_model.model.{target}.lora_{side}.weight": x for side, x in (("A", down), ("B", up))}
    more = {"base_model_name_or_path": origin.name, "task_type": "CAUSAL_LM", "inference_mode": True}
    return peft_config(lora, targets, fan_in_fan_out=isinstance(theirs[targets[0]], Conv1D), **more), tensors


def _origin_of(run: Pretrained) -> HubModel:
    found, seen = run, set[str]()
    while not isinstance(found, HubModel):
        if found.origin is None or found.name in seen:
            raise InputError(f"{run.name} goes back to no Hugging Face model, which peft would need: {_MERGE}")
        seen.add(found.name)
        found = open_pretrained(found.origin, run.config.transformers is not None, run.config.model_class)
    return found
