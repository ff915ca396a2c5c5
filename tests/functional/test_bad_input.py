"""`attention()` refuses bad input by value, before any back end runs."""

import math

import pytest
import torch

import megattn
from megattn import masks
from megattn.hardware.environment import attached_tpu

Q, KV, IDS = torch.zeros(2, 4, 8, 16), torch.zeros(2, 2, 8, 16), torch.zeros(2, 8, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": Q[0]}, r"q is \(4, 8, 16\)"),
        ({"q": Q.numpy()}, "q must be a torch tensor, got ndarray"),
        ({"q": Q[:, :3]}, "the 2 KV heads must divide the 3 query heads"),
        ({"q": Q[..., :8]}, r"same head size, but q is \(2, 4, 8, 8\)"),
        ({"q": Q[:1]}, "q's batch size 1"),
        ({"v": KV[:, :, :7]}, r"v is \(2, 2, 7, 16\)"),
        ({"k": KV.int()}, "got torch.int32"),
        ({"v": KV.bfloat16()}, "got torch.float32, torch.float32 and torch.bfloat16: cast them, or use torch.autocast"),
        ({"k": KV.to("meta")}, "k is on meta but q is on cpu"),
        ({"mask": torch.ones(8, 8, dtype=torch.bool)}, "got Tensor; give padding as negative segment_ids"),
        ({"mask": masks.per_head([masks.causal()] * 2)}, "2 masks for 4 query heads"),
        ({"segment_ids": IDS[:, :7]}, r"must have shape \(2, 8\), got \(2, 7\)"),
        ({"segment_ids": IDS.bool()}, "torch.bool; turn a padding mask into ids"),
        ({"q": Q[:, :, :3], "segment_ids": IDS}, "with 3 queries and 8 keys, segment_ids must be a pair"),
        ({"softcap": -1}, "softcap must be positive and finite, or None for no cap, got -1"),
        ({"softcap": 0}, "got 0"),
        ({"softcap": math.nan}, "got nan"),
        ({"softcap": "50"}, "softcap must be a Python number, got '50'"),
        ({"scale": math.inf}, "scale must be finite.* got inf"),
        ({"dropout": 1.0}, "below 1, got 1.0"),
        ({"sinks": torch.zeros(2)}, r"shape \(4,\), one logit per query head, got \(2,\)"),
        ({"sharding": "data"}, "must be a megattn.Sharding.* got str"),
        ({"backend": "flash"}, "must be one of auto, pallas.* got 'flash'"),
        ({"tiling": megattn.Tiling()}, "tiling is for the back end 'pallas', not 'blockwise'"),
        ({"q": Q.double(), "k": KV.double(), "v": KV.double(), "backend": "pallas"}, "'pallas' has no float64"),
    ],
)
def test_the_message_names_the_value(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        megattn.attention(**{"q": Q, "k": KV, "v": KV} | change)


@pytest.mark.parametrize(
    ("devices", "chip"),
    [
        ([("0x8086", "0x060000", "0x1237"), ("0x1ae0", "0x020000", "0x0042")], None),  # a cloud machine's network card
        ([("0x1ae0", "0x020000", "0x0042"), ("0x1ae0", "0xff0000", "0x006f")], "v6e"),
        ([("0x1ae0", "0x120000", "0x0999")], "PCI device 0x0999"),
    ],
)
def test_a_tpu_is_told_from_other_devices(devices, chip, tmp_path):
    for slot, values in enumerate(devices):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "class", "device"), values, strict=True):
            (tmp_path / str(slot) / name).write_text(value + "\n")
    assert attached_tpu(tmp_path) == chip
