"""The error that the command line shows as one message, with no traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A fault in the user's settings, files or installation. The message names the value and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest choice as a question, or all of them when none is near."""
    choices = list(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {near[0]}?" if near else f"the choices are {', '.join(choices)}"


def missing_extra(feature: str, extra: str, cause: ImportError) -> InputError:
    return InputError(
        f"{feature} needs the {extra} extra ({cause}): pip install '.[{extra}]' in megattn's checkout, "
        f"or 'megattn[{extra}]' in the environment where it is installed"
    )
