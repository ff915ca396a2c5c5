"""Reads YAML files and `key=value` overrides, builds a checked RunConfig of them, and writes one back as YAML."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.resources
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megattn.common.errors import InputError, suggest
from megattn.common.fields import hints
from megattn.common.files import read_text
from megattn.config.merging import Overrider, check_interpolations, merged
from megattn.config.schema import FORMAT_VERSION, RunConfig
from megattn.layers.config import AttentionConfig
from megattn.models.config import OF_A_CLASS

_FILE_KEYS = ("extends", "version")
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 32  # limits both the nesting of YAML and the length of a chain of `extends`
_WRONG_SPACE = re.compile(r" *(\w+:)?[\t\xa0]")
_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)")


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("megattn._configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@dataclasses.dataclass(frozen=True)
class Draft:
    """A config's keys before they are checked. Those of a pretrained model can still go between `shipped` and `own`."""

    source: str  # names the config in errors
    shipped: dict[str, Any]
    own: dict[str, Any]  # of the user's files
    overrides: Sequence[str]

    def select(self, key: str, default: Any = None) -> Any:
        with _reporting(self.source):
            return OmegaConf.select(self._early_tree, key, default=default, throw_on_resolution_failure=False)

    def given(self) -> dict[str, Any]:
        """Returns the keys that the user has set, in files or as overrides."""
        overridden: Any = OmegaConf.to_container(OmegaConf.from_dotlist(self._early()))
        return merged(self.own, overridden)

    def build(self, inherited: dict[str, Any] | None = None) -> RunConfig:
        with _reporting(self.source):
            values = merged(merged(self.shipped, _escaped(inherited or {})), self.own)
            config: RunConfig = _build(RunConfig, _resolved(_tree(values, self.overrides)), "")
            return config

    @functools.cached_property
    def _early_tree(self) -> DictConfig:
        return _tree(merged(self.shipped, self.own), self._early())

    def _early(self) -> list[str]:
        """An override of one entry of layer_pattern has to wait until the pattern is known."""
        return [x for x in self.overrides if not x.startswith(("model.layer_pattern.", "model.layer_pattern["))]


def read_draft(name: str, overrides: Sequence[str]) -> Draft:
    path = _find(name, Path())
    with _reporting(str(path)):
        return Draft(str(path), *_read(path, ()), overrides)


def draft_of(defaults: dict[str, Any], overrides: Sequence[str], source: str) -> Draft:
    """Like `read_draft`, with literal values in place of a shipped config."""
    return Draft(source, _escaped(defaults), {}, overrides)


def read_keys(path: Path) -> dict[str, Any]:
    """Returns the keys that a file sets, without opening its `model.init_from`."""
    with _reporting(str(path)):
        return _resolved(_tree(merged(*_read(path, ())), ()))


def _tree(values: dict[str, Any], overrides: Sequence[str]) -> DictConfig:
    check_interpolations(values)
    tree = OmegaConf.create(values)
    _override(tree, overrides)
    return tree


def _resolved(tree: DictConfig) -> Any:
    return OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)


def dump_config(config: RunConfig) -> str:
    """Returns YAML that loads back as `config`, with every default written out."""
    values = dataclasses.asdict(config)
    del values["model"]["attention"]["mask"]
    if config.model.transformers is not None:
        values["model"] = {key: x for key, x in values["model"].items() if key in OF_A_CLASS}
        values["model"]["attention"] = {key: x for key, x in values["model"]["attention"].items() if key in OF_A_CLASS}
    return OmegaConf.to_yaml({"version": FORMAT_VERSION, **_escaped(values)})


def dump_keys(keys: dict[str, Any]) -> str:
    """Returns YAML for keys as a user would write them, with any interpolations left in."""
    return yaml.safe_dump(json.loads(json.dumps(keys)), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _escaped(value: Any) -> Any:
    """Returns `value` with each literal `${` escaped, so that OmegaConf does not read it as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _find(name: str, folder: Path, child: Path | None = None) -> Path:
    """Returns the path of the config called `name`. `child` is the file that extends this config, if there is one.

    A file in `folder` wins over a shipped config of the same name, unless that file is `child` itself.
    """
    path, shipped = folder / Path(name).expanduser(), shipped_configs()
    if path.is_file() and not (child and name in shipped and path.samefile(child)):
        return path
    if name in shipped:
        return shipped[name]
    source = f"{child}: extends: " if child else ""
    raise InputError(f"{source}{path} is no file and no shipped config; {suggest(Path(name).stem, shipped)}")


def _read(path: Path, children: tuple[Path, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads one config file and those that it extends. Returns the shipped files' keys, and the user's own."""
    if any(map(path.samefile, children)) or len(children) > _MAX_DEPTH:
        chain = " -> ".join(map(str, (*children, path)))
        raise InputError(f"extends must have no cycle, and at most {_MAX_DEPTH} levels: {chain}")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} has {path.stat().st_size} bytes, but a config may have at most {_MAX_BYTES}")
    text = read_text(path)
    with _reporting(str(path)):
        if not _scan(text):
            raise ValueError("a config must be a mapping of keys to values, such as `extends: tiny`")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
        _check_version(values.pop("version", FORMAT_VERSION))
        parent = values.pop("extends", None)
        if parent is not None and not isinstance(parent, str):
            raise ValueError(f"extends must name one file or shipped config, got {parent}")
        _check_keys(RunConfig, values, "")
        if isinstance(model := values.get("model"), dict) and isinstance(by_number := model.get("layer_changes"), dict):
            model["layer_changes"] = {str(key): x for key, x in by_number.items()}  # as overrides spell them
        shipped, own = ({}, {}) if parent is None else _read(_find(parent, path.parent, path), (*children, path))
        if not own and any(map(path.samefile, shipped_configs().values())):
            return merged(shipped, values), own
        return shipped, merged(own, values)


