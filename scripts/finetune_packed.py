#!/usr/bin/env python
"""Fine-tunes a pretrained Hugging Face model on packed documents, with megattn's attention swapped in."""

from __future__ import annotations

import argparse
import random
import resource
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import megattn

NO_LABEL = -100


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 documents; with none, Python's language reference")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--attention", choices=["megattn", "eager", "sdpa"], default="megattn", help="whose to use")
    parser.add_argument("--length", type=positive, default=1024, help="tokens in a row")
    parser.add_argument("--batch", type=positive, default=1, help="rows in a step")
    parser.add_argument("--steps", type=positive, default=20, help="optimiser steps")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's rate")
    parser.add_argument("--device", choices=["cpu", "cuda", "xla"], default="cpu", help="xla is a TPU, if there is one")
    parser.add_argument("--output", type=Path, help="a new folder for the tuned model")
    options = parser.parse_args(argv)
    for path in options.files:
        if not path.is_file():
            parser.error(f"{path} is no file")
    if options.output and options.output.exists():
        parser.error(f"--output {options.output} exists: name a new folder")
    return options


def pack(documents: list[list[int]], length: int) -> dict[str, torch.Tensor]:
    """Rows of documents laid end to end. Positions restart at each, which is all that attention needs to part them."""
    tokens: list[int] = []
    positions: list[int] = []
    for document in documents:
        for index, token in enumerate(document):
            positions.append(positions[-1] + 1 if index and len(tokens) % length else 0)
            tokens.append(token)
    if not (rows := len(tokens) // length):
        sys.exit(f"the documents have {len(tokens)} tokens, too few for a row of {length}: lower --length")
    input_ids, position_ids = (torch.tensor(x[: rows * length]).view(rows, length) for x in (tokens, positions))
    labels = input_ids.masked_fill(position_ids == 0, NO_LABEL)  # no document predicts the next one's first token
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}


def train(model: torch.nn.Module, rows: dict[str, torch.Tensor], options: argparse.Namespace) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, capturable=options.device == "xla")
    losses, wall, cpu = [], [], []
    for step in range(options.steps):
        began = time.perf_counter(), time.process_time()
        chosen = (torch.arange(options.batch) + step * options.batch) % len(rows["input_ids"])
        loss = model(**{name: x[chosen].to(options.device) for name, x in rows.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if options.device == "xla":
            sys.modules["torch_xla"].sync()
        losses.append(loss.item())
        wall.append(time.perf_counter() - began[0])
        cpu.append(time.process_time() - began[1])
        print(f"step {step + 1}  loss {losses[-1]:.4f}  {wall[-1]:.2f} s", flush=True)
    seconds, cpu_seconds = (statistics.median(times[1:] or times) for times in (wall, cpu))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"median step {seconds:.2f} s ({cpu_seconds:.2f} s of CPU), peak host memory {peak / 2**30:.2f} GiB")
    return losses


def main(argv: list[str] | None = None) -> list[float]:
    options = parse(argv)
    if options.device == "xla":
        import torch_xla  # noqa: F401  (it adds the device)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [path.read_text("utf-8") for path in options.files] or sorted(set(topics.values()))
    random.Random(0).shuffle(texts)
    rows = pack([[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, verbose=False).input_ids], options.length)

    own = "eager" if options.attention == "megattn" else options.attention
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation=own)
    if options.attention == "megattn":
        megattn.swap_attention(model, check=rows["input_ids"][:1, :32])
        print(megattn.swap.report(model))
        if options.device == "xla":  # with no mask, transformers reads the positions back and varies its graph
            rows["attention_mask"] = torch.ones_like(rows["input_ids"])

    losses = train(model.train().to(options.device), rows, options)
    if options.output:
        model.cpu().save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
    return losses


if __name__ == "__main__":
    main()
