"""Keeps the TPU compiler's programs on disk, so that a resumed run need not compile them again."""

from __future__ import annotations

import os

from megattn.common.cache_folder import cache_folder
from megattn.training.schema import RunConfig
from megattn.training.writing import writing


def keep_compiled_programs(config: RunConfig, variable: str) -> None:
    """Sets the runtime's own variable for its cache, unless the user has. Call it before the first computation."""
    if variable not in os.environ:
        # torch_xla's key leaves out the precision of matmuls, which differs between the two.
        folder = cache_folder() / "compiled" / config.train.precision
        with writing(folder, "$MEGATTN_CACHE"):
            folder.mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(folder)
