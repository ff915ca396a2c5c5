"""Cases that several test files run, on one device and on meshes."""

import math
import random

import numpy as np
import oracle
import torch
import torch.nn.functional as F

from megattn import Tiles, Tiling, masks

SMALL = Tiling(*[Tiles(128, 128, 1)] * 2)  # one copy of the kernel's body, which is quick to trace


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _every_lookup(temperature, by_query, by_key, table, bias, reach, kinds):
    def mask_mod(b, h, q_idx, kv_idx):
        return ((q_idx - kv_idx <= reach[b, h]) | (kinds[kv_idx] == 3)) & (kv_idx < q_idx + 200)

    def score_mod(score, b, h, q_idx, kv_idx):
        bucket = torch.log2(1.0 + (q_idx - kv_idx).abs() * 1.01).long() + 10 * (kv_idx > q_idx)
        score = score * temperature.exp()[h] + by_query.T[b][q_idx] * torch.tanh(score + by_key[b, h // 2, kv_idx])
        return score + table[h, bucket] + bias[0, h, q_idx, kv_idx]

    return mask_mod, score_mod


def every_lookup(batch=2, heads=4, kv_heads=2, q_len=200, k_len=330, **fields):
    captured = {
        "temperature": _random(heads) / 4,
        "by_query": _random(q_len, batch),
        "by_key": _random(batch, heads // 2, k_len + 5),
        "table": _random(heads, 24),
        "bias": _random(1, heads, q_len, k_len),
        "reach": (_random(batch, heads) * 40).long(),
        "kinds": torch.arange(k_len) % 140,
    }
    sizes = {"head_size": 16, "value_size": 16, "options": {"softcap": 5.0}} | fields
    return oracle.Case(batch, heads, kv_heads, q_len, k_len, captured=captured, mods=_every_lookup, **sizes)


def odd_lengths_and_every_mask():
    layout, rank = np.random.default_rng(0).random((15, 15)) < 0.5, oracle.rank
    kinds = [
        (masks.causal() | masks.prefix(40), lambda i, j: (j <= i) | (rank(j) < 40)),
        (masks.blocks(layout, 48), lambda i, j: layout[rank(i) // 48, rank(j) // 48]),
        (~masks.chunked(100), lambda i, j: rank(i) // 100 != rank(j) // 100),
        (masks.window(5, 300), lambda i, j: (i - j <= 5) & (j - i <= 300)),
    ]
    ids = oracle.random_ids(random.Random(3), 2, 701)
    case = oracle.Case(q_len=577, k_len=701, head_size=16, value_size=8, ids=(ids[:, -577:], ids))
    case.mask, case.sinks = masks.per_head([mask for mask, _ in kinds]), torch.linspace(-1, 1, 4)
    case.predicate = lambda h, i, j: sum((h == n) & sees(i, j) for n, (_, sees) in enumerate(kinds)) > 0
    return case


ON_SCORES = {
    "arithmetic": lambda s, d: (3 - s) * d / 7 + 2 / (1 + s * s) - s**3 + 1.5**s + (s.abs() + 1) ** 0.7 + s % 1.5,
    "rounding": lambda s, d: (
        s.floor() + s.ceil() + s.trunc() + (d / 2).round() + s.detach() // 0.7 + s.sign() + s.long()
    ),
    "integers": lambda s, d: (
        s + (d // 3 + d % 5 + d.fmod(4) + d.div(-3, rounding_mode="trunc") + (d >> 1 ^ d << 1)) / 9
    ),
    "exponentials": lambda s, d: s.exp().log1p() + s.exp2().sqrt() + (2 + s.sin()).log2() + (2 + s.cos()).rsqrt(),
    "gates": lambda s, d: torch.sigmoid(s) + F.softplus(s, 2) + F.logsigmoid(s) + F.silu(s) + torch.erf(s),
    "activations": lambda s, d: F.gelu(s) + F.gelu(s, approximate="tanh") + F.relu(s) + F.elu(s) + F.leaky_relu(s, 0.2),
    "choices": lambda s, d: (
        s.clamp(-1, 1) + torch.minimum(s, d / 9) + torch.maximum(s, -s / 2) + s.min(s * s) + s.detach() * s
    ),
    "logic": lambda s, d: s.masked_fill(torch.logical_xor(d > 3, s < 0) | (d == 1).logical_and(d), -math.inf),
    "constants": lambda s, d: torch.where(d > 0, torch.full_like(s, 2), torch.tensor(0.5) - s) * np.float32(2),
    "constant tests": lambda s, d: torch.where(~(torch.ones_like(d) > 0) | (d > 3), s, -s),
    "left to torch": lambda s, d: s * torch.atan(d.float()) + torch.bucketize(d, torch.tensor([-5, 0, 9])),
}


def every_operation():
    def score_mod(s, b, h, i, j):
        return sum(function(s, i - j) for function in ON_SCORES.values()) / 8

    return oracle.Case(1, 1, 1, 30, 40, mods=lambda: (None, score_mod))
