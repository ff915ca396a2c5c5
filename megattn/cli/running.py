"""What the commands that run a model share."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from megattn.common.errors import InputError

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED", re.I)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.
_LESS_AT_ONCE = "raise train.accumulation_steps, set model.recompute=true, or lower data.seq_length or the model's size"
_SMALLER_TILES = "set smaller blocks in model.attention.tiling, or leave it unset"


@contextlib.contextmanager
def on_the_device() -> Iterator[None]:
    """Sets torch's threads up, and words a lack of memory. Enter it before torch is imported."""
    # This variable is read when torch loads. By default idle threads spin, which makes a step many times slower as soon
    # as a core is shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Only the text tells. The TPU compiler's error reaches Python as a ValueError.
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        cause = str(error).partition("\n")[0][:300]
        raise InputError(f"out of memory ({cause}): {_SMALLER_TILES if 'vmem' in cause else _LESS_AT_ONCE}") from None
