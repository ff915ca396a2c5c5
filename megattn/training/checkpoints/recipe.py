"""What a checkpoint keeps beside its tensors, so that it can be used without its config file and its source."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from megattn.common.errors import InputError
from megattn.training.checkpoints.storage import TOKENIZER, Damaged, Folder

RECIPE_VERSION = 1


class Recipe(NamedTuple):
    config: dict[str, Any]  # every key of the run
    inherited: dict[str, Any] | None  # the keys that model.init_from supplied, before the user's own overrode them
    published: dict[str, Any]  # what an export passes on from the Hugging Face model that the weights descend from
    tokenizer_crc32: int | None  # the checksum of the tokenizer's files, or None if it needs no files
    sources: dict[str, int] | None = None  # the checksums of the local folders that the run began from, by their keys

    def stored(self) -> dict[str, Any]:
        return {"version": RECIPE_VERSION, **self._asdict()}

    def read_tokenizer(self, folder: Folder) -> bytes | None:
        """Returns the zip file that holds the tokenizer."""
        if self.tokenizer_crc32 is None:
            return None
        try:
            content: bytes = folder.fs.cat_file(folder.file(TOKENIZER))
        except FileNotFoundError:
            raise Damaged(f"{TOKENIZER} is missing") from None
        if zlib.crc32(content) != self.tokenizer_crc32:
            raise Damaged(f"{TOKENIZER} fails its checksum")
        return content


def recipe_in(index: dict[str, Any], folder: Folder) -> Recipe | None:
    """Returns a checkpoint's recipe, or None if it is from a release that kept none."""
    if (stored := index.get("recipe")) is None:
        return None
    if stored["version"] > RECIPE_VERSION:
        raise InputError(
            f"{folder} has recipe version {stored['version']}, but this megattn reads up to {RECIPE_VERSION}: "
            "upgrade it"
        )
    return Recipe(*map(stored.get, Recipe._fields))
