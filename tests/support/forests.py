"""Random trees of segments, and what each of their paths gives alone. Nothing here uses megattn."""

import random

import oracle
import torch


def random_forest(seed, length, count=24, depth=8):
    """Ids [length] and parents [count]. Ids are shuffled, and some segments are empty, in pieces or beside padding."""
    rng = random.Random(seed)
    parents, depths = [], []
    for segment in range(count):
        open_ones = [n for n in range(segment) if depths[n] < depth]
        parent = segment - 1 if segment < depth else -1 if rng.random() < 0.1 else rng.choice(open_ones)
        parents.append(parent)
        depths.append(1 if parent < 0 else depths[parent] + 1)
    order, waiting = [], [n for n in range(count) if parents[n] < 0]
    while waiting:  # depth first, breadth first or at random
        segment = waiting.pop([-1, 0, rng.randrange(len(waiting))][seed % 3])
        order += [segment] * (rng.random() > 0.08) + [-1] * (rng.random() < 0.08)
        waiting += [n for n in range(count) if parents[n] == segment]
    order.append(next(n for n in order if n >= 0 and n not in parents))
    cuts = torch.tensor(sorted(rng.sample(range(1, length), len(order) - 1)))
    names = [*rng.sample(range(count), count), -1]
    ids = torch.tensor([names[n] for n in order])[torch.searchsorted(cuts, torch.arange(length), right=True)]
    return ids, torch.tensor([names[parents[names.index(n)]] for n in range(count)])


def random_forests(seed, batch, length, **options):
    return tuple(
        map(torch.stack, zip(*(random_forest(seed + n, length, **options) for n in range(batch)), strict=True))
    )


def paths(ids, parents):
    """Yields a row, the columns of a path, and how many of the last ones are its own segment's."""
    for row, (own, above) in enumerate(zip(ids, parents.expand(len(ids), -1).tolist(), strict=True)):
        for segment in own[own >= 0].unique().tolist():
            chain = [segment]
            while above[chain[0]] >= 0:
                chain.insert(0, above[chain[0]])
            yield row, torch.cat([(own == n).nonzero()[:, 0] for n in chain]), int((own == segment).sum())


def path_by_path(function, ids, parents, *inputs, axis=1):
    """Runs `function` on each path alone, and puts each segment's results in its place. Padding gets zeros."""
    result = None
    for row, columns, count in paths(ids, parents):
        found = function(*(x[row, None].index_select(axis, columns) for x in inputs))[0].movedim(axis - 1, 0)
        result = found.new_zeros(*ids.shape, *found.shape[1:]) if result is None else result
        result = result.index_put((torch.tensor(row), columns[-count:]), found[-count:])
    return result.movedim(1, axis)


def attention_by_path(q, k, v, ids, parents, predicate, **options):
    def alone(q, k, v):
        h, i, j = torch.arange(q.shape[1])[:, None, None], torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
        return oracle.dense_attention(q, k, v, predicate(h, i, j), **options)[0]

    return path_by_path(alone, ids, parents, q, k, v, axis=2)


def with_gradients(out, *leaves):
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    found = torch.autograd.grad(out, leaves, cotangent.to(out.dtype).to(out.device)) if out.requires_grad else ()
    return [x.detach().cpu().double() for x in (out, *found)]


def assert_close(got, want, dtype=torch.float32):
    for a, b in zip(got, want, strict=len(got) > 1):
        torch.testing.assert_close(a, b, atol=oracle.TOLERANCE[dtype] * max(b.abs().max(), 1), rtol=0)
