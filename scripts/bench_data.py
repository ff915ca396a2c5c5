"""Measures tokenizing and opening a corpus, and exits with 1 if a target is missed. It needs the hf extra and Linux.

    python scripts/bench_data.py [--tokenizer NAME] [--megabytes N] [--formats parquet jsonl ...]

The corpus is the source of Python's standard library, in numbered pieces of 200 to 8,000 characters. Each measurement
runs in a process of its own.
"""

from __future__ import annotations

import argparse
import csv
import functools
import gzip
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("parquet", "arrow", "jsonl", "jsonl.gz", "json", "csv", "chat")
LEAST_RATE, MOST_GROWTH, MOST_SECONDS = 0.8, 1.1, 10


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float = 0  # the most memory that the process held, without the pages of mapped files
    tokens: int = 0


def texts(megabytes: float) -> Iterator[str]:
    source = "".join(path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    chance, left = random.Random(0), megabytes * 1e6
    for number in itertools.count():
        length = chance.randint(200, 8000)
        start, left = chance.randrange(len(source) - length), left - length
        yield f"# {number}\n{source[start : start + length]}"
        if left <= 0:
            return


def conversation(text: str) -> list[dict[str, str]]:
    """Cuts a text into two questions and two answers."""
    size = -(-len(text) // 4)
    return [{"role": ("user", "assistant")[n % 2], "content": f"{n}:{text[n * size :][:size]}"} for n in range(4)]


def write(path: Path, kind: str, megabytes: float) -> None:
    import pyarrow as pa
    from pyarrow import ipc, parquet

    records = [{"messages": conversation(x)} if kind == "chat" else {"text": x} for x in texts(megabytes)]
    if kind == "parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif kind == "arrow":
        with ipc.new_stream(path, (table := pa.Table.from_pylist(records)).schema) as writer:
            writer.write_table(table, 1000)
    else:
        opener: Any = functools.partial(gzip.open, compresslevel=1) if kind.endswith(".gz") else open
        with opener(path, "wt", encoding="utf-8", newline="") as file:
            if kind == "csv":
                csv.writer(file).writerows([["text"], *(record.values() for record in records)])
            else:
                file.write(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)))


def timed(work: Callable[[], int]) -> Timing:
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]))

    threading.Thread(target=watch).start()
    start, cpu = time.perf_counter(), time.process_time()
    try:
        tokens = work()
    finally:
        done.set()
    return Timing(time.perf_counter() - start, time.process_time() - cpu, peak[0] / 1024, tokens)


def theirs(name: str, kind: str, megabytes: float) -> Timing:
    """Times transformers' batch call, on documents that are already in memory and with its results thrown away."""
    from transformers import AutoTokenizer

    tokenizer, documents = AutoTokenizer.from_pretrained(name), list(texts(megabytes))
    batches: list[Any] = [documents[first : first + 1000] for first in range(0, len(documents), 1000)]
    if kind == "chat":
        batches = [list(map(conversation, batch)) for batch in batches]
    encode = tokenizer.apply_chat_template if kind == "chat" else functools.partial(tokenizer, verbose=False)
    return timed(lambda: sum(len(row) for x in batches for row in encode(x).input_ids))


def ours(name: str, kind: str, path: Path, cache: Path) -> Timing:
    """Times all that a run does from its config to its first batch, except loading the libraries and the tokenizer."""
    import pyarrow.parquet  # noqa: F401
    import torch.distributed  # noqa: F401

    from megattn.data import load
    from megattn.training.run_config import load_config

    keys = [f"data.path={path}", f"data.cache_dir={cache}", f"data.tokenizer={name}", "data.seq_length=8192"]
    config = load_config("tiny", keys + ["data.messages_key=messages"] * (kind == "chat"))
    tokenizer = load.load_tokenizer(name)
    load.load_tokenizer = lambda *_: tokenizer

    def work() -> int:
        loaded = load.load_data(config)
        loaded.rows.batch(0, 8)
        return sum(rows.store.size for rows in (*loaded.training.values(), loaded.held_out))

    return timed(work)


def write_short_documents(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.writelines(f'{{"text": "{number * 2654435761:020}"}}\n' for number in range(count))


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(kind: str, arguments: argparse.Namespace, folder: Path) -> bool:
    name, size, path = arguments.tokenizer, arguments.megabytes, folder / f"corpus.{kind.replace('chat', 'jsonl')}"
    apart(write, path, kind, size)
    rounds = [
        (apart(theirs, name, kind, size), apart(ours, name, kind, path, folder / str(n)))
        for n in range(arguments.rounds)
    ]
    rate, cpu_rate = (statistics.median(their[field] / our[field] for their, our in rounds) for field in (0, 1))
    small = sorted(our for _, our in rounds)[len(rounds) // 2]
    line = f"| {kind} | {small.tokens / small.seconds / 1e6:.2f} | {rate:.0%} | {cpu_rate:.0%} | {small.mib:.0f} |"
    is_met = rate >= LEAST_RATE
    if kind in arguments.tenfold:
        apart(write, path, kind, 10 * size)
        large, again = (apart(ours, name, kind, path, folder / "large") for _ in range(2))
        line += f" {large.mib:.0f} | {again.seconds:.2f} |"
        is_met &= large.mib <= MOST_GROWTH * small.mib and again.seconds <= MOST_SECONDS
    else:
        line += " | |"
    print(line + " MISSED" * (not is_met), flush=True)
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3, help="the rates are the medians of this many")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument(
        "--tenfold", nargs="*", choices=FORMATS, default=FORMATS, help="also run these at 10 x the size"
    )
    parser.add_argument("--documents", type=int, nargs="*", default=[10**6, 10**7], help="open caches of this many")
    arguments, results = parser.parse_args(), []
    print("| Format | M tokens/s | Of the tokenizer's rate | By CPU time | MiB | MiB at 10 x | Seconds to open 10 x |")
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(kind, arguments, Path(folder)))
    for count in arguments.documents:
        with tempfile.TemporaryDirectory() as folder:
            write_short_documents(path := Path(folder, "corpus.jsonl"), count)
            first, again = (apart(ours, "bytes", "jsonl", path, Path(folder, "cache")) for _ in range(2))
        print(f"{count:,} documents: {again.seconds:.1f} s and {again.mib:.0f} MiB, {first.seconds:.0f} s at first")
        results.append(again.seconds <= MOST_SECONDS)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
