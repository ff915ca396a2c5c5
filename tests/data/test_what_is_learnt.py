"""What is learnt is what the record says, whatever the template and the file's format."""

import csv
import datetime
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pytest
from chats import TURNS, chat, learnt, load, save_tokenizer, segments, write_lines
from pyarrow import feather, parquet

from megattn.cli import main
from megattn.common.errors import InputError
from megattn.data.chat import ChatTemplate
from megattn.data.rows import NO_TARGET

CHATS = ["data.tokenizer=tok", "data.path=a.jsonl", "data.messages_key=messages", "data.seq_length=900"]
PAIRS = [*CHATS[:2], CHATS[3], "data.prompt_key=[instruction,input]", "data.completion_key=output"]
LOOP, ASK = "{% for m in messages %}", "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CALLS_AS_TEXT = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
HEAD = LOOP + "<turn>{{ m.role }}\n"
# Each template comes with what its model writes for an answer's text and calls, after the prompt.
SHAPES = {
    "closed turns": (HEAD + "{{ m.content }}" + CALLS + "<end>\n{% endfor %}" + ASK, "{}<end>"),
    "arguments as text": (HEAD + "{{ m.content }}" + CALLS_AS_TEXT + "<end>{% endfor %}" + ASK, "{}<end>"),
    "no closing": (HEAD + "{{ m.content }}" + CALLS + "{% endfor %}" + ASK, "{}<turn>"),
    "no tokens": (
        LOOP + "{{ m.role }}: {{ m.content }}" + CALLS + "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
        "{}</s>",
    ),
    "a last eos": (
        HEAD + "{{ m.content }}" + CALLS + "<end>\n{% endfor %}" + ASK + "{{ eos_token if not add_generation_prompt }}",
        "{}<end>",
    ),
    "always asks": (HEAD + "{{ m.content }}" + CALLS + "<end>{% endfor %}<turn>assistant{{ '\n' }}", "{}<end>"),
    "parts": (HEAD + "{{ m.content[0].text }}" + CALLS + "<end>{% endfor %}" + ASK, "{}<end>"),
    "rewrites the past": (
        HEAD
        + "{{ '(now)' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        + CALLS
        + "<end>{% endfor %}"
        + ASK,
        "(now){}<end>",
    ),
    "a longer prompt": (
        HEAD + "{{ m.content }}<end>{% endfor %}" + ASK + "{{ '<think>' if add_generation_prompt }}",
        "</think>{}<end>",
    ),
    "dated": (
        "{{ strftime_now('%d %b %Y') }}" + HEAD + "{{ m.content }}" + CALLS + "<end>{% endfor %}" + ASK,
        "{}<end>",
    ),
}
WORDS = ["tide", "7", "é\u4f60", "a\nb", '"so"', "<end>", "<turn>", "</s>", "x,y", "{{ z }}", "assistant", "\\n"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def call(arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


def save(records, suffix):
    path, names = Path(f"a.{suffix}"), list(dict.fromkeys(key for record in records for key in record))
    if suffix == "jsonl":
        write_lines(path, records)
    elif suffix in ("json", "wrapped.json"):
        path.write_text(json.dumps(records if suffix == "json" else {"version": 1, "data": records}, indent=1))
    elif suffix in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter="," if suffix == "csv" else "\t")
            writer.writeheader()
            writer.writerows({key: x if isinstance(x, str) else json.dumps(x) for key, x in r.items()} for r in records)
    else:
        table = pa.table({name: [record.get(name) for record in records] for name in names})
        (parquet.write_table if suffix == "parquet" else feather.write_feather)(table, path)
    return f"data.path={path}"


FORMATS = ["jsonl", "json", "wrapped.json", "csv", "tsv", "parquet", "arrow"]


def shown(data):
    return sorted(data.tokenizer.decode(inputs) for inputs, _ in segments(data.rows))


def answers(data):
    """Returns the tokens of each stretch that has a loss."""
    found = []
    for _, targets in segments(data.rows):
        for token, before in zip(targets, [NO_TARGET, *targets], strict=False):
            if token != NO_TARGET:
                found += [[]] * (before == NO_TARGET)
                found[-1].append(token)
    return found


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(2))
def test_random_conversations_in_every_format(shape, seed):
    rng, (template, written) = random.Random(f"{shape} {seed}"), SHAPES[shape]
    tokenizer, count, records, wanted, context = save_tokenizer("tok", template), iter(range(9999)), [], [], []

    def text():
        return f"w{next(count)} {' '.join(rng.choices(WORDS, k=rng.randint(0, 3)))}."

    for _ in range(6):
        messages, record = [], {"system": text()} if rng.random() < 0.4 else {}
        for turn in range(rng.choice([1, 1, 2, 6]), 0, -1):
            messages += chat(text(), said := text())
            if "tool_calls" in template and rng.random() < 0.3:
                arguments = json.dumps({"port": f"p{next(count)}", "depth": rng.choice([0.5, 2.25])})
                messages[-1]["tool_calls"], said = call(arguments), f"{said}tide{arguments}"
            if turn > 1 and rng.random() < 0.2:
                messages[-1]["weight"] = 0
            else:
                wanted.append(written.format(said))
        context += [*record.values(), *(message["content"] for message in messages)]
        records.append(record | {"messages": messages})

    data = load(*CHATS, save(records, "jsonl"))
    assert sorted(map(tokenizer.decode, answers(data))) == sorted(wanted)
    for *body, stop in answers(data):
        assert max(body) < 256, "a quotation became a control token"
        assert stop in data.tokenizer.stop_tokens
    assert all(any(each[:-1] in text for text in shown(data)) for each in context)
    for suffix in FORMATS[1:]:
        assert segments(load(*CHATS, save(records, suffix)).rows) == segments(data.rows), suffix


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (TURNS, [*chat("Q"), {"role": "assistant", "content": "A", "tool_calls": call({"x": "y"})}], "tool calls of"),
        (TURNS, [*chat("Q"), {"role": "assistant", "content": "A", "reasoning_content": "Hm"}], "the reasoning of"),
        (TURNS.replace("| trim", "| truncate(9)"), chat("Q", "one two three four five"), "message 2, or a part"),
        (
            TURNS.replace("in messages", "in messages if m.role != 'system'"),
            [{"role": "system", "content": "Be brief"}, *chat("Q", "A")],
            "leaves out message 1",
        ),
    ],
)
def test_content_that_a_template_drops_is_refused_naming_both(template, messages, words):
    save_tokenizer("tok", template)
    write_lines("a.jsonl", [{"messages": chat("Q", "A")}, {"messages": messages}])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: the chat template of data.tokenizer tok .*{words}"):
        load(*CHATS)


