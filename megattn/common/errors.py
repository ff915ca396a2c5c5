"""Defines the error that the command line prints as one message with no traceback, and helpers that word it."""

from __future__ import annotations

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """A mistake in the user's settings, files or installation. The message names the bad value and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for an error message: the choice closest to `word`, or all the choices if none is close."""
    choices = list(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {near[0]}?" if near else f"the choices are {', '.join(choices)}"


def missing_extra(feature: str, extra: str, cause: ImportError) -> InputError:
    return InputError(
        f"{feature} needs the {extra} extra ({cause}): pip install '.[{extra}]' in megattn's checkout, "
        f"or 'megattn[{extra}]' in the environment where it is installed"
    )


@contextlib.contextmanager
def writing(path: object, setting: str) -> Iterator[None]:
    """Turns an OSError into a message that names `path`, and the `setting` that chooses where it lies."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} could not be written ({error}): {remedy(error, setting)}") from None


def remedy(error: OSError, setting: str) -> str:
    first = "free some space there" if error.errno in _FULL else "make sure that you may write there"
    return f"{first}, or set {setting} to another folder"
