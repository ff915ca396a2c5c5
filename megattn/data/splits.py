"""Finds the splits of a data set by the rules of the datasets library, and fetches a data set from the Hub."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from megattn.common.errors import InputError, suggest
from megattn.common.imports import require_installed
from megattn.config.data import DataSet
from megattn.data.formats import describes_corpus

CARD = "README.md"
Splits = dict[str, list[str]]  # the names of each split's files, relative to the data set's folder
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_A_FOLDERS_NAME, _IN_A_FILES_NAME = r"(^|[/\-._ 0-9])({})([\-._ 0-9][^/]*)?/", r"(^|[/\-._ 0-9])({})[\-._ 0-9][^/]*$"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def splits_of(names: Sequence[str], card: str, subset: str | None) -> Splits:
    """Returns no split if nothing in the card or the names speaks of one."""
    if (declared := _declared(card, subset)) is not None:
        patterns = {split: [re.compile(glob_translate(x)) for x in each] for split, each in declared.items()}
        if list(declared) != [""]:
            return {split: [x for x in names if any(p.match(x) for p in each)] for split, each in patterns.items()}
        names = [name for name in names if any(pattern.match(name) for pattern in patterns[""])]
    found: Splits = {}
    for name in names:
        if shard := _SHARDED.fullmatch(name):
            found.setdefault(shard[1], []).append(name)
    for rule in (_IN_A_FOLDERS_NAME, _IN_A_FILES_NAME):
        each = {split: [x for x in names if re.search(rule.format(words), x)] for split, words in _WORDS.items()}
        found = found or {split: files for split, files in each.items() if files}
    return found or ({} if declared is None else {"train": list(names)})


def chosen(splits: Splits, names: Sequence[str], settings: DataSet, is_training: bool) -> tuple[list[str], list[str]]:
    """Returns the files to read, and for a training set also those of its validation split."""
    validation = next((splits[name] for name in splits if re.fullmatch(_WORDS["validation"], name)), [])
    if settings.split is not None:
        if settings.split not in splits:
            hint = suggest(settings.split, splits) if splits else "it has no splits, so set data.split=null"
            raise InputError(f"data.split is {settings.split}, but data.path {settings.path} has no such split; {hint}")
        own = splits[settings.split]
        return own, validation if is_training and own != validation else []
    if not is_training and (own := validation or splits.get("test", [])):
        return own, []
    others = {name for split, files in splits.items() if split != "train" for name in files}
    own = [name for name in splits.get("train", ()) if name not in others]
    # In a folder of plain texts, a word such as "train" may just be part of one title.
    if set(splits) <= set(_WORDS) and all(name.endswith((".txt", ".md")) for name in own):
        own = [name for name in names if name not in others]
    if not own:
        raise InputError(
            f"data.path {settings.path} has the splits {', '.join(splits)}, and none is called train: set data.split"
        )
    return own, validation if is_training else []


def _declared(card: str, subset: str | None) -> dict[str, list[str]] | None:
    """Returns the patterns of each split that the card's `configs` lists. The split "" leaves them to the names."""
    front = re.match(r"---\n(.*?)\n---", card, re.S)
    try:
        metadata = yaml.safe_load(front[1]) if front else None
        configs = {x["config_name"]: x for x in (metadata.get("configs") or [] if isinstance(metadata, dict) else [])}
        defaults = [name for name, x in configs.items() if x.get("default") or name == "default" or len(configs) == 1]
        if subset is None and not configs:
            return None
        if (name := subset or next(iter(defaults), None)) not in configs:
            hint = suggest(subset or "", configs) if configs else "it has none, so set data.subset=null"
            raise InputError(f"data.subset is {subset or 'null'}, but must name one of the data set's subsets; {hint}")
        files: Any = configs[name].get("data_files") or "**"
        files = [{"split": key, "path": x} for key, x in files.items()] if isinstance(files, dict) else _listed(files)
        files = files if isinstance(files[0], dict) else [{"split": "train" if files != ["**"] else "", "path": files}]
        folder = PurePosixPath(configs[name].get("data_dir") or "")
        return {str(x["split"]): [str(folder / path) for path in _listed(x["path"])] for x in files}
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError) as error:
        if "configs:" not in (front[1] if front else ""):
            return None
        raise InputError(f"the `configs` in the {CARD} of data.path cannot be read ({error!r}): correct them") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_on_the_hub(entry: str) -> bool:
    """A name such as org/corpus means the Hub only where it could not be a mistyped path."""
    return bool(_REPOSITORY.fullmatch(entry)) and not Path(entry).parent.exists()


def downloaded(name: str, settings: DataSet, is_training: bool) -> str:
    """Fetches the splits that a set needs, and returns their folder. Without a network, the Hub's cache serves."""
    require_installed(("huggingface_hub",), f"data.path {name} is no file or folder, and reading it from the Hub", "hf")
    from huggingface_hub import errors, list_repo_files, snapshot_download

    try:
        try:
            names = [x for x in list_repo_files(name, repo_type="dataset") if not describes_corpus(Path(x))]
        except Exception as error:  # Each HTTP client has its own errors.
            if isinstance(error, errors.HfHubHTTPError):
                raise
            return str(snapshot_download(name, repo_type="dataset", local_files_only=True))
        card = Path(str(snapshot_download(name, repo_type="dataset", allow_patterns=CARD)), CARD)
        splits = splits_of(names, card.read_text(errors="replace") if card.exists() else "", settings.subset)
        wanted = [glob.escape(x) for files in chosen(splits, names, settings, is_training) for x in files]
        return str(snapshot_download(name, repo_type="dataset", allow_patterns=wanted))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"data.path {name} is no file or folder (relative paths start at {Path.cwd()}), and no data set that the "
            f"Hugging Face Hub gave ({cause}): check its spelling, the network and HF_TOKEN"
        ) from None
