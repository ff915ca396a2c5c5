"""A model in the style of nanoGPT and minGPT."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

IDS = torch.tensor([[0] * 5 + [1] * 7] * 2)


class CausalSelfAttention(nn.Module):
    """Has nanoGPT's attributes. Without `flash` it works as minGPT's does."""

    def __init__(self, flash=True, rate=0.0):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(16, 48), nn.Linear(16, 16)
        self.attn_dropout, self.resid_dropout = nn.Dropout(rate), nn.Dropout(0.0)
        self.n_head, self.n_embd, self.dropout, self.flash = 2, 16, rate, flash
        if not flash:
            self.register_buffer("bias", torch.ones(1, 1, 12, 12).tril())

    def forward(self, x, mask=None):
        q, k, v = (part.unflatten(2, (self.n_head, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, 2))
        return self.resid_dropout(self.c_proj(self.mix(q, k, v).transpose(1, 2).flatten(2)))

    def mix(self, q, k, v):
        if self.flash:
            return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        hidden = self.bias[..., : q.shape[2], : q.shape[2]] == 0
        return self.attn_dropout((q @ k.mT / math.sqrt(8)).masked_fill(hidden, -math.inf).softmax(-1)) @ v


class GPT(nn.Module):
    """It has no position embedding, so a packed document can be compared with its run alone."""

    def __init__(self, attention=CausalSelfAttention, reentrant=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.reentrant = nn.Embedding(32, 16), reentrant
        self.h = nn.ModuleList(attention(**options) for _ in range(2))

    def forward(self, idx):
        x = 3 * self.wte(idx)
        for layer in self.h:
            x = x + (layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant))
        return x, x.sin().mean()
