"""`megattn export RUN_DIR OUT_DIR` writes a run's newest checkpoint as a folder that transformers loads."""

from __future__ import annotations

import argparse

from megattn.common.imports import require_installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir, its checkpoints, or one step-N folder")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 halves the size, and rounds"
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="the tokenizer to include, in place of the run's own")
    parser.add_argument("--adapter", action="store_true", help="write a run's LoRA for peft, and do not merge it")


def run(arguments: argparse.Namespace) -> int:
    require_installed(("transformers",), "export", "hf")
    from megattn.checkpoint.export import export

    export(arguments.run_dir, arguments.out_dir, arguments.dtype, arguments.tokenizer, print, arguments.adapter)
    return 0
