"""Conversations are packed whole with a loss on their answers, and documents start as transformers starts them."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from chats import TURNS, chat, learnt, load, save_tokenizer, segments, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from runs import FIXED, column, write_megatron, write_records

from megattn.common.errors import InputError
from megattn.data.rows import NO_TARGET, WholeRows
from megattn.data.store import TokenStore
from megattn.data.tokenizer import load_tokenizer
from megattn.training.run_config import load_config
from megattn.training.runtimes.base import Runtime

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = ["data.path=a.jsonl", "data.tokenizer=tokenizer", "data.messages_key=messages"]
PAIRS = [*CHAT[:2], "data.prompt_key=prompt", "data.completion_key=completion"]
CHATS = [
    chat("Hi", "Hello!"),
    chat("Say assistant", "assistant", "Again", "assistant", "And a last question"),
    [{"role": "system", "content": "Be brief."}, *chat("你好 🙂", "\n\n  déjà vu 🙂 ", "2+2", "4")],
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer")


def test_a_published_template_gives_transformers_tokens_and_assistant_mask():
    """The reference is the same template with the `generation` tags that transformers needs for its mask."""
    theirs, want = transformers.AutoTokenizer.from_pretrained(SMOL), []
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    body = "{{ message.content }}<|im_end|>"
    answer = f"{{% if message.role == 'assistant' %}}{{% generation %}}{body}{{% endgeneration %}}{{% else %}}{body}"
    tagged = theirs.chat_template.replace(turn, "<|im_start|>{{ message.role }}\n" + answer + "{% endif %}{{ '\n' }}")
    for messages in CHATS:
        tokens = theirs.apply_chat_template(messages)["input_ids"]
        mask = theirs.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
        assert mask["input_ids"] == tokens
        want.append((tokens[:-1], np.where(mask["assistant_masks"], tokens, NO_TARGET)[1:].tolist()))
    write_lines("a.jsonl", [{"messages": messages} for messages in CHATS])
    data = load(*CHAT, f"data.tokenizer={SMOL}")
    assert sorted(segments(data.rows)) == sorted(want)
    assert (
        data.tokenizer.prompt("Hi", True)
        == theirs.apply_chat_template(chat("Hi"), add_generation_prompt=True).input_ids
    )


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (TURNS, "<think>a</think>one<end><think>b</think>two<end>"),
        (  # Only the last answer keeps its reasoning.
            TURNS.replace("m.content | trim", "m.content if loop.last else m.content.split('</think>')[-1]"),
            "<think>a</think>one<end>|<think>b</think>two<end>",
        ),
        (  # The last question is written differently, and there is no generation prompt.
            "{% for m in messages %}{% if m.role == 'user' %}[{{ 'Last: ' if loop.revindex < 3 }}{{ m.content }}]"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "<think>a</think>one</s>|<think>b</think>two</s>",
        ),
        (  # The generation prompt has more than a finished turn.
            TURNS.replace("assistant\n", "assistant\nLet me think."),
            "<think>a</think>one<end><think>b</think>two<end>",
        ),
    ],
    ids=["plain", "drops reasoning", "rewrites a question", "longer prompt"],
)
def test_answers_are_found_in_templates_that_rewrite_earlier_turns(template, answers):
    save_tokenizer("tokenizer", template)
    write_lines("a.jsonl", [{"messages": chat("one", "<think>a</think>one", "two", "<think>b</think>two")}])
    assert learnt(load(*CHAT)) == answers.split("|")  # Each answer follows the prompt that it would be given.


def test_every_way_to_store_a_conversation_gives_the_same_rows():
    pairs = [("Add\n\n2 and 2", "4"), ("Greet", "Hello")]
    records = [{"messages": chat(*pair)} for pair in pairs]
    write_lines("a.jsonl", records)
    want = segments(load(*CHAT).rows)
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(x["messages"])] for x in records)])
    assert segments(load(*CHAT, "data.path=a.parquet").rows) == segments(load(*CHAT, "data.path=a.csv").rows) == want
    for keys, others in [
        (CHAT, [{"messages": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in pairs]),
        (CHAT, [{"messages": chat(q, [{"type": "text", "text": a}])} for q, a in pairs]),
        (PAIRS, [{"prompt": q, "completion": a} for q, a in pairs]),
        (PAIRS, [{"prompt": chat(q), "completion": chat(q, a)[1:]} for q, a in pairs]),
        (
            [*PAIRS, "data.prompt_key=[task,input]"],
            [
                {"task": "Add", "input": "2 and 2", "completion": "4"},
                {"task": "Greet", "input": "", "completion": "Hello"},
            ],
        ),
    ]:
        write_lines("a.jsonl", others)
        assert segments(load(*keys).rows) == want


def test_answers_that_are_only_context_have_no_loss():
    write_lines("a.jsonl", [{"prompt": chat("a", "old", "b"), "completion": chat("", "new")[1:]}])
    assert learnt(load(*PAIRS)) == ["new<end>"]
    messages = chat("a", "old", "b", "new")
    messages[1]["weight"] = 0
    write_lines("a.jsonl", [{"messages": messages}])
    assert learnt(load(*CHAT)) == ["new<end>"]


def test_tools_reach_the_template_and_calls_have_a_loss():
    calls = "{{ m.content }}{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
    tokenizer = save_tokenizer(
        "tokenizer", "{{ tools[0].name if tools }}" + TURNS.replace("{{ m.content | trim }}", calls)
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"add": 1.5}]}
    messages = [*chat("Add"), call, {"role": "tool", "content": "3"}, *chat("", "It is 3")[1:]]
    Path("a.json").write_text(json.dumps(records := [{"messages": messages, "tools": [{"name": "adder"}]}]))
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    for path in ("a.json", "a.parquet"):
        data = load(*CHAT, f"data.path={path}")
        assert learnt(data) == ['{"add": 1.5}<end>It is 3<end>']
        assert tokenizer.decode(segments(data.rows)[0][0]).startswith("adder<s>")


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ("Hi", TURNS, "a.jsonl, line 1: 'messages' must hold a list"),
        ([{"role": "user"}], TURNS, "message 1 of 'messages' must look like"),
        ([{"role": "asistant", "content": "a"}], TURNS, "has the role 'asistant'"),
        (chat([{"type": "image"}], "a"), TURNS, "a part that is not text"),
        (chat("Hi", " "), TURNS, "holds no conversation with an answer"),
        (chat("Hi", "x" * 300), TURNS, "no conversation .* fits data.seq_length 256"),
        (chat("Hi", "\ud83d"), TURNS, "half of a surrogate pair"),
        (chat("Hi", "a"), None, "has no chat template"),
        (chat("Hi", "a"), "{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        (chat("Hi", "a"), "{{ messages[0].content }}", "leaves out message 2"),
        ([*chat("Hi"), {"role": "assistant", "tool_calls": [{"a": 1}]}], TURNS, "leaves out the tool calls"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_conversation_is_named(messages, template, message):
    save_tokenizer("tokenizer", template)
    write_lines("a.jsonl", [{"messages": messages}])
    with pytest.raises(InputError, match=message):
        load(*CHAT)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), st.integers(0, 2))
def test_an_epoch_has_each_conversation_once_and_whole(lengths, epoch):
    """Conversation n is the token n throughout, and only its last token is an answer."""
    lengths, tokens = np.array(lengths), np.concatenate([[~n] * size + [n] for n, size in enumerate(lengths)])
    store = TokenStore(tokens, (lengths + 1).cumsum() - lengths, lengths, 99, True, answers=np.ones(len(lengths), int))
    rows = WholeRows(store, 20, seed=1)
    assert sorted(segments(rows, epoch)) == [([n] * k, [NO_TARGET] * (k - 1) + [n]) for n, k in enumerate(lengths)]
    batch = rows.batch(0, rows.per_epoch)
    assert ((batch.segment_ids >= 0).sum(1) <= 10).sum() <= 1  # Two rows that are half empty would have been joined.
    assert rows.count_targets(0, rows.per_epoch) == (batch.targets != NO_TARGET).sum()


def test_held_out_conversations_are_whole_and_have_no_copy_in_training():
    write_lines("a.jsonl", [{"messages": chat(f"Say {n}", f"<{n}>")} for n in range(40)] * 2)
    data = load(*CHAT, "data.validation_fraction=0.1")
    training, held = Counter(learnt(data)), learnt(data._replace(rows=data.held_out))
    assert 4 <= len(held) <= 5 and set(training.values()) == {2}
    assert sorted([*training, *held]) == sorted(f"<{n}><end>" for n in range(40))


def first_loss(documents):
    """The mean loss of the initial model on (tokens, labels), one document at a time, by transformers' own function."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    model, total = Runtime(torch.device("cpu"), load_config("tiny", [*FIXED, "model.init_std=0.5"])).build_model(260), 0
    count = sum(label != NO_TARGET for _, labels in documents for label in labels[1:])
    for tokens, labels in documents:
        positions = torch.arange(len(tokens))[None]
        logits = model(torch.tensor([tokens]), 0 * positions, positions)
        total += ForCausalLMLoss(logits, torch.tensor([labels]), 260, num_items_in_batch=count).item()
    return total


