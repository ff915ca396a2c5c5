"""Small tokenizers with chat templates, and a short way to load data, for the tests of the data pipeline."""

import json
import shutil
from pathlib import Path

from megattn.data.load import load_data
from megattn.data.rows import NO_TARGET
from megattn.training.run_config import load_config

TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def save_tokenizer(folder, template=TURNS, around="<s> $A"):
    """Each byte is a token. `around` says what the tokenizer puts around a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<turn>", "<end>"])
    inner.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 256), ("</s>", 257)])
    inner.enable_truncation(5)  # Published files often hold a limit like this, which transformers ignores.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def load(*overrides):
    return load_data(load_config("tiny", ["data.validation_fraction=0", *overrides]))


def segments(rows, epoch=0):
    """Returns the inputs and the targets of each segment in an epoch."""
    batch = rows.batch(epoch * rows.per_epoch, rows.per_epoch)
    return [
        (inputs[ids == number].tolist(), targets[ids == number].tolist())
        for inputs, targets, ids, _ in zip(*batch, strict=True)
        for number in range(ids.max() + 1)
    ]


def learnt(data):
    """Returns the text that has a loss in each segment."""
    return sorted(data.tokenizer.decode([x for x in targets if x != NO_TARGET]) for _, targets in segments(data.rows))


def stored_texts(rows):
    """Returns the documents of byte tokens, in their order."""
    store = rows.store
    spans = sorted(zip(store.starts, store.starts + store.lengths - 1, strict=True))
    return [bytes(store.tokens[start:stop].tolist()).decode() for start, stop in spans]
