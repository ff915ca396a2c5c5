"""Finds the files of a Hugging Face model, in a folder or on the Hub. Each is downloaded only when it is needed."""

from __future__ import annotations

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from megattn.common.errors import InputError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelFiles:
    """The files of one model. Those from the Hub all come from the commit of the first one that was asked for."""

    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        self.name, self.folder = name, folder if folder.is_dir() else None
        self._commit: str | None = None

    def find(self, file: str) -> Path | None:
        """Returns the file's local path, or None if the model has no such file."""
        if self.folder is not None:
            return path if (path := self.folder / file).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._commit))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is a gated model: accept its terms at {constants.ENDPOINT}/{self.name}, and then run "
                "`hf auth login` or set HF_TOKEN"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{self.name} is no folder here, and no model on the Hugging Face Hub: check its spelling, or run "
                "`hf auth login` if the model is private"
            ) from None
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.LocalEntryNotFoundError, errors.HTTPError) as error:
            # A mirror of the Hub answers with a plain 404, and offline the cache stands for the model.
            cause = error.__cause__ or error
            is_absent = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND
            if self._commit is not None and (is_absent or constants.is_offline_mode()):
                return None
            raise InputError(
                f"{self.name} is no folder here, and its {file} did not download "
                f"({_first_line(cause)}): check its spelling, the network and HF_TOKEN"
            ) from None
        self._commit = self._commit or path.parent.name
        return path

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}): download it again") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no JSON object: download it again")
        return values


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
