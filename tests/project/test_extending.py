"""The worked examples of docs/architecture.md run, and give what the float64 reference gives."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch

import megattn
from megattn import masks
from megattn.backends.registry import REGISTERED

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text().partition("## Extending")[2]


@pytest.fixture(scope="module")
def examples():
    variables = {"__name__": __name__}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S):
        exec(compile(code, "architecture.md", "exec"), variables)
    yield variables
    del REGISTERED["sdpa"]


@pytest.mark.parametrize("backend", ["blockwise", "pallas", "sdpa"])
def test_the_mask_on_the_built_in_back_ends_and_on_the_example_one(examples, backend):
    mask = examples["Dilated"](4, 100) | masks.prefix(2)

    def predicate(h, i, j):
        return (j <= i) & (i - j <= 100) & ((i - j) % 4 == 0) | (j < 2)

    oracle.check(oracle.Case(q_len=300, k_len=420, mask=mask, predicate=predicate, stats=False), backend=backend)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"softcap": 5.0}, "softcap"),
        ({"dropout": 0.1}, "dropout"),
        ({"sinks": torch.zeros(2)}, "lse"),
        ({"segment_ids": torch.zeros(1, 512, dtype=torch.int32)}, "segment_ids"),
        ({"score_mod": lambda score, *_: -score}, "score_mod"),
        ({"mask": masks.from_mod(lambda b, h, i, j: torch.ones(512, dtype=torch.bool)[j])}, "captured"),
    ],
)
def test_the_back_end_is_never_given_what_it_did_not_list(examples, options, feature):
    with pytest.raises(ValueError, match=f"backend 'sdpa' has no {feature}: use backend='pallas' or"):
        megattn.attention(*(examples[name] for name in "qkv"), backend="sdpa", **options)


def test_the_swapped_family_keeps_documents_apart(examples):
    own, x = megattn.swap.restore(examples["model"]), examples["x"]
    torch.testing.assert_close(examples["swapped"], torch.cat([own(x[:, :4]), own(x[:, 4:])], 1))


def test_the_operand_takes_four_files_and_reaches_the_kernel_through_every_bridge(tmp_path):
    shutil.copytree(ROOT / "megattn", tmp_path / "megattn", ignore=shutil.ignore_patterns("__pycache__"))
    _, *parts = re.split(r"^--- (.*)\n", re.search(r"^```diff\n(.*?)^```", PAGE, re.M | re.S)[1], flags=re.M)
    assert len(parts) == 2 * 4
    for name, changes in zip(parts[::2], parts[1::2], strict=True):
        for hunk in changes.split("@@\n"):
            old, new = ("".join(x[1:] for x in hunk.splitlines(True) if x[0] != sign) for sign in "+-")
            text = (tmp_path / name).read_text()
            assert text.count(old) == 1, old
            (tmp_path / name).write_text(text.replace(old, new))
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, __file__], env=os.environ | {"PYTHONPATH": path}, check=True)


def check_gain():
    """A softcap of 5 with a gain of 2 is a softcap of 10 at twice the scale."""
    import torch_xla.runtime
    from torch_xla.distributed.spmd import Mesh

    torch_xla.runtime.use_spmd()
    case, gain = oracle.causal_case(q_len=512, k_len=512, stats=False), torch.tensor([2.0])
    case.options = {"softcap": 10.0, "scale": 0.4}
    options = {"softcap": 5.0, "scale": 0.2, "backend": "pallas"}
    ring = megattn.Sharding(Mesh(list(range(8)), (2, 2, 2), ("b", "h", "s")), "b", "h", "s", "ring")
    # XLA goes first, since autograd serves only the devices that it knew at its first backward pass.
    got, want = oracle.actual(case, "xla", gain=gain.to("xla"), sharding=ring, **options), oracle.expected(case)
    oracle.assert_close(got, want, case.dtype)
    oracle.assert_close(oracle.actual(case, gain=gain, **options), want, case.dtype)
    with pytest.raises(ValueError, match="gain is for the back end 'pallas', not 'blockwise'"):
        oracle.actual(case, gain=gain)
    with pytest.raises(ValueError, match="no gradient for gain"):
        oracle.actual(case, gain=gain.requires_grad_(), **options)


if __name__ == "__main__":
    check_gain()
