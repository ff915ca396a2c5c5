"""A mask that a user writes is right on every back end, or is refused with a message that names the slip."""

from dataclasses import dataclass, field

import numpy as np
import oracle
import pytest
import stand_ins
import torch

import megattn
import megattn.pallas
from megattn import masks

X = torch.randn(1, 2, 300, 8)


@dataclass(frozen=True)
class ByHead(masks.Mask):
    """It has no bounds, and never says that it differs among heads."""

    widths: tuple[int, int]

    def allows(self, pairs):
        return abs(pairs.position - pairs.key) < self.widths[0] + self.widths[1] * pairs.head


class EvenQueries(masks.Mask):
    """It has no fields, and its result does not run along the keys."""

    def allows(self, pairs):
        return pairs.position % 2 == 0


@dataclass(frozen=True)
class Window(masks.Mask):
    """It has the name and the fields of a built-in class."""

    left: int
    right: int

    def allows(self, pairs):
        return pairs.key > pairs.position + self.left

    def bounds(self, area):
        first, last = area.positions
        return masks.Bounds(area.last_key > first + self.left, area.first_key > last + self.left)


CASES = {
    "by head": (ByHead((5, 60)), lambda h, i, j: abs(i - j) < 5 + 60 * h),
    "no fields": (EvenQueries(), lambda h, i, j: i % 2 == 0),
    "a built-in name": (Window(7, 0) | masks.window(7), lambda h, i, j: (j > i + 7) | (j <= i) & (i - j <= 7)),
    "negated": (~Window(7, 0), lambda h, i, j: j <= i + 7),
}


@pytest.mark.parametrize("backend", ["reference", "blockwise", "pallas", "flex"])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_oracle(name, backend):
    mask, predicate = CASES[name]
    with stand_ins.flex_as_on_cuda():
        oracle.check(oracle.Case(1, 2, 1, 200, 300, mask=mask, predicate=predicate), backend=backend)


@pytest.mark.parametrize("backend", ["blockwise", "pallas"])
def test_beside_a_mask_mod_that_reads_a_tensor(backend):
    case = oracle.Case(1, 2, 1, 300, 300, mask=Window(7, 0), predicate=lambda h, i, j: j > i + 7)
    case.captured, case.mods = (
        {"ids": torch.arange(300) // 170},
        lambda ids: (lambda b, h, i, j: ids[i] == ids[j], None),
    )
    oracle.check(case, backend=backend)


def test_from_jax_and_under_torch_compile():
    mask = ByHead((5, 60)) & ~EvenQueries()
    want = megattn.attention(X, X, X, mask, backend="reference")
    compiled = torch.compile(lambda x: megattn.attention(x, x, x, mask), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), want)
    np.testing.assert_allclose(megattn.pallas.attention(*[X.numpy()] * 3, mask), want, atol=1e-5)


def test_a_class_that_is_defined_again_gets_a_kernel_of_its_own():
    for length in (3, 200):

        class First(masks.Mask):
            def allows(self, pairs, length=length):
                return pairs.key < length

        want = megattn.attention(X, X[:, :, :length], X[:, :, :length])
        torch.testing.assert_close(megattn.attention(X, X, X, First(), backend="pallas"), want)


class Mutable(EvenQueries):
    def __init__(self):
        self.width = 3


@dataclass
class Unfrozen(EvenQueries):
    width: int = 3


@dataclass(frozen=True)
class Uncompared(EvenQueries):
    width: int = field(default=3, compare=False)


class NoComparison(masks.Mask):
    def allows(self, pairs):
        return pairs.key % 2


class TooNarrow(Window):
    def bounds(self, area):
        return masks.Bounds(area.last_key > area.first_query + self.left + 20, False)


class TooWide(Window):
    def bounds(self, area):
        return masks.Bounds(True, area.first_key > area.first_query + self.left)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (Uncompared() & masks.causal(), "Uncompared can change, or holds more than its positional fields"),
        (ByHead(torch.tensor([1, 2])), "ByHead.widths is a Tensor.*masks.from_mod"),
        (NoComparison(), "NoComparison.allows must compare the indices.*got int32"),
        (TooNarrow(7, 0), r"allows key \d+ for query \d+, but its bounds say .* see none"),
        (~TooWide(7, 0), r"hides key \d+ for query \d+, but its bounds say .* see all"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_slip_is_named(mask, words):
    with pytest.raises((TypeError, ValueError), match=words):
        megattn.attention(X, X, X, mask)


@pytest.mark.parametrize("make", [Mutable, Unfrozen, lambda: setattr(EvenQueries(), "width", 3)])
def test_a_mask_that_could_change_is_refused_as_it_is_made(make):
    with pytest.raises(TypeError, match=r"can change.*@dataclass\(frozen=True\)"):
        make()
