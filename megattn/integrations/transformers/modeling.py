"""The GPT as a model of transformers, for an exported model that no stock class computes.

Exported folders import both classes from this module, so their names and this path must stay.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from megattn.integrations.transformers.config import OWN_TYPE, own_keys
from megattn.models.config import model_config
from megattn.models.gpt import GPT


class MegattnConfig(PretrainedConfig):
    """Its attribute `gpt` holds the keys under `model` of a training config."""

    model_type = OWN_TYPE


class MegattnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MegattnConfig
    base_model_prefix = "model"

    def __init__(self, config: MegattnConfig) -> None:
        super().__init__(config)
        self.model = GPT(model_config(own_keys(config.to_dict())), config.vocab_size)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        cache_position: Tensor | None = None,  # transformers 4 passes this, and without a cache it says nothing
        inputs_embeds: None = None,
    ) -> Any:
        """As in transformers, positions that restart mark packed documents only if there is no attention mask."""
        if inputs_embeds is not None:
            raise ValueError("this model takes no inputs_embeds: pass input_ids")
        if use_cache:
            raise ValueError("this model keeps no cache of keys and values: pass use_cache=False")
        if attention_mask is None:
            logits = self.model(input_ids, None, position_ids)
        else:
            logits = self._without_padding(input_ids, attention_mask.bool(), position_ids)
        loss = None if labels is None else ForCausalLMLoss(logits, labels, self.config.vocab_size)
        output = CausalLMOutputWithPast(loss=loss, logits=logits)  # type: ignore[arg-type]
        return output.to_tuple() if return_dict is False else output

    def _without_padding(self, tokens: Tensor, is_real: Tensor, positions: Tensor | None) -> Tensor:
        """Moves each row's padding to its end, because windows and mods count tokens from the start of the row."""
        order = is_real.logical_not().argsort(dim=1, stable=True)
        if positions is not None:
            positions = positions.expand_as(tokens).gather(1, order)
        logits: Tensor = self.model(tokens.gather(1, order), is_real.gather(1, order).int() - 1, positions)
        return logits[torch.arange(len(order), device=order.device)[:, None], order.argsort(dim=1)]
