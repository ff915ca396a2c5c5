"""`megattn convert MODEL` chooses the layers to make sparse, and writes a config that distils the result."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from megattn.cli.common import on_the_device
from megattn.common.errors import InputError
from megattn.common.imports import require_installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model's name or folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.path=my_texts/")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--window", type=int, metavar="N", help="a changed layer sees the last N tokens")
    add("--chunk", type=int, metavar="N", help="it sees its own chunk of N tokens")
    add("--moba", type=int, nargs=2, metavar=("SIZE", "BLOCKS"), help="each token chooses BLOCKS blocks of SIZE tokens")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--layers", type=int, metavar="N", help="change so many layers")
    add("--loss", type=float, metavar="NATS", help="change as many as add at most this loss")
    add("--time", type=float, metavar="SHARE", help="change as few as bring the time down to this share, such as 0.8")
    add = parser.add_argument
    add("--first-tokens", type=int, metavar="N", help="beside its window, a layer sees a document's first N tokens")
    add("--rows", type=int, default=1, metavar="N", help="the training rows to measure on (default: 1)")
    add("--retrieval", action="store_true", help="also measure on as many tests of retrieval")
    add("--length", type=int, metavar="N", help="for the time and the cache (default: 4096, or the model's longest)")
    add("--output", type=Path, default=Path("runs/convert"), metavar="DIR", help="(default: runs/convert)")


def run(arguments: argparse.Namespace) -> int:
    require_installed(("transformers",), "convert", "hf")
    numbers = {
        name: getattr(arguments, name) for name in ("window", "chunk", "layers", "first_tokens", "rows", "length")
    }
    for name, value in (numbers | {"moba": arguments.moba and min(arguments.moba)}).items():
        if value is not None and value < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1, got {value}")
    if arguments.first_tokens and not arguments.window:
        raise InputError("--first-tokens is for a window: add --window, or leave it out")
    if arguments.time is not None and not 0 < arguments.time < 1:
        raise InputError(f"--time is a share of the unchanged model's time, above 0 and below 1, got {arguments.time}")
    keys: dict[str, Any]
    if arguments.window:
        keys = {"window_size": [arguments.window - 1, 0]}
        keys |= {"first_tokens": arguments.first_tokens} if arguments.first_tokens else {}
    elif arguments.chunk:
        keys = {"window_size": None, "chunk_size": arguments.chunk}
    else:
        keys = {"selector": {"kind": "moba", "block_size": arguments.moba[0], "blocks": arguments.moba[1]}}
    with on_the_device():
        from megattn.training.conversion import Budget, Conversion

        conversion = Conversion(arguments.model, arguments.overrides, keys, arguments.output.expanduser())
        budget = Budget(arguments.layers, arguments.loss, arguments.time)
        conversion.run(budget, arguments.rows, arguments.retrieval, arguments.length)
    return 0
