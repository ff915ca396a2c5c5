"""`megattn data CONFIG [key=value ...]` shows what a run would learn from its data."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megattn.cli.common import CONTROL, add_config_arguments
from megattn.common.errors import InputError
from megattn.training.run_config import load_config

if TYPE_CHECKING:
    from megattn.data.rows import SetRows
    from megattn.data.tokenizer import Tokenizer

_SHOWN = 600  # the characters of one stretch, with or without a loss


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="the examples to show of each set")


def run(arguments: argparse.Namespace) -> int:
    if arguments.examples < 0:
        raise InputError(f"--examples is {arguments.examples}: give 0 or more")
    config = load_config(arguments.config, arguments.overrides)
    from megattn.checkpoint import open_pretrained
    from megattn.checkpoint.pretrained import packed_tokenizer, using_tokenizer
    from megattn.data.load import load_data
    from megattn.training.overview import data_lines

    packed = (
        None
        if config.model.init_from is None
        else packed_tokenizer(open_pretrained(config.model.init_from, reference=config.model.model_class), config)
    )
    with using_tokenizer(packed, config) as local:
        data = load_data(local)
    lines = list(data_lines(data, config))
    for each in data.sets.values():
        examples = itertools.islice(_examples(each.training or each.validation, data.tokenizer), arguments.examples)
        for number, text in enumerate(examples, 1):
            lines += ["", f"Example {number} of {each.key}.path. The tokens in [[ ]] have a loss.", text]
    print(CONTROL.sub("?", "\n".join(lines)))
    return 0


def _examples(rows: SetRows, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yields the documents of the very rows that a run gets, in their order."""
    from megattn.data.rows import NO_TARGET, PreferenceRows

    def text_of(tokens: list[int]) -> str:
        if tokenizer is None:
            return "".join(f"<{token}>" for token in tokens)
        runs = itertools.groupby(tokens, tokenizer.separator.__eq__)
        end = "<end>" if tokenizer.fingerprint == "bytes" else tokenizer.decode([tokenizer.separator])
        return "".join(end * len(list(run)) if is_end else tokenizer.decode(list(run)) for is_end, run in runs)

    texts: list[str] = []
    for row in range(rows.per_epoch):
        inputs, targets, ids, _ = (field[0] for field in rows.batch(row, 1))
        for document in dict.fromkeys(ids[ids >= 0].tolist()):
            path, stretches = ids == document, list[str]()
            if isinstance(rows, PreferenceRows):
                if not (side := document % 3):
                    continue
                path, stretches = path | (ids == document - side), ["Chosen: " if side == 1 else "Rejected: "]
            tokens, own = inputs[path].tolist(), targets[path].tolist()
            tokens += [own[-1]] * (own[-1] != NO_TARGET)
            marked = zip(tokens, [False, *(target != NO_TARGET for target in own)], strict=False)
            for has_loss, stretch in itertools.groupby(marked, lambda pair: pair[1]):
                if len(text := text_of([token for token, _ in stretch])) > _SHOWN:
                    text = f"{text[: _SHOWN // 2]} ({len(text) - _SHOWN:,} more characters) {text[-_SHOWN // 2 :]}"
                stretches.append(f"[[{text}]]" if has_loss else text)
            texts.append("".join(stretches))
            if not isinstance(rows, PreferenceRows) or len(texts) == 2:
                yield "\n".join(texts)
                texts.clear()
