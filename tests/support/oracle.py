"""An independent float64 reference, and seeded random cases to hold against it.

Nothing here uses megattn's own mask evaluation: each mask comes with a predicate written from the documentation.
"""

import math
import operator
import random
from dataclasses import dataclass, field

import numpy as np
import torch

import megattn
from megattn import masks

TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class _IndexWithTensors(torch.overrides.TorchFunctionMode):
    """`table[index]` would read an index of no dimensions as a Python number, which vmap forbids."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(map(torch.is_tensor, indices)):
                return torch.ops.aten.index(args[0], [torch.as_tensor(index) for index in indices])
        return function(*args, **kwargs or {})


def on_all_pairs(mod, sizes, *scores):
    """A FlexAttention mod at every (b, h, q_idx, kv_idx), evaluated as eager FlexAttention does."""
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, in_dims=(*[0] * len(scores), *(0 if n == axis else None for n in range(4))))
    with _IndexWithTensors():
        return mod(*scores, *map(torch.arange, sizes))


def dense_attention(q, k, v, visible, scale=None, softcap=None, sinks=None, kept=None, score_mod=None):
    """`visible` broadcasts to [B, H, Sq, Sk]. `kept` multiplies the weights. Returns out, lse and max_logit."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = visible.expand_as(scores)
    if score_mod:
        scores = on_all_pairs(score_mod, scores.shape, scores)
        visible = visible & (scores != -math.inf)
        scores = scores.where(visible, 0)
    sees = visible.any(-1)
    max_logit = scores.detach().masked_fill(~visible, -math.inf).amax(-1)
    logits = scores.masked_fill(~visible & sees[..., None], -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = logits.softmax(-1)[..., : k.shape[2]] * sees[..., None]
    if kept is not None:
        weights = weights * kept
    top = logits.detach().amax(-1, keepdim=True)  # Even in float64, logsumexp's gradient is wrong for a logit of 1e30.
    return weights @ v, torch.where(sees, (logits - top).logsumexp(-1) + top[..., 0], -math.inf), max_logit


class Index(np.ndarray):
    """Positions in the row. `rank` has the same tokens' positions in their documents."""


def rank(index):
    return getattr(index, "rank", index)


def random_mask(rng, heads, length, depth=2):
    """A mask and its predicate over (head, query position, key position)."""
    kinds = ["causal", "window", "chunked", "prefix", "blocks"] + ["and", "or", "or", "not", "heads"] * (depth > 0)
    kind, n, m = rng.choice(kinds), rng.randint(1, length), rng.choice([0, rng.randint(0, length)])
    if kind == "causal":
        return masks.causal(), lambda h, i, j: j <= i
    if kind == "window":
        return masks.window(n - 1, m), lambda h, i, j: (i - j < n) & (j - i <= m)
    if kind == "chunked":
        return masks.chunked(n), lambda h, i, j: rank(i) // n == rank(j) // n
    if kind == "prefix":
        return masks.prefix(n), lambda h, i, j: rank(j) < n
    if kind == "blocks":
        size = rng.choice([1, 7, 64, 128, 200])
        layout = np.random.default_rng(n).random((math.ceil(length / size),) * 2) < 0.5
        return (
            masks.blocks(layout, size),
            lambda h, i, j: layout[np.maximum(rank(i), 0) // size, rank(j) // size] & (i >= 0),
        )
    (a, f), (b, g) = (random_mask(rng, heads, length, depth - 1) for _ in range(2))
    if kind == "and":
        return a & b, lambda *x: f(*x) & g(*x)
    if kind == "or":
        return a | b, lambda *x: f(*x) | g(*x)
    if kind == "not":
        return ~a, lambda *x: ~f(*x)
    first = np.array([rng.random() < 0.5 for _ in range(heads)])
    return masks.per_head([a if x else b for x in first]), lambda h, i, j: np.where(first[h], f(h, i, j), g(h, i, j))


def random_ids(rng, batch, length):
    """Documents that differ from row to row: in order, or repeated, huge and mixed with padding."""
    names = rng.choice([None, None, [5, 0, -1, 9, 2, -7], [2**40, 2**41, 2**31, 0, -(2**40), 2**32]])
    rows = []
    for _ in range(batch):
        cuts = sorted(rng.randint(0, length) for _ in range(rng.randint(0, 5)))
        row = np.searchsorted(cuts, np.arange(length), side="right")
        rows.append(row if names is None else np.array([rng.choice(names) for _ in range(6)])[row])
    ids = torch.tensor(np.array(rows))
    return ids.int() if ids.abs().max() < 2**31 and rng.random() < 0.5 else ids


@dataclass
class Selection:
    indices: torch.Tensor
    block_size: int
    query_block: int = 1
    join: object = operator.and_  # takes the selection and the case's mask, both as masks or both as booleans

    def visible(self, case):
        rows = self.indices.long()[:, :, torch.arange(case.q_len) // self.query_block]
        seen = (rows[..., None] == torch.arange(case.k_len) // self.block_size).any(3)
        return seen.repeat_interleave(case.heads // seen.shape[1], 1)


def random_indices(case, block_size, count, query_block=1, rows=None, groups=None, seed=0):
    """Among these are negative, repeated and future blocks, and blocks past the last."""
    shape = rows or case.batch, groups or case.kv_heads, math.ceil(case.q_len / query_block), count
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(-1, math.ceil(case.k_len / block_size) + 1, shape, generator=generator)
    indices[:, :, ::3, -1] = indices[:, :, ::3, 0]
    indices[:, :, 1::7, 0] = torch.tensor([2**32, -(2**32), 2**31 // block_size + 1, 2**62])[seed % 4]
    return indices


def with_selection(case, block_size, count, query_block=1, join=operator.and_, **options):
    case.selection = Selection(
        random_indices(case, block_size, count, query_block, **options), block_size, query_block, join
    )
    return case


@dataclass
class Case:
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    q_len: int = 256
    k_len: int = 256
    head_size: int = 32
    value_size: int = 32
    dtype: torch.dtype = torch.float32
    mask: object = None
    predicate: object = None
    ids: object = None  # a pair of tensors
    sinks: object = None
    stats: bool = True
    gain: float = 1.0  # on q
    options: dict = field(default_factory=dict)  # scale and softcap
    captured: dict = field(default_factory=dict)  # tensors by name; the floating-point ones are trained
    mods: object = None  # takes those by name, and gives a mask_mod and a score_mod, or None for either
    coarse: bool = False  # q and k are multiples of 1/4, so that every dtype multiplies them exactly
    selection: object = None  # a Selection, which is joined to `mask`
    in_padding: object = None  # what `actual` finds in each padded token and its cotangents

    def visible(self):
        h, i, j = np.ogrid[: self.heads, : self.q_len, : self.k_len]
        i, rows = i + self.k_len - self.q_len, 1
        if self.ids is not None:
            q_ids, k_ids = (np.asarray(x)[:, None] for x in self.ids)
            earlier = [(ids[..., None] == k_ids[:, :, None]) & (j < at) for ids, at in ((q_ids, i), (k_ids, j.mT))]
            i, j, rows = i.view(Index), j.view(Index), max(len(q_ids), len(k_ids))
            i.rank, j.rank = earlier[0].sum(3, keepdims=True) + np.minimum(i, 0), earlier[1].sum(3)[:, :, None]
        allowed = True if self.predicate is None else self.predicate(h, i, j)
        visible = torch.tensor(np.broadcast_to(allowed, (rows, self.heads, self.q_len, self.k_len)))
        if self.selection is not None:
            visible = self.selection.join(self.selection.visible(self), visible)
        if self.ids is None:
            return visible
        q_ids, k_ids = self.ids[0][:, None, :, None], self.ids[1][:, None, None, :]
        return visible & (q_ids == k_ids) & (k_ids >= 0)

    def tensors(self):
        """q, k, v, and the cotangents of out and lse."""
        generator = torch.Generator().manual_seed(0)
        q_rows, k_rows = (self.batch, self.heads, self.q_len), (self.batch, self.kv_heads, self.k_len)
        sizes = self.head_size, self.head_size, self.value_size, self.value_size
        shapes = [(*rows, size) for rows, size in zip((q_rows, k_rows, k_rows, q_rows), sizes, strict=True)]
        q, *rest = (torch.randn(shape, generator=generator) for shape in [*shapes, q_rows])
        if self.coarse:
            q, rest[0] = ((x * 4).round() / 4 for x in (q, rest[0]))
        return [x.to(self.dtype) for x in (q * self.gain, *rest)]

    def spoiled_tensors(self):
        """The same, with `in_padding` at each padded token."""
        if self.ids is None or self.in_padding is None:
            return self.tensors()
        q_pad, k_pad = ((ids < 0)[:, None, :, None] for ids in self.ids)
        value = torch.finfo(self.dtype).max if self.in_padding == "max" else self.in_padding
        padded = q_pad, k_pad, k_pad, q_pad, q_pad[..., 0]
        return [x.masked_fill(where, value) for x, where in zip(self.tensors(), padded, strict=True)]


def causal_case(**fields):
    return Case(**{"mask": masks.causal(), "predicate": lambda h, i, j: j <= i, **fields})


def random_case(seed, **fixed):
    rng = random.Random(seed)
    kv_heads, k_len = rng.choice([1, 2, 3]), rng.choice([1, 77, 128, 129, 256, 300, 384, 577, 640])
    head_size = rng.choice([8, 32, 64, 80, 128])
    case = Case(
        batch=rng.choice([1, 2]),
        heads=kv_heads * rng.choice([1, 2, 3]),
        kv_heads=kv_heads,
        q_len=rng.choice([k_len, k_len, k_len, rng.randint(1, 400)]),
        k_len=k_len,
        head_size=head_size,
        value_size=rng.choice([head_size, head_size, 24]),
        dtype=rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16]),
        stats=rng.random() < 0.5,
        options={"scale": rng.choice([None, None, 0.2, -0.1]), "softcap": rng.choice([None, None, 1.5, 50.0, 100.0])},
    )
    vars(case).update(fixed)
    if rng.random() < 0.9:
        case.mask, case.predicate = random_mask(rng, case.heads, case.k_len)
    if rng.random() < 0.6:
        ids = random_ids(rng, case.batch, max(case.q_len, case.k_len))
        case.ids = ids[:, -case.q_len :], ids[:, -case.k_len :]
    if rng.random() < 0.25:
        case.sinks = torch.linspace(-2, 5, case.heads)
    if rng.random() < 0.3:
        add_random_mods(case, rng)
    return case


def add_random_mods(case, rng):
    """A mask_mod, a score_mod or both, each of which may read a tensor."""
    n, longest = rng.randint(2, 200), max(case.q_len, case.k_len)
    mask_mods = [
        lambda x: None,
        lambda x: lambda b, h, i, j: (i // n + j // 7 + b + h) % 3 != 0,
        lambda x: lambda b, h, i, j: (x[b, i] > x[b, j]) | (j < n),
    ]
    score_mods = [
        lambda x: lambda s, b, h, i, j: s * torch.sigmoid(x[b, j]) + x[0, i] * (i > j),
        lambda x: lambda s, b, h, i, j: s + x[b, (i - j).abs()] / (1 + h),
    ]
    mask_mod, score_mod = rng.choice(mask_mods), rng.choice(score_mods)
    x = torch.randn(case.batch, longest, generator=torch.Generator().manual_seed(n))
    case.captured = {"x": x.to(torch.promote_types(case.dtype, torch.float32))}
    case.mods = lambda x: (mask_mod(x), score_mod(x))


def _results(case, tensors, attend, place):
    """Outputs and gradients by name. `place` makes each input from its CPU value."""
    q, k, v, d_out, d_lse = tensors
    named = {"q": q, "k": k, "v": v} | ({} if case.sinks is None else {"sinks": case.sinks})
    leaves = {name: place(x).detach().requires_grad_() for name, x in named.items()}
    captured = {name: place(x).detach().requires_grad_(x.is_floating_point()) for name, x in case.captured.items()}
    out, lse, max_logit = attend(*(case.mods(**captured) if case.mods else (None, None)), **leaves)
    leaves |= {name: x for name, x in captured.items() if x.requires_grad}
    results, loss = {"out": out}, (out * place(d_out)).sum()
    if case.stats:
        results |= {"lse": lse, "max_logit": max_logit}
        loss = loss + (lse.masked_fill(lse == -math.inf, 0) * place(d_lse)).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return results | {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}


def expected(case, kept=None):
    def attend(mask_mod, score_mod, q, k, v, sinks=None):
        visible = case.visible() & (on_all_pairs(mask_mod, (*q.shape[:3], case.k_len)) if mask_mod else True)
        return dense_attention(q, k, v, visible, sinks=sinks, kept=kept, score_mod=score_mod, **case.options)

    return _results(case, case.tensors(), attend, lambda x: x.double() if x.is_floating_point() else x)


def actual(case, device="cpu", **options):
    def reordered(x, dim, back=False):
        """Into the order that a balanced sharding takes, or back."""
        if not getattr(options.get("sharding"), "balanced", False):
            return x
        order = torch.tensor(options["sharding"].token_order(x.shape[dim]))
        return x.index_select(dim, (order.argsort() if back else order).to(x.device))

    ids = None if case.ids is None else tuple(reordered(x, 1).to(device) for x in case.ids)

    def attend(mask_mod, score_mod, q, k, v, sinks=None):
        qkv = (reordered(x, 2) for x in (q, k, v))
        arguments = {"mask": case.mask, "segment_ids": ids, "sinks": sinks, **case.options, **options}
        arguments["score_mod"] = score_mod
        if (own := case.selection) is not None:
            chosen = masks.selected(reordered(own.indices, 2).to(device), own.block_size, own.query_block)
            arguments["mask"] = own.join(chosen, masks.prefix(case.k_len) if case.mask is None else case.mask)
        if mask_mod:
            mask = arguments["mask"]
            arguments["mask"] = masks.from_mod(mask_mod) if mask is None else mask & masks.from_mod(mask_mod)
        if case.stats:
            return [reordered(x, 2, back=True) for x in megattn.attention_with_stats(*qkv, **arguments)]
        return reordered(megattn.attention(*qkv, **arguments), 2, back=True), None, None

    results = _results(case, case.spoiled_tensors(), attend, lambda x: x.to(device))
    if device == "xla":
        import torch_xla

        torch_xla.sync()
    assert results["out"].dtype == case.dtype
    return results


def assert_close(got, want, dtype):
    """Each error is measured against the largest expected value of its array, or 1.

    A huge lse or max_logit would make that meaningless for the other rows, so it is compared on its own.
    """
    assert got.keys() == want.keys()
    for name, wanted in want.items():
        found, wanted, message = got[name].detach().cpu().double(), wanted.detach(), f"{name}: {{}}".format
        if name in ("lse", "max_logit"):
            huge = wanted.abs() > 1e4
            torch.testing.assert_close(found[huge], wanted[huge], atol=0, rtol=1e-6, msg=message)
            found, wanted = found.masked_fill(huge, 0), wanted.masked_fill(huge, 0)
        size = max(1.0, wanted.abs().max().item())
        torch.testing.assert_close(found, wanted, atol=TOLERANCE[dtype] * size, rtol=0, msg=message)


def check(case, device="cpu", **options):
    assert_close(actual(case, device, **options), expected(case), case.dtype)
