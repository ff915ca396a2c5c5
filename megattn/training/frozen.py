"""Builds a run's objective, with the frozen model that it consults. Checkpoints hold that model too."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from torch import Tensor

from megattn.checkpoint.pretrained import Pretrained, packed_tokenizer, using_tokenizer
from megattn.checkpoint.saved_run import SavedRun
from megattn.checkpoint.state import FROZEN, TEACHER_KEY
from megattn.common.errors import InputError
from megattn.config.schema import RunConfig
from megattn.data.tokenizer import load_tokenizer
from megattn.integrations.models import empty_model
from megattn.models.base import Model
from megattn.models.config import KEEPS, ModelConfig, architecture, model_config, plain
from megattn.models.weights import base_name, shapes_of
from megattn.training.objectives import Distillation, Objective, Preferences
from megattn.training.runtimes.base import Runtime, Shared, WeightsFor


def open_teacher(name: str, setting: str, config: RunConfig, runtime: Runtime) -> Pretrained:
    """Raises unless each id of the tokenizer of `config` means the same to that model."""
    try:
        is_origin = runtime.pretrained is not None and name == config.model.init_from
        teacher: Any = runtime.pretrained if is_origin else runtime.open(name)
        runtime.check_model(teacher.config)
        _ = teacher.weights
        own = replace(
            config, data=replace(config.data, tokenizer=teacher.keys["data"]["tokenizer"] or "bytes", separator=None)
        )
        packed = packed_tokenizer(teacher, own) if teacher.has_tokenizer else None
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None
    sizes = teacher.config.vocab_size, config.model.vocab_size
    if config.data.tokenizer is not None and teacher.has_tokenizer:
        with using_tokenizer(packed, own) as local:
            theirs, ours = (load_tokenizer(str(each.data.tokenizer)).vocabulary for each in (local, config))
        if ours.items() <= theirs.items():
            return teacher  # type: ignore[no-any-return]
        sizes = len(theirs), len(ours)
    elif sizes[0] == (sizes[1] or load_tokenizer(str(config.data.tokenizer)).vocab_size):
        return teacher  # type: ignore[no-any-return]
    raise InputError(
        f"{setting} {name} has another vocabulary than this model, with {sizes[0]} tokens against {sizes[1]}: "
        "name one that has the same tokenizer"
    )


def objective_of(model: Model, runtime: Runtime, saved: dict[str, Any] | None, loads: bool = True) -> Objective:
    """`saved` is the identity of a checkpoint that will fill the weights in. Without `loads` they are only drawn."""
    config, loads = runtime.config, loads and saved is None
    if config.data.has_preferences:  # The reference is the model as the run starts.
        return _preferences(model, runtime, runtime.pretrained_weights if loads else None)
    if config.teacher is None or (saved is not None and TEACHER_KEY not in saved):  # Resuming then names the change.
        return Objective(runtime)
    if saved is not None:
        settings, is_origin, weights_for = model_config(saved[TEACHER_KEY]["model"]), saved[TEACHER_KEY]["origin"], None
    else:
        is_origin = config.teacher == config.model.init_from
        source: Any = runtime.pretrained if is_origin else runtime.open(config.teacher)
        settings, weights_for = source.config, source.weights_for if loads else None
    return _distillation(model, runtime, settings, is_origin, weights_for)


def objective_for_evaluation(model: Model, runtime: Runtime, config: RunConfig) -> Objective:
    """Takes the frozen model from the checkpoint that is evaluated, unless another teacher is named."""
    run = runtime.pretrained
    assert run is not None

    def stored(_: Model) -> Any:
        assert isinstance(run, SavedRun)
        return run.open_weights(FROZEN)

    if config.data.has_preferences:
        if "train.dpo_beta" not in run.identity:
            raise InputError(
                f"{run.name} is no run of DPO, and so has no reference: name one, or remove data.chosen_key"
            )
        return _preferences(model, runtime, stored)
    if config.teacher is None:
        return Objective(runtime)
    if (own := run.identity.get(TEACHER_KEY)) and config.train.teacher in (None, run.identity["train.teacher"]):
        return _distillation(model, runtime, model_config(own["model"]), own["origin"], stored)
    teacher = open_teacher(config.teacher, "train.teacher", config, runtime)
    return _distillation(model, runtime, teacher.config, False, teacher.weights_for)


def teacher_like(
    model: Model, runtime: Runtime, settings: ModelConfig, weights_for: WeightsFor | None, shared: Shared
) -> Model:
    """Builds a frozen model that runs as `model` does, as far as its own settings allow."""
    attention = replace(settings.attention, backend=model.config.attention.backend)
    scans = (
        model.config.scan_layers
        and settings.transformers is None
        and settings.num_layers % len(settings.pattern()) == 0
    )
    settings = replace(settings, attention=attention, scan_layers=scans)
    try:
        replace(runtime.config, model=replace(settings, init_from=runtime.config.model.init_from))
    except ValueError as error:
        raise InputError(f"the teacher does not fit this run: {error}") from None
    return _frozen(settings, settings.vocab_size or 0, runtime, weights_for, shared)


def _preferences(model: Model, runtime: Runtime, weights_for: WeightsFor | None) -> Preferences:
    """Under LoRA, the reference has only adapters of its own."""
    shared = {name: x for name, x in model.named_parameters() if model.config.lora is not None and not x.requires_grad}
    return Preferences(runtime, _frozen(model.config, model.vocab_size, runtime, weights_for, shared))


def _distillation(
    model: Model, runtime: Runtime, settings: ModelConfig, is_origin: bool, weights_for: WeightsFor | None
) -> Distillation:
    """A frozen weight that the model took unchanged from its teacher is held once."""
    shapes = shapes_of(empty_model(settings, settings.vocab_size or 0)) if is_origin else {}
    frozen = {
        name if name in shapes else base_name(name): x for name, x in model.named_parameters() if not x.requires_grad
    }
    shared = {name: x for name, x in frozen.items() if shapes.get(name) == x.shape}
    teacher, train = teacher_like(model, runtime, settings, weights_for, shared), runtime.config.train
    return Distillation(runtime, teacher, train.distill, train.distill_temperature)


def frozen_identity(objective: Objective) -> dict[str, Any]:
    """Returns what a resumed run needs to know of the teacher."""
    if not isinstance(objective, Distillation):
        return {}
    config = objective.runtime.config
    keys = {"model": architecture(plain(objective.frozen.config)), "origin": config.teacher == config.model.init_from}
    return {TEACHER_KEY: json.loads(json.dumps(keys))}


def frozen_tensors(model: Model, objective: Objective) -> dict[str, Tensor]:
    """Returns the weights that only the frozen model has."""
    own, weights = (
        set(model.parameters()),
        {} if objective.frozen is None else dict(objective.frozen.named_parameters()),
    )
    return {FROZEN + name: x for name, x in weights.items() if x not in own}


def _frozen(
    settings: ModelConfig,
    vocab_size: int,
    runtime: Runtime,
    weights_for: WeightsFor | None,
    shared: Shared | None = None,
) -> Model:
    settings = replace(settings, recompute=False, **dict.fromkeys(KEEPS, False))  # type: ignore[arg-type]
    return runtime.build(settings, vocab_size, weights_for, shared or {}).requires_grad_(False).eval()
