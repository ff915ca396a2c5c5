"""The `megattn` command. Only the chosen subcommand is imported, so each needs only its own dependencies."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from megattn import __version__
from megattn.common.errors import InputError
from megattn.hardware.environment import use_offline_tpu

# Each module defines `add_arguments(parser)` and `run(arguments)`. The latter returns the exit code.
_COMMANDS = {
    "doctor": ("megattn.cli.doctor", "check the installation, and test attention on the device present"),
    "train": ("megattn.cli.train", "train a GPT from a YAML config"),
    "data": ("megattn.cli.data", "count a config's data, and show examples with their loss marked"),
    "convert": ("megattn.cli.convert", "choose the layers of a pretrained model that can be made sparse"),
    "eval": ("megattn.cli.eval", "measure the validation loss of a run or a checkpoint"),
    "generate": ("megattn.cli.generate", "continue a text with a run or a checkpoint"),
    "export": ("megattn.cli.export", "write a run or a checkpoint as a folder that transformers loads"),
    "check": ("megattn.cli.check", "estimate a training step's memory and time on a TPU slice, with no TPU"),
    "plot": ("megattn.cli.plot", "draw each layer's mask and visited tiles on a real packed row"),
    "tune": ("megattn.cli.tune", "find the fastest kernel for a config's layers and documents"),
    "bench": ("megattn.cli.bench", "compare the kernel with JAX Splash and Tokamax, on a TPU or by estimate"),
}


def main(argv: Sequence[str] | None = None) -> int:
    use_offline_tpu()  # with TorchTPU installed, even importing torch loads libtpu
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="megattn", description="Model-parallel sparse attention for PyTorch.")
    parser.add_argument("--version", action="version", version=f"megattn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run, command=name)
            break  # argparse accepts `key=value` after an option only when the subparser does the parsing alone
    arguments = subparser.parse_intermixed_args(argv[1:]) if argv[:1] == [name] else parser.parse_args(argv)

    try:
        return int(arguments.run(arguments))
    except (InputError, OSError) as error:
        print(f"megattn {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"megattn {arguments.command}: interrupted", file=sys.stderr)
        return 130
