"""Makes transformers know the name "megattn", and makes a swap follow its model through that library and peft.

`import megattn` arranges for this to be imported. Neither library has a hook for building or saving a model, so
some of their methods are wrapped. A wrapper does nothing for a model that is neither swapped nor saved with a swap.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from megattn.common.imports import after_import
from megattn.integrations.transformers import IMPLEMENTATION
from megattn.integrations.transformers.attention import attention_forward
from megattn.integrations.transformers.family import TRANSFORMERS
from megattn.integrations.transformers.install import dry_run
from megattn.integrations.transformers.mask_interface import describe_mask
from megattn.integrations.transformers.saved_swap import (
    KEY,
    SwappedName,
    entry_changes_the_result,
    plan_in,
    read_swap,
    write_before_saving,
)
from megattn.swap.family import Plan, is_library_model, reads_text
from megattn.swap.layer import KEEP_THE_RESULT, changes_the_result
from megattn.swap.plan import apply_plan, by_family, find_sites, plan_of, save_plan
from megattn.swap.segment_ids import context_in

# Without megattn, peft fails on this type of adapter, and shows it. A key that it does not know, it would ignore.
_MARK = " on swapped attention: import megattn before loading it"
_COLUMNS = ("segment_ids", "segment_parents")
_is_loading = ContextVar("megattn_is_loading", default=False)


def _wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a method or a class method call `wrapper(original, *arguments)`."""
    found = inspect.getattr_static(cls, name)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(cls, name, classmethod(method) if isinstance(found, classmethod) else method)