def test_a_run_has_the_loss_of_the_answers_and_reports_what_it_left_out(run, tmp_path, capsys):
    pairs, tokenizer, documents = [("a", "one"), ("bb", "three")], save_tokenizer("tokenizer"), []
    write_lines("a.jsonl", [{"messages": chat(*x)} for x in [*pairs, ("c", "x" * 99), ("unanswered",)]])
    for pair in pairs:
        tokens, answer = tokenizer.apply_chat_template(chat(*pair))["input_ids"], len(pair[1]) + 1
        documents.append((tokens, [NO_TARGET] * (len(tokens) - answer - 1) + tokens[-answer - 1 : -1] + [NO_TARGET]))
    assert run(*CHAT, "data.seq_length=64", "data.validation_fraction=0", "train.steps=1", "model.init_std=0.5") == 0
    assert column(tmp_path / "out", "loss") == pytest.approx([first_loss(documents)], rel=1e-5)
    assert capsys.readouterr().out.splitlines()[2:6] == [
        "Read a.jsonl: 3 conversations from the key 'messages'; skipped 1 without an answer",
        "53 tokens to train on, and 0 held out, in 2 and 0 conversations",
        "10 tokens are answers, which have a loss. The conversations fill 1 rows, with 17.2% padding",
        "Left out 1 conversations of 121 tokens that are longer than data.seq_length 64. The longest needs 121",
    ]


