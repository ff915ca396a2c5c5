"""Hugging Face transformers, through its attention and mask interfaces. Importing this registers both.

`_mask` stands in for the dense mask, `_rules` reads what it would have held, `_ids` finds the documents, `_attention`
makes the call, and `_install` switches a model's layers over. `_trial` rehearses a swap, `_stored` keeps it in the
config, `_following` takes it along where the model goes, and `_adoption`
completes it for a model that was only loaded as "megattn".
"""

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from megattn.swap._hf._attention import attention_forward
from megattn.swap._hf._following import follow_swaps
from megattn.swap._hf._install import install
from megattn.swap._hf._mask import describe_mask
from megattn.swap._transformers import IMPLEMENTATION

__all__ = ["install"]

AttentionInterface.register(IMPLEMENTATION, attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
follow_swaps()
