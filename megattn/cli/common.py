"""The arguments and the set-up that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from megattn.common.errors import InputError
from megattn.hardware.chips import CHIPS

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|RESOURCE_EXHAUSTED", re.I)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.
_LESS_AT_ONCE = "raise train.accumulation_steps, set model.recompute=true, or lower data.seq_length or the model's size"
_SMALLER_TILES = "set smaller blocks in model.attention.tiling, or leave it unset"


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    # Import late, because `megattn bench` also runs where OmegaConf is not installed.
    from megattn.config.loader import shipped_configs

    parser.add_argument(
        "config", help=f"a YAML file, or a config that ships with megattn: {', '.join(shipped_configs())}"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.steps=100")


def add_model_arguments(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "model", metavar="RUN_DIR", help="a run, a checkpoint, or a Hugging Face model's name or folder"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}")


def choose_chips(asked: list[str] | None, timed: bool) -> list[str]:
    """Returns the chips to measure. Timing needs the chip to be attached, and estimating needs a model of the chip."""
    from megattn.bench import jobs
    from megattn.estimator.kernel import RATES, usual_method

    if not timed:
        for chip in asked or []:
            if chip not in RATES:
                raise InputError(f"{chip} can only be timed on the chip itself; the estimator knows {', '.join(RATES)}")
            if CHIPS[chip].pipeline is None and usual_method() == "layout":
                raise InputError(f"only the TPU compiler has a model of {chip}: pip install 'megattn[xla]' for libtpu")
        return list(dict.fromkeys(asked or ["v5e", "v6e"]))
    kind = jobs.attached_chip()
    attached = [name for name, chip in CHIPS.items() if kind in chip.device_kinds]
    if not attached or set(asked or attached) != set(attached):
        wanted = " and ".join(asked) if asked else f"any of {', '.join(CHIPS)}"
        raise InputError(f"this machine has a {kind}, so it cannot time {wanted}: add --estimate")
    return attached


def make_room(path: Path) -> None:
    """Creates the folder of an output file, so that a bad path fails now and not after minutes of measuring."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file")
    path.parent.mkdir(parents=True, exist_ok=True)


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