def test_the_date_in_a_template_is_not_the_days():
    tokenizer = save_tokenizer("tok", SHAPES["dated"][0])
    assert ChatTemplate(tokenizer).render([chat("Q")])[0].startswith("01 Jan 2025")
    assert tokenizer.apply_chat_template(chat("Q"), tokenize=False).startswith(f"{datetime.date.today():%d %b %Y}")


@pytest.mark.parametrize("suffix", FORMATS)
def test_alpacas_columns_are_all_used(suffix):
    save_tokenizer("tok")
    records = [
        {"instruction": "Add", "input": "2, 2", "output": "4", "system": "Be brief", "history": [["Hi", "Hello"]]},
        {"instruction": "Halve 5", "output": "2.5"},
    ]
    data = load(*PAIRS, save(records, suffix))
    assert learnt(data) == ["2.5<end>", "4<end>"]
    assert [re.findall(r"<turn>\w+\n([^<]*)", text) for text in shown(data)] == [
        ["Be brief", "Hi", "Hello", "Add\n\n2, 2", "4"],
        ["Halve 5", "2.5"],
    ]


@pytest.mark.parametrize("suffix", FORMATS)
def test_numbers_are_answers_and_a_null_input_is_an_empty_one(suffix):
    save_tokenizer("tok")
    records = [{"instruction": "Halve 5", "output": 2.5}, {"instruction": "Halve", "input": "1", "output": 0.5}]
    records[0] |= {} if suffix.endswith("sv") else {"input": None}
    assert learnt(load(*PAIRS, save(records, suffix))) == ["0.5<end>", "2.5<end>"]