def _scan(text: str) -> bool:
    """Returns whether the YAML text holds a mapping. Raises on deep nesting, and on numbers that YAML would misread."""
    depth, is_mapping = 0, False
    for event in _events(text):
        is_mapping |= depth == 0 and isinstance(event, yaml.MappingStartEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        mark: Any = event.start_mark
        if depth > _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested over {_MAX_DEPTH} deep", problem_mark=mark)
        if isinstance(event, yaml.ScalarEvent) and event.style is None and _OCTAL_OR_BASE_60.fullmatch(event.value):
            problem = f"YAML reads {event.value} as octal or base 60: write a plain decimal number, or quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
    return is_mapping


def _events(text: str) -> Iterator[yaml.Event]:
    """Yields the YAML parser's events, with a clearer error for a tab or a no-break space.

    The parser's own message mentions the wrong kind of space only in passing, and often points at a later line.
    """
    try:
        yield from yaml.parse(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")[: error.problem_mark.line + 1] if error.problem_mark else []
        for number in range(max(len(lines) - 2, 0), len(lines)):
            if _WRONG_SPACE.match(lines[number]):
                problem = "a tab or a no-break space indents this line or follows its key: use plain spaces"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=yaml.Mark("", 0, number, 0, None, 0)) from None
        raise


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"version must be a positive integer, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(f"version {version} is newer than this megattn reads, {FORMAT_VERSION}: upgrade megattn")


def _override(tree: DictConfig, overrides: Sequence[str]) -> None:
    """Applies the `key=value` overrides in order, so that a later override wins over one that a script supplied."""
    overrider = Overrider(tree)
    for override in overrides:
        with _reporting(f"override {override!r}", lines=False):
            key, _, value = override.partition("=")
            if not key or not value:
                raise ValueError("write key=value with no spaces, such as train.steps=100, or key=null for no value")
            _scan(value)
            check_interpolations(OmegaConf.to_container(OmegaConf.from_dotlist([override])))
            overrider.apply(override)
            _check_keys(RunConfig, values := OmegaConf.to_container(tree), "")
            check_interpolations(values)


@contextlib.contextmanager
def _reporting(source: str, lines: bool = True) -> Iterator[None]:
    """Turns any error from the parsers and checks into an InputError whose message starts with `source`."""
    try:
        yield
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if lines and error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        key = getattr(error, "full_key", None)
        raise InputError(f"{source}: {f'{key}: ' if key else ''}{str(error).splitlines()[0]}") from None


def _check_keys(cls: type, values: Any, prefix: str) -> None:
    if not isinstance(values, dict):
        return  # this may be an interpolation, and `_build` checks the value once it is resolved
    for key, value in values.items():
        if cls is AttentionConfig and key == "mask":
            raise ValueError(
                f"{prefix}mask takes a Python object: in a config, use window_size, first_tokens and chunk_size"
            )
        if key not in hints(cls):
            raise ValueError(f"unknown key {prefix}{key}; {_suggest_key(str(key), cls, prefix)}")
        if key in _sections(cls):
            _check_keys(_sections(cls)[key], value, f"{prefix}{key}.")
        elif key in ("layer_pattern", "layer_changes") and isinstance(value, list | dict):
            for index, changes in value.items() if isinstance(value, dict) else enumerate(value):
                _check_keys(AttentionConfig, changes, f"{prefix}{key}.{index}.")


def _suggest_key(key: str, cls: type, prefix: str) -> str:
    elsewhere = [known for known in _all_keys(RunConfig, "") if f".{known}".endswith(f".{key}")]
    if elsewhere:
        return f"did you mean {' or '.join(elsewhere)}?"
    if not prefix and key in _FILE_KEYS:
        return "it belongs in the file, not on the command line"
    return suggest(key, [*hints(cls), *(() if prefix else _FILE_KEYS)])


def _all_keys(cls: type, prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in hints(cls))
    for name, section in _sections(cls).items():
        yield from _all_keys(section, f"{prefix}{name}.")


def _sections(cls: type) -> dict[str, Any]:
    return {name: hint for name, hint in hints(cls).items() if dataclasses.is_dataclass(hint)}


def _build(cls: type, values: Any, prefix: str) -> Any:
    if not isinstance(values, dict):
        raise ValueError(f"{prefix[:-1]} must be a mapping with keys such as {next(iter(hints(cls)))}, got {values!r}")
    _check_keys(cls, values, prefix)
    for field in dataclasses.fields(cls):
        if field.name not in values:
            if field.default is field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{prefix}{field.name} is required: set it, or start from `extends: tiny`")
        elif field.name in _sections(cls):
            values[field.name] = _build(_sections(cls)[field.name], values[field.name], f"{prefix}{field.name}.")
    try:
        return cls(**values)
    except ValueError as error:  # each check's message starts with its field's name
        raise ValueError(f"{prefix}{error}") from None
