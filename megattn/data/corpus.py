"""Lists a data set's files and reads their documents. With no path, the files are Python's standard library."""

from __future__ import annotations

import ast
import collections
import itertools
import json
import re
import reprlib
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from megattn.common.errors import InputError
from megattn.common.files import decoded
from megattn.config.data import MAIN, DataConfig, DataSet
from megattn.data import formats, splits
from megattn.data.conversations import Conversation, Record, conversation_of
from megattn.data.files import File, Ledger, check_shards, is_compressed, is_glob, list_entry, opened, root_of, size_of
from megattn.data.records import records

Document = str | Iterator[str] | Conversation  # A long text comes in blocks, which must be taken before the next one.
_BLOCK = 1 << 16
_LINES_OF_A_CARD = 100_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class CorpusFile(NamedTuple):
    file: File
    kind: formats.Format


class Corpus:
    """Every file is judged before any is read, because tokenizing can take long.

    A data folder that contains `output_dir` is rejected, so that a run never trains on its own output.
    """

    def __init__(
        self, settings: DataSet, output_dir: Path, ledger: Ledger, resuming: bool = False, is_training: bool = True
    ) -> None:
        self.settings, self._ledger, self._key = settings, ledger, next(iter(settings.columns))
        self._is_training, self._resuming = is_training, resuming
        self.held_out: list[CorpusFile] = []  # the files of a validation split
        self.files = [each for entry in settings.paths for each in self._list(entry, output_dir)]
        if all(each.kind == "text" for each in self.files):
            refuse_column_keys(settings)
        if settings.path is None:
            self.files = [CorpusFile(path, "python") for path in sorted(_standard_library().glob("*.py"))]

    def note(self, files: list[CorpusFile], contents: list[str | None]) -> None:
        """Enters what each file held in the ledger. None stands for a file without documents."""
        if self.settings.path is None:
            summary = "the functions and classes of Python's standard library"
            self._ledger.read.append((_standard_library() / "*.py", summary))
            return
        for (file, _), held in zip(files, contents, strict=True):
            if held is None:
                self._ledger.left_out[file] = "it holds no text"
            else:
                self._ledger.read.append((file, held))

    def _list(self, entry: str, output_dir: Path) -> list[CorpusFile]:
        """Returns the files to read for one entry of `data.path`."""
        settings, others = self.settings, dict[File, str]()
        place = splits.downloaded(entry, settings, self._is_training) if splits.is_on_the_hub(entry) else entry
        found, are_chosen = list_entry(place, self._ledger, output_dir)
        names, files = set(map(str, found)), []
        own, held = self._split(place, found, others) if settings.reading > 1 else (found, [])
        for file in (*own, *held):
            if are_chosen:
                formats.check_named(file)
            elif (reason := formats.reason_to_leave_out(file, self._key, names)) is not None:
                others[file] = reason
                continue
            kind = formats.format_of(file, self._key)
            if kind != "text" or not settings.has_conversations:
                files.append(CorpusFile(file, kind))
            elif formats.is_notice(file):
                others[file] = "it holds no conversations"
            else:
                raise InputError(
                    f"{file} is plain text, but data.path is to hold conversations: move it out, or train on it as "
                    "another set of data.mix"
                )
        self._ledger.left_out |= others
        # Earlier releases read a folder of such files with shards missing, and those runs must be able to resume.
        is_plain = all(isinstance(x, Path) and not is_compressed(x) and kind in ("text", "json") for x, kind in files)
        if is_glob(place) or not (are_chosen or (self._resuming and is_plain)):
            check_shards(entry, [each.file for each in files])
        is_held = set(held).__contains__
        self.held_out += [each for each in files if is_held(each.file)]
        if not (files := [each for each in files if not is_held(each.file)]):
            raise self._no_corpus(entry, list(others))
        return files

    def _split(self, entry: str, found: Sequence[File], others: dict[File, str]) -> tuple[list[File], list[File]]:
        """Returns the files of the set's split and of its validation split, and notes the rest in `others`."""
        settings, root = self.settings, root_of(entry)
        by_name = {str(file).removeprefix(root): file for file in found}
        if len(found) == 1 and not is_glob(entry) and str(found[0]) == root.rstrip("/"):
            if settings.split or settings.subset:
                raise InputError(
                    f"data.path {entry} is one file, which has no splits: set data.split and data.subset to null"
                )
            return list(found), []
        # A glob says which files it means, so only a notice that a folder brings along is no data.
        notices = [file for file in found if formats.is_notice(file) and (not is_glob(entry) or entry.endswith("*"))]
        others |= dict.fromkeys(notices, "its name says that it describes the corpus")
        card = ""
        if splits.CARD in by_name and by_name[splits.CARD] in others:
            with opened(file := by_name[splits.CARD]) as (content, _):
                card = "".join(itertools.islice(decoded(content, file), _LINES_OF_A_CARD))
        names = [name for name, file in by_name.items() if file not in others]
        found_splits = splits.splits_of([x for x in names if formats.may_hold_data(by_name[x])], card, settings.subset)
        if not settings.split and (not found_splits or (is_glob(entry) and len(found_splits) == 1)):
            return [by_name[name] for name in names], []
        own, held = splits.chosen(found_splits, names, settings, self._is_training)
        split_of = {name: split for split, each in found_splits.items() for name in each}
        for name in set(names) - {*own, *held}:
            others[by_name[name]] = f"it is of the split {split_of[name]}" if name in split_of else "it is of no split"
        return [by_name[name] for name in own], [by_name[name] for name in held]

    def _no_corpus(self, entry: str, unread: list[File]) -> InputError:
        largest = max(unread, key=lambda file: (not formats.is_notice(file), size_of(file)))
        more = f", and so are {len(unread) - 1} more" * (len(unread) > 1)
        return InputError(
            f"data.path {entry} holds no text and no table. {largest} is left out because "
            f"{self._ledger.left_out[largest]}{more}: name text files one by one in data.path, or give them the suffix "
            ".txt, and give a Megatron .bin its .idx"
        )


