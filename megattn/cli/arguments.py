"""The arguments that several commands share."""

from __future__ import annotations

import argparse
from pathlib import Path

from megattn.common.errors import InputError
from megattn.hardware.chips import CHIPS


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    # Import late, because `megattn bench` also runs where OmegaConf is not installed.
    from megattn.training.loader import shipped_configs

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
    from megattn.estimator.kernel import RATES

    if not timed:
        for chip in asked or []:
            if chip not in RATES:
                raise InputError(f"{chip} can only be timed on the chip itself; the estimator knows {', '.join(RATES)}")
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