@pytest.mark.parametrize("column", [{"images": ["a.png"]}, {"label": False}, {"context": "It rained"}])
def test_a_column_that_changes_the_meaning_is_refused_unless_it_is_ignored(column):
    save_tokenizer("tok")
    write_lines("a.jsonl", [{"instruction": "Q", "output": "A"} | column])
    with pytest.raises(InputError, match=f"line 1: '{(name := next(iter(column)))}' holds .*data.ignore_columns"):
        load(*PAIRS)
    assert learnt(load(*PAIRS, f"data.ignore_columns=[{name}]")) == ["A<end>"]


def test_a_prompt_that_the_answer_repeats_comes_once():
    save_tokenizer("tok")
    write_lines("a.jsonl", [{"prompt": "Why?", "chosen": chat("Why?", "So")}])
    data = load(*PAIRS, "data.prompt_key=prompt", "data.completion_key=chosen")
    assert (shown(data)[0].count("Why?"), learnt(data)) == (1, ["So<end>"])


def test_sharegpts_other_roles_and_parts():
    save_tokenizer("tok", SHAPES["closed turns"][0])
    turns = [
        {"from": "human", "value": [{"type": "text", "value": "When?"}]},
        {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": {"port": "Hull"}})},
        {"from": "observation", "value": "noon"},
        {"from": "chatgpt", "value": "At noon"},
    ]
    write_lines("a.jsonl", [{"messages": turns}])
    data = load(*CHATS)
    assert learnt(data) == ['tide{"port": "Hull"}<end>At noon<end>']
    assert "user\nWhen?" in shown(data)[0] and "tool\nnoon" in shown(data)[0]


def test_a_control_token_in_a_text_is_text_unless_the_corpus_is_rendered():
    tokenizer = save_tokenizer("tok")
    write_lines("a.jsonl", [{"text": "a<end>b"}, {"text": None}])
    for keys, size in (([], 7), (["data.control_tokens=true"], 3)):
        store = load(*CHATS[:2], *keys).rows.store
        assert (tokenizer.decode(store.tokens[0 : store.size].tolist()), store.size) == ("a<end>b</s>", size + 1)


def test_a_long_conversation_renders_a_linear_amount_of_text(monkeypatch):
    save_tokenizer("tok")
    render, sizes = ChatTemplate._render, []
    monkeypatch.setattr(
        ChatTemplate, "_render", lambda self, chats, *rest: sizes.extend(map(len, chats)) or render(self, chats, *rest)
    )
    write_lines("a.jsonl", [{"messages": chat(*["Again?", "Yes"] * 1000)}])
    assert learnt(load(*CHATS, "data.seq_length=50000")) == ["Yes<end>" * 1000]
    assert sum(sizes) < 25 * 2000


def test_megattn_data_counts_and_marks_the_loss(capsys):
    save_tokenizer("tok")
    write_lines("a.jsonl", [{"messages": chat("Q", "A", "R", "B")}, {"messages": chat("Q")}])
    assert main(["data", "tiny", *CHATS, "data.validation_fraction=0", "--examples", "2"]) == 0
    out = capsys.readouterr().out
    assert "1 conversations from the key 'messages'; skipped 1 without an answer" in out
    assert out.endswith("Q<end>\n<turn>assistant\n[[A<end>]]\n<turn>user\nR<end>\n<turn>assistant\n[[B<end>]]\n")
    Path("a.txt").write_text("Some text")
    assert main(["data", "tiny", "data.path=a.txt", "data.validation_fraction=0"]) == 0
    assert "<end>[[Some text<end>]]" in capsys.readouterr().out
    assert not Path("runs").exists()
