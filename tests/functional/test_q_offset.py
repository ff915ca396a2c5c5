"""`q_offset` against dense attention."""

import pytest
import torch
from oracle import dense_attention

import megattn
from megattn import masks, mods

MASKS = {
    "causal": (masks.causal(), lambda h, i, j: j <= i),
    "window or prefix": (masks.window(5) | masks.prefix(2), lambda h, i, j: (j <= i) & (j >= i - 5) | (j < 2)),
    "chunks": (masks.chunked(8) & ~masks.window(1), lambda h, i, j: (i // 8 == j // 8) & ((j > i) | (j < i - 1))),
    "by head": (masks.per_head([masks.window(1), masks.window(4)]), lambda h, i, j: (j <= i) & (j >= i - 1 - 3 * h)),
    "mod": (masks.from_mod(lambda b, h, i, j: (i - j) % 3 == 0), lambda h, i, j: (i - j) % 3 == 0),
}
OFFSETS = [11, -2, torch.tensor(0), torch.tensor([30, 7], dtype=torch.int32)]


def check(mask, sees, q_offset, backend, score_mod=None, bias=None):
    q, k, v = (torch.randn(2, 2, length, 8, requires_grad=True) for length in (6, 40, 40))
    shift = torch.as_tensor(q_offset).reshape(-1).expand(2)
    h, i, j = torch.arange(2)[:, None, None], torch.arange(6)[:, None] + shift[:, None, None, None], torch.arange(40)
    shifted = bias and (lambda score, b, h, i, j: score + bias(h, i + shift[b], j))
    want = dense_attention(q.double(), k.double(), v.double(), sees(h, i, j), score_mod=shifted)[0].float()
    got = megattn.attention(q, k, v, mask, score_mod=score_mod, q_offset=q_offset, backend=backend)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), (q, k, v)) for x in (got, want)))


@pytest.mark.parametrize("backend", ["reference", "blockwise"])
@pytest.mark.parametrize("kind", MASKS)
def test_masks_see_the_shifted_queries(kind, backend):
    for q_offset in OFFSETS:
        check(*MASKS[kind], q_offset, backend)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
def test_score_mods_see_them_too(backend):
    check(*MASKS["causal"], OFFSETS[3], backend, lambda s, b, h, i, j: s + 0.01 * i * j, lambda h, i, j: 0.01 * i * j)
    if backend != "pallas":
        check(*MASKS["causal"], 11, backend, mods.Alibi(2), lambda h, i, j: (j - i) / 16.0 ** (h + 1))


@pytest.mark.parametrize(
    ("q_offset", "words"),
    [
        (1.0, "must be an integer"),
        (True, "must be an integer"),
        (torch.tensor(1.0), "got torch.float32"),
        (torch.tensor([1, 2, 3]), r"\(2,\), got \(3,\)"),
        (2**40, "must be from"),
        (torch.tensor(1, device="meta"), "one device"),
    ],
)
def test_bad_offsets_are_refused(q_offset, words):
    x = torch.zeros(2, 1, 4, 8)
    with pytest.raises((TypeError, ValueError), match=words):
        megattn.attention(x, x, x, masks.causal(), q_offset=q_offset)