def _then_complete(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Follows each method after which a model's config may name megattn. A model that is loading waits for its end."""
    result = original(model, *args, **kwargs)
    if not _is_loading.get() and (original.__name__ != "__setstate__" or context_in(model) is None):
        _complete(model)
    return result


def _complete(model: Any) -> None:
    """Gives a model that only names megattn as its attention all the rest of a swap, and any saved overrides."""
    if not any(map(_names_megattn, model.modules())):
        return
    sites, is_named = find_sites(model), _names_megattn(model)
    if not (modules := by_family(sites).get(TRANSFORMERS, {})):
        if is_named and sites:
            raise ValueError(
                f"{sites[0].label} ({type(sites[0].module).__name__}) has attention code of its own, which computes "
                "with its dense attention mask and never calls megattn: use another attn_implementation"
            )
        if is_named and reads_text(model):
            raise ValueError(
                f"{type(model).__name__} has no attention for megattn to compute, and would let packed documents reach "
                "each other: load it with another attn_implementation"
            )
        return
    dry_run(model, plan := plan_of(model, sites))
    # A config with no swapped layer is changed in place, since a model that is still being built may share it.
    ours = {id(module.config) for name, module in modules.items() if name in plan}
    for name, own in read_swap(model, modules).items():
        if isinstance(own, str) and id(modules[name].config) not in ours:
            modules[name].config._attn_implementation_internal = own
    apply_plan(model, sites, plan)


def _names_megattn(module: nn.Module) -> bool:
    return getattr(vars(module).get("config"), "_attn_implementation", None) == IMPLEMENTATION


def _from_pretrained(original: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    asked = kwargs.get("attn_implementation") or getattr(kwargs.get("config"), "_attn_implementation", None)
    token = _is_loading.set(True)
    try:
        loaded = original(cls, pretrained_model_name_or_path, *args, **kwargs)
    finally:
        _is_loading.reset(token)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    entry = vars(model.config).get(KEY)
    if isinstance(pretrained_model_name_or_path, SwappedName):
        _swap(model, pretrained_model_name_or_path.entry)
    elif entry_changes_the_result(entry) and _names_own_code(model, entry):
        if TRANSFORMERS in by_family(find_sites(model)):
            _complete(model)
        _swap(model, entry)
    elif any(map(_names_megattn, model.modules())):
        _complete(model)
        save_plan(model, sites := find_sites(model), plan_of(model, sites))
    elif entry_changes_the_result(entry) and not _is_swapped(model):
        if asked is not None:
            raise ValueError(
                f"{pretrained_model_name_or_path} was saved with overrides that change its results, which "
                f"attn_implementation={asked!r} would drop: leave that out, and call megattn.swap.restore(model) if "
                "you want the model without them"
            )
        _swap(model, entry)
    return loaded


def _names_own_code(model: nn.Module, entry: Any) -> bool:
    """Says whether the entry swaps a layer that knows no attention interface, as remote code may have."""
    sites = find_sites(model)
    others = {site.name for site in sites if site.family is not TRANSFORMERS}
    return bool(others) and not others.isdisjoint(plan_in(entry, model, {site.name: site.module for site in sites}))


def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves a model of transformers, with or without adapters, and a PeftModel."""
    base, entry = _base_of(model), None
    if base is not None and (_is_swapped(base) or base.config._attn_implementation == IMPLEMENTATION):
        sites = find_sites(base)
        write_before_saving(base, by_family(sites).get(TRANSFORMERS, {}), plan_of(base, sites))
        entry = vars(base.config).get(KEY)
    adapters = list(getattr(model, "peft_config", {}).values()) if entry_changes_the_result(entry) else []
    try:
        for adapter in adapters:
            vars(adapter)[KEY] = entry
        return original(model, *args, **kwargs)
    finally:
        for adapter in adapters:
            vars(adapter).pop(KEY, None)


def _load_adapter(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result, base = original(model, *args, **kwargs), _base_of(model)
    for name, adapter in model.peft_config.items():
        if (entry := vars(adapter).pop(KEY, None)) is None or base is None:
            continue
        own = vars(base.config).get(KEY)
        if not entry_changes_the_result(own):
            _swap(base, entry)
        elif _results_of(own) != _results_of(entry):
            raise ValueError(
                f"the adapter {name!r} was trained with other overrides than this model has: load it into a model "
                "that is not swapped, which then gets the adapter's"
            )
    return result


def _results_of(entry: Any) -> dict[str, Any]:
    layers = {name: layer for name, layer in entry["layers"].items() if changes_the_result(layer)}
    return {name: {k: v for k, v in x.items() if k not in KEEP_THE_RESULT} for name, x in layers.items()}


def _follow_peft() -> None:
    from peft.config import PeftConfigMixin
    from peft.peft_model import PeftModel

    def save(original: Any, config: Any, save_directory: Any, **kwargs: Any) -> None:
        original(config, save_directory, **kwargs)
        if KEY in vars(config):
            values = json.loads((path := Path(save_directory, "adapter_config.json")).read_bytes())
            path.write_text(
                json.dumps(values | {"peft_type": values["peft_type"] + _MARK, KEY: vars(config)[KEY]}, indent=2)
            )

    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        values = original(*args, **kwargs)
        return values | {"peft_type": values["peft_type"].removesuffix(_MARK)} if KEY in values else values

    def build(original: Any, cls: type, **values: Any) -> Any:
        entry = values.pop(KEY, None)
        config = original(cls, **values)
        vars(config).update({} if entry is None else {KEY: entry})
        return config

    _wrap(PeftConfigMixin, "save_pretrained", save)
    _wrap(PeftConfigMixin, "from_json_file", read)
    _wrap(PeftConfigMixin, "from_peft_type", build)
    _wrap(PeftModel, "save_pretrained", _save_pretrained)
    _wrap(PeftModel, "load_adapter", _load_adapter)


def _follow_the_trainer() -> None:
    """The Trainer drops each column that the model's forward does not name, and the ids arrive through a hook."""
    from transformers.trainer import Trainer

    def loader(original: Any, trainer: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        base = _base_of(trainer.model)
        if _is_swapped(trainer.model) or (base is not None and base.config._attn_implementation == IMPLEMENTATION):
            trainer._set_signature_columns_if_needed()
            trainer._signature_columns = list({*trainer._signature_columns, *_COLUMNS})
            is_listed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
            row = dataset[0] if is_listed else None
            collate = trainer._get_collator_with_removed_columns(trainer.data_collator)
            for name in _COLUMNS:
                if isinstance(row, Mapping) and name in row and name not in collate([row]):
                    raise ValueError(
                        f"the data has {name}, but {type(trainer.data_collator).__name__} drops them, so tokens "
                        "would see the wrong others: pass a data_collator that keeps them"
                    )
        return original(trainer, dataset, *args, **kwargs)

    _wrap(Trainer, "_get_dataloader", loader)


def _base_of(model: nn.Module) -> Any:
    return next(filter(is_library_model, model.modules()), None)


def _is_swapped(model: nn.Module) -> bool:
    return any(map(context_in, model.modules()))


def _swap(model: nn.Module, entry: Any) -> None:
    """Gives the model the swap that an entry describes. Of an earlier one it keeps what does not change the result."""
    sites = find_sites(model)
    before, modules = plan_of(model, sites).items(), {site.name: site.module for site in sites}
    plan: Plan = {name: {k: v for k, v in x.items() if k in KEEP_THE_RESULT} for name, x in before}
    plan |= {name: {**x, **plan.get(name, {})} for name, x in plan_in(entry, model, modules).items()}
    for site in sites:
        if site.name in plan:
            site.family.check(site.label, site.module)
    for family in by_family(sites):
        family.dry_run(model, plan)
    apply_plan(model, sites, plan)
    save_plan(model, sites, plan)


AttentionInterface.register(IMPLEMENTATION, attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
for _name in ("post_init", "set_attn_implementation", "__setstate__"):
    _wrap(PreTrainedModel, _name, _then_complete)
_wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
_wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
_wrap(PreTrainedModel, "load_adapter", _load_adapter)
after_import("transformers.trainer", _follow_the_trainer)
after_import("peft.peft_model", _follow_peft)
