"""What the trainer needs of a model, whether that is the GPT or a class of transformers."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from megattn.common.errors import InputError
from megattn.models.config import ModelConfig
from megattn.models.weights import is_adapter
from megattn.parallel import Sharding, is_on_xla
from megattn.parallel.layout import Layout, PartitionSpec


class Routing(NamedTuple):
    """Sums over the layers with experts, and over the tokens that are not padding."""

    chosen: Tensor  # [experts], how often each was
    wanted: Tensor  # [experts], the routers' probabilities, which have a gradient
    tokens: Tensor


class Model(nn.Module):
    """`forward` takes the arguments of `GPT.forward`. A block is what recomputation and FSDP treat as one."""

    config: ModelConfig
    layout: Layout
    vocab_size: int
    residual_dtype: Any = None  # of the hidden states between the sublayers, under autocast
    has_routers = False
    routing: Routing | None = None  # of the latest call in training
    balancing_weight = 0.0  # with which the model's own config adds its experts' balancing loss

    def logits(self, normed: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def weight_specs(self) -> dict[str, PartitionSpec]:
        raise NotImplementedError

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yields each parameter's first value, on the CPU."""
        raise NotImplementedError

    def head_weight(self) -> Tensor:
        raise NotImplementedError

    def matrices(self) -> dict[Tensor, float]:
        """Returns the blocks' projections, each with the share of it that a token uses."""
        raise NotImplementedError

    def attention_layers(self) -> list[Any]:
        """One whose `keeps_max_logit` is set leaves each head's greatest logit in `max_logit`, in training."""
        raise NotImplementedError

    def decoder_blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def apart(self) -> list[nn.Module]:
        """Returns the blocks, if each reads only its own weights."""
        return self.decoder_blocks()

    def constants(self) -> set[str]:
        """Returns the names of the weights that nothing can train."""
        return set()

    def freeze(self, patterns: Sequence[str]) -> None:
        """A pattern matches a weight's name or that of a module around it, and the last one that matches decides."""
        constants, weights = self.constants(), dict(self.named_parameters())
        for name, weight in weights.items():
            weight.requires_grad_(name not in constants and (self.config.lora is None or is_adapter(name)))
        weights = {name: weight for name, weight in weights.items() if name not in constants}
        for pattern in patterns:
            glob = pattern.removeprefix("!")
            if not (names := {*fnmatch.filter(weights, glob), *fnmatch.filter(weights, f"{glob}.*")}):
                later = [name for name in weights if any(x.isdecimal() and x != "0" for x in name.split("."))]
                examples = ", ".join(name for name in weights if name not in later)
                raise InputError(
                    f"train.freeze has {pattern!r}, which matches no weight; they are named like {examples}"
                )
            for name in names:
                weights[name].requires_grad_(pattern != glob)
        if patterns and len(trained := {weight.requires_grad for weight in weights.values()}) == 1:
            what = "no weight" if True in trained else "every weight"
            raise InputError(f"train.freeze {list(patterns)} freezes {what}: a pattern that starts with ! thaws again")


def weight_axes(sharding: Sharding | None) -> tuple[str, ...]:
    """On XLA the context axis splits the weights too, or long sequences would leave no chips to hold them."""
    return ("fsdp", *sharding.sequence) if sharding is not None and is_on_xla(sharding) else ()


def put_weight(model: nn.Module, name: str, weight: nn.Parameter) -> None:
    owner, _, leaf = name.rpartition(".")
    model.get_submodule(owner).register_parameter(leaf, weight)
