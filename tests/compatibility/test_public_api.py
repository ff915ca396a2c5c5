"""What programs and configs are written against. A line of public_api.txt may be added, and never changed or removed.

To record additions: python tests/compatibility/test_public_api.py > tests/compatibility/public_api.txt
"""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

import megattn
import megattn.drop_in
import megattn.pallas
from megattn.backends import BACKENDS
from megattn.cli import _COMMANDS
from megattn.common.fields import hints
from megattn.config.schema import RunConfig

# A mask reads these members, and never makes one of the objects.
GIVEN_TO_USERS = {
    "Pairs": ("batch", "head", "query", "key", "position"),
    "Rectangles": ("head", "first_query", "last_query", "first_key", "last_key", "positions"),
}


def arguments(name, function):
    """A line for each, so that one more argument changes no other line."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"#{place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"{name}: {each.name} {where}" + ("" if each.default is each.empty else f" = {each.default!r}")


def names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            continue
        if name in GIVEN_TO_USERS:
            yield from (f"{path}.{member}" for member in GIVEN_TO_USERS[name] if member in {*dir(value), *hints(value)})
            continue
        yield from arguments(path, value)
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            if isinstance(inner, property) and member[0] != "_":
                yield f"{path}.{member}"
            elif inspect.isroutine(inner) and member[0] != "_":
                yield from arguments(f"{path}.{member}", getattr(value, member))


def config_keys(cls, prefix=""):
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(kind := hints(cls)[field.name]):
            yield from config_keys(kind, f"{prefix}{field.name}.")
        else:
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            yield f"config {prefix}{field.name}{default}"


def flags():
    for command, (module, _) in _COMMANDS.items():
        importlib.import_module(module).add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield from (f"megattn {command} {(action.option_strings or [action.dest])[0]}" for action in parser._actions)


def surface():
    modules = megattn, megattn.masks, megattn.mods, megattn.swap, megattn.pallas, megattn.backends, megattn.drop_in
    lines = [line for module in modules for line in names(module)]
    return [*lines, *(f"backend {name}" for name in BACKENDS), *config_keys(RunConfig), *flags()]


def test_the_public_surface_is_the_recorded_one():
    recorded, now = set(Path(__file__).with_name("public_api.txt").read_text().splitlines()), set(surface())
    assert not recorded - now, "these were released, and must keep working"
    assert not now - recorded, "these are new: record them, or make them private"


if __name__ == "__main__":
    print(*surface(), sep="\n")
