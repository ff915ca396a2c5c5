"""What the commands that run a model share."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from megattn.common.errors import InputError

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED", re.I)


@contextlib.contextmanager
def on_the_device() -> Iterator[None]:
    """Sets torch's threads up, and words a lack of memory. Enter it before torch is imported."""
    # This variable is read when torch loads. By default idle threads spin, which makes a step many times slower as soon
    # as a core is shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch and XLA signal "out of memory" only in the error's text
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise InputError(
            f"out of memory ({str(error).partition(chr(10))[0][:300]}): raise train.accumulation_steps, set "
            "model.recompute=true, or lower data.seq_length or the model's size"
        ) from None
