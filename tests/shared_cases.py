"""Cases that several test files run, on one device and on meshes."""

import random

import numpy as np
import oracle
import torch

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
    layout = np.random.default_rng(0).random((15, 15)) < 0.5
    kinds = [
        (masks.causal() | masks.prefix(40), lambda i, j: (j <= i) | (j < 40)),
        (masks.blocks(layout, 48), lambda i, j: layout[i // 48, j // 48]),
        (~masks.chunked(100), lambda i, j: i // 100 != j // 100),
        (masks.window(5, 300), lambda i, j: (i - j <= 5) & (j - i <= 300)),
    ]
    ids = oracle.random_ids(random.Random(3), 2, 701)
    case = oracle.Case(q_len=577, k_len=701, head_size=16, value_size=8, ids=(ids[:, -577:], ids))
    case.mask, case.sinks = masks.per_head([mask for mask, _ in kinds]), torch.linspace(-1, 1, 4)
    case.predicate = lambda h, i, j: np.stack([predicate(i[0], j[0]) for _, predicate in kinds])
    return case