class FileReader:
    """Iterates over the documents of one file that are not blank, each with its place in the file."""

    def __init__(self, source: CorpusFile, settings: DataSet) -> None:
        (self.file, self._kind), self._settings = source, settings
        self._counts = collections.Counter[str]()
        self._absent = list(settings.columns)
        self._stored: IO[bytes] | None = None

    def __iter__(self) -> Iterator[tuple[str, Document]]:
        with opened(self.file) as (content, self._stored):
            found: Iterator[tuple[str, Document | None]]
            if self._kind == "text":
                found = iter([("line 1", _streamed(decoded(content, self.file, limit=_BLOCK)))])
            elif self._kind == "python":
                found = (("line 1", text) for text in _code(list(decoded(content, self.file))))
            else:
                rows = records(self.file, self._kind, content, self._settings)
                found = ((place, None if row is None else self._document(place, row)) for place, row in rows)
            for place, document in found:
                if document is None:
                    self._counts["rows with a null"] += 1
                elif isinstance(document, Conversation) and not document.answers:
                    self._counts["without an answer"] += 1
                elif not isinstance(document, str) or document.strip():
                    self._counts["read"] += 1
                    yield place, document

    @property
    def position(self) -> int:
        """How far the file has been read, in its stored bytes."""
        return 0 if self._stored is None or self._stored.closed else self._stored.tell()

    def contents(self) -> str | None:
        """Describes what the file held, once it has been read. Returns None if it held nothing."""
        if not self._counts:
            return None
        if self._kind == "text":
            if record := formats.first_record(self.file):
                return f"one document of raw JSON; for records, set data.text_key to one of {record.keys}"
            return "one document of plain text"
        what, columns = "conversations" if self._settings.has_conversations else "documents", self._settings.columns
        what = "preferences" if self._settings.has_preferences else what
        source = f"{'key' if self._kind == 'json' else 'column'}{'s' * (len(columns) > 1)}"
        skipped = "".join(f"; skipped {count:,} {why}" for why, count in self._counts.items() if why != "read")
        absent = "".join(f"; no record has {name!r}" for name in self._absent if self._counts["read"])
        return f"{self._counts['read']:,} {what} from the {source} {', '.join(map(repr, columns))}{skipped}{absent}"

    def _document(self, place: str, record: Record) -> Document:
        self._absent = self._absent and [name for name in self._absent if name not in record]
        try:
            if self._settings.has_conversations:
                return conversation_of(record, self._settings)
            key = self._settings.text_key
            if not isinstance(text := record[key], str):
                hint = f"; for conversations, set data.messages_key={key} instead" * isinstance(text, list)
                raise ValueError(f"{key!r} must hold a string, got {_shown(text)}{hint}")
            check_encodable(text, repr(key))
            return text
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.file}, {place}: {error}") from None


def documents(config: DataConfig, output_dir: Path, ledger: Ledger | None = None) -> Iterator[Document]:
    """Yields every document of `data.path` in a fixed order, and notes in `ledger` what became of each file."""
    corpus, contents = Corpus(config.training_sets()[MAIN], output_dir, ledger or Ledger()), []
    for source in corpus.files:
        reader = FileReader(source, corpus.settings)
        yield from (document for _, document in reader)
        contents.append(reader.contents())
    corpus.note(corpus.files, contents)


def refuse_column_keys(settings: DataSet) -> None:
    """Refuses a key that names a column, for data that has no records."""
    column, key = next(iter(settings.columns.items()))
    if settings.has_conversations or column != DataSet.text_key:
        raise InputError(
            f"data.{key} is {column!r}, but data.path {settings.path} holds no JSON lines or table to take it from: "
            f"name such files, or set data.{key}={getattr(DataSet, key) or 'null'}"
        )


def check_encodable(text: str, name: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"{name} holds {half[0]!a}, half of a surrogate pair; remove it")


def _streamed(lines: Iterator[str]) -> str | Iterator[str]:
    """Returns a short text whole, and a long one in blocks."""

    def blocks() -> Iterator[str]:
        block, size = [], 0
        for line in lines:
            block.append(line)
            if (size := size + len(line)) >= _BLOCK:
                yield "".join(block)
                block, size = [], 0
        yield "".join(block)

    first = next(rest := blocks())
    return first if len(first) < _BLOCK else itertools.chain([first], rest)


def _shown(value: Any) -> str:
    return json.dumps(value, default=reprlib.repr)[:40]


def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def _code(lines: list[str]) -> Iterator[str]:
    """Yields the source of each top-level function and class in a module."""
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            yield "".join(lines[first - 1 : node.end_lineno])
