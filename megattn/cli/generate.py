"""`megattn generate RUN_DIR [--prompt TEXT] [key=value ...]` continues a text, or answers it, with a checkpoint."""

from __future__ import annotations

import argparse
import dataclasses
import sys

from megattn.cli.common import CONTROL, add_model_arguments, on_the_device
from megattn.common.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "sample.temperature=0")
    parser.add_argument("--prompt", metavar="TEXT", help="sets sample.prompt, with no need to quote it as YAML")


def run(arguments: argparse.Namespace) -> int:
    if arguments.prompt is not None and any(each.startswith("sample.prompt=") for each in arguments.overrides):
        raise InputError("--prompt and sample.prompt both give the prompt: remove one")
    with on_the_device():
        from megattn.data.load import vocab_size
        from megattn.data.tokenizer import load_tokenizer
        from megattn.training.sample import generate, prompt_of
        from megattn.training.start import config_of, describe, running

        config = config_of(arguments.model, arguments.overrides)
        if config.data.tokenizer is None:
            raise InputError(f"{arguments.model} names no tokenizer: set data.tokenizer to the one that made its data")
        sample = config.sample
        if not sample.tokens and "sample.tokens=0" not in arguments.overrides:  # The run itself took no sample.
            sample = dataclasses.replace(sample, tokens=type(sample).tokens)
        if arguments.prompt is not None:
            sample = dataclasses.replace(sample, prompt=arguments.prompt)

        with running(dataclasses.replace(config, sample=sample)) as (runtime, config):
            assert runtime.pretrained is not None and config.data.tokenizer is not None
            if runtime.hosts.is_first:
                print(*describe(runtime.pretrained, runtime.config, "Generating with"), sep="\n", file=sys.stderr)
            tokenizer = load_tokenizer(config.data.tokenizer, config.data.add_special_tokens)
            is_given = any(each.startswith("data.seq_length=") for each in arguments.overrides)
            limit = config.data.seq_length if is_given else runtime.pretrained.published()["max_position_embeddings"]
            prompt = prompt_of(runtime.config, tokenizer, limit)
            text = generate(runtime.build_model(vocab_size(config, tokenizer)), prompt, tokenizer, runtime)
            if runtime.hosts.is_first:
                print(CONTROL.sub("?", text) if sys.stdout.isatty() else text)
    return 0