@pytest.mark.parametrize("around", ["<s> $A", "$A", "<s> $A </s>"])
def test_with_special_tokens_the_first_loss_is_that_of_transformers_tokens(run, tmp_path, around):
    texts, tokenizer = ["one document", "and another"], save_tokenizer("tokenizer", around=around)
    write_records(Path("a.jsonl"), texts)
    documents = [tokenizer(text).input_ids + [257] * ("</s>" not in around) for text in texts]
    keys = [*CHAT[:2], "data.add_special_tokens=true", "data.validation_fraction=0"]
    assert run(*keys, "train.steps=1", "model.init_std=0.5") == 0
    assert column(tmp_path / "out", "loss") == pytest.approx([first_loss([(x, x) for x in documents])], rel=1e-5)

    write_megatron(Path("whole"), [[tokens] for tokens in documents])
    write_megatron(Path("bare"), [[[token for token in tokens if token != 256]] for tokens in documents])
    for prefix in ("whole", "bare"):
        assert sorted(segments(load(*keys, f"data.path={prefix}").rows)) == sorted((x[:-1], x[1:]) for x in documents)


def test_prompts_start_as_the_documents_do_and_stop_with_the_turn():
    theirs = save_tokenizer("tokenizer")
    plain, special = load_tokenizer("tokenizer"), load_tokenizer("tokenizer", add_special_tokens=True)
    assert (theirs.decode(plain.prompt("Hi", False)), special.prompt("Hi", False)) == ("</s>Hi", theirs("Hi").input_ids)
    assert theirs.decode(special.prompt("Hi", True)) == "<s><turn>user\nHi<end>\n<turn>assistant\n"
    assert special.stop_tokens == set(theirs.convert_tokens_to_ids(["</s>", "<end>"]))
    save_tokenizer("bare", None, around="$A")
    assert load_tokenizer("bare", True).prompt("", False) == [257]
    assert load_tokenizer("bytes").prompt("a", True) == [256, 97]
