"""Defines the benchmark's workloads, and the speed that our kernel should reach on each."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from megattn import masks
from megattn.common.errors import InputError, suggest


@dataclass(frozen=True)
class Workload:
    """The shape of one causal attention call in training, forward and backward, on bf16 arrays [B, H, S, D]."""

    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    length: int = 8192
    head_dim: int = 128
    softcap: float | None = None
    window: int | None = None  # the number of keys that a query sees, including its own
    documents: str | None = None  # "even" draws 512 to 1536 tokens; "web" draws log-normal lengths, mean about 700
    seed: int = 0
    value_dim: int | None = None  # None is `head_dim`

    def __post_init__(self) -> None:
        for name in ("batch", "heads", "kv_heads", "length", "head_dim", "window", "seed", "value_dim"):
            value, least = getattr(self, name), int(name != "seed")
            if (type(value) is not int or value < least) and not (value is None and name in ("window", "value_dim")):
                raise InputError(f"{name} must be an integer of at least {least}, got {value!r}")
        if self.heads % self.kv_heads:
            raise InputError(f"kv_heads={self.kv_heads} must divide heads={self.heads}: set both")
        if self.softcap is not None and not (isinstance(self.softcap, int | float) and 0 < self.softcap < math.inf):
            raise InputError(f"softcap must be a positive number, or left out, got {self.softcap!r}")
        if self.documents not in (None, "even", "web"):
            raise InputError(f"documents must be even or web, or left out, got {self.documents!r}")

    @classmethod
    def parse(cls, text: str) -> Workload:
        """Parses a workload from `key=value,key=value`. The fields that are not named keep their defaults."""
        keys = [field.name for field in dataclasses.fields(cls) if field.name != "seed"]
        values: dict[str, Any] = {}
        for item in text.split(","):
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in values:
                raise InputError(
                    f"a shape gives each key once, as in length=4096,head_dim=64; got {item!r} in {text!r}"
                )
            if key not in keys:
                raise InputError(f"a shape has no key {key!r}: {suggest(key, keys)}")
            try:
                values[key] = {"softcap": float, "documents": str}.get(key, int)(value)
            except ValueError:
                values[key] = value  # `__post_init__` rejects the value, with a message that names the key
        return cls(**values)

    def with_seed(self, seed: int) -> Workload:
        return dataclasses.replace(self, seed=seed) if self.documents else self

    def shapes(self, *rows: int) -> list[tuple[int, ...]]:
        """Returns the shapes of q, k, v and the output, after the leading sizes `rows`."""
        size, value_size = self.head_dim, self.value_dim or self.head_dim
        sizes = (self.heads, size), (self.kv_heads, size), (self.kv_heads, value_size), (self.heads, value_size)
        return [(*rows, heads, self.length, channels) for heads, channels in sizes]

    def mask(self) -> masks.Mask:
        return masks.window(self.window - 1) if self.window else masks.causal()

    def segment_ids(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        rows = []
        for _ in range(self.batch):
            if self.documents == "even":
                lengths = rng.integers(512, 1537, self.length // 512 + 1)
            elif self.documents == "web":
                lengths = 1 + rng.lognormal(6.05, 1.0, self.length).astype(int)
            else:
                lengths = np.array([self.length])
            rows.append(np.searchsorted(np.cumsum(lengths), np.arange(self.length), side="right"))
        return np.array(rows, np.int32)

    def useful_flops(self) -> float:
        """Returns the FLOPs of attention's seven matmuls (two forward, five backward) over the visible pairs only."""
        seen = np.array([np.arange(self.length) - np.searchsorted(row, row) + 1 for row in self.segment_ids()])
        channels = 4 * self.head_dim + 3 * (self.value_dim or self.head_dim)
        return float(2.0 * channels * self.heads * np.minimum(seen, self.window or self.length).sum())


WORKLOADS = {
    "causal": Workload(),
    "softcap": Workload(softcap=50.0),
    "window": Workload(window=1024),
    "documents": Workload(softcap=50.0, documents="even"),
    "web-batch": Workload(batch=4, softcap=50.0, documents="web"),
    "long": Workload(heads=8, kv_heads=2, length=32768, softcap=50.0),
    "gpt2": Workload(batch=8, heads=12, kv_heads=12, length=1024, head_dim=64),
    "latent": Workload(heads=16, kv_heads=16, head_dim=192, value_dim=128),
}

# These are the speed-ups over the best peer that our kernel should reach.
_TARGETS = {
    "causal": {"v5e": 1.18, "v6e": 1.6, "tpu7x": 1.6},
    "softcap": {"v5e": 1.24, "v6e": 1.55},
    "window": {"v5e": 1.95, "v6e": 2.5},
    "documents": {"v5e": 2.7, "v6e": 3.0},
    "web-batch": {"v5e": 2.7, "v6e": 3.0},
    "long": {"v5e": 1.11, "v6e": 1.5},
    "gpt2": {"v5e": 1.85, "v6e": 2.0},
    "latent": {},  # No peer's figure is recorded for it.
}
_OTHER_SHAPES = {"v5e": 1.15, "v6e": 1.4}


def target(name: str, chip: str) -> float | None:
    return _TARGETS.get(name, _OTHER_SHAPES).get(chip)
