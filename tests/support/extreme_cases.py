"""Seeded cases that draw features, shapes and extreme values together."""

import math
import random

import oracle
import torch

LOWEST, HIGHEST = torch.finfo(torch.float32).min, torch.finfo(torch.float32).max
HUGE = [-1e9, -1e9, LOWEST, LOWEST, -math.inf, torch.finfo(torch.bfloat16).min, -1e20, -(2.0**30), 1e9, 1e30, HIGHEST]
MIDDLING = [-100.0, -1e4, -65504.0, -3e6, -1e8, 200.0, 1e6]  # these round a score, where the huge ones swallow it
GARBAGE = [math.nan, math.nan, math.inf, -math.inf, "max"]


def as_float32(x):
    """Scores are float32, so the float64 reference has to round a biased score as they do. The slope stays 1."""
    finite = x.detach().abs() < math.inf
    return torch.where(finite, x.detach().float().double() + (x - x.detach()), x)


def _sum(case):
    """Returns how a mod adds a bias. Only the reference passes real float64 tensors for a narrower case."""

    def add(score, bias):
        rounds = case.dtype != torch.float64 and isinstance(score, torch.Tensor) and score.dtype == torch.float64
        return as_float32(score + bias) if rounds else score + bias

    return add


def _bias(rng, shape, values):
    """Small numbers, with stretches and a scattering of extreme ones. Some rows then hold nothing else."""
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    bias = (torch.randn(shape, generator=generator) * 4).round() / 4
    for _ in range(rng.randint(1, 3)):
        value, axis = rng.choice(values), rng.choice([len(shape) - 1, rng.randrange(len(shape))])
        start = rng.choice([0, rng.randrange(shape[axis])])
        bias.narrow(axis, start, rng.randint(1, shape[axis] - start)).fill_(value)
    if rng.random() < 0.5:
        bias[torch.rand(shape, generator=generator) < rng.choice([0.01, 0.5])] = rng.choice(values)
    return bias


def _add_bias(case, rng, values):
    add, n, value = _sum(case), rng.randint(1, case.k_len), rng.choice(values)
    batch, heads, q_len, k_len = case.batch, case.heads, case.q_len, case.k_len
    shape, mod = rng.choice(
        [
            ((q_len, k_len), lambda x: lambda s, b, h, i, j: add(s, x[i, j])),
            ((batch, heads, q_len, k_len), lambda x: lambda s, b, h, i, j: add(s, x[b, h, i, j])),
            ((batch, k_len), lambda x: lambda s, b, h, i, j: add(s, x[b, j])),
            ((heads, q_len), lambda x: lambda s, b, h, i, j: add(s, x[h, i])),
            ((heads, q_len + k_len), lambda x: lambda s, b, h, i, j: add(s, x[h, i - j + k_len])),
            ((heads,), lambda x: lambda s, b, h, i, j: torch.where(j >= n, s, x[h])),
            (None, lambda: lambda s, b, h, i, j: torch.where((j < n) | (i % 5 == 0), value, s)),
        ]
    )
    dtype = torch.promote_types(case.dtype, torch.float32)
    case.captured = {} if shape is None else {"x": _bias(rng, shape, values).to(dtype)}
    case.mods = lambda **tensors: (None, mod(**tensors))


def _pad_somewhere(case, rng):
    length = max(case.q_len, case.k_len)
    ids = oracle.random_ids(rng, case.batch, length)
    for row in ids:
        for _ in range(rng.randint(0, 3)):
            edge = rng.randint(0, length)
            row[rng.choice([slice(edge), slice(edge, None), slice(edge, edge + 3), slice(edge, None, 50)])] = -1
    case.ids, case.in_padding = (ids[:, -case.q_len :], ids[:, -case.k_len :]), rng.choice(GARBAGE)


def extreme_case(seed, **fixed):
    case, rng = oracle.random_case(seed, **fixed), random.Random(f"extreme {seed}")
    values = [float(torch.tensor(value)) for value in HUGE]
    if rng.random() < 0.7:
        if rng.random() < 0.5:  # With exact scores, every back end rounds a biased one the same way.
            case.coarse, case.options, values = True, {"scale": rng.choice([0.125, -0.25])}, values + MIDDLING
        _add_bias(case, rng, values)
    elif rng.random() < 0.3:
        case.options["softcap"] = rng.choice([0.05, 1e12, 1e30, HIGHEST])
    if rng.random() < 0.7:
        _pad_somewhere(case, rng)
    if rng.random() < 0.25:
        case.sinks = torch.tensor([rng.choice([0.0, rng.choice(values)]) for _ in range(case.heads)])
    return case
