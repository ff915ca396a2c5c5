"""Reads the wanted columns of a file's records, in any format, a few at a time."""

from __future__ import annotations

import contextlib
import csv
import difflib
import io
import itertools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import IO, Any, NamedTuple

import ijson

from megattn.common.errors import InputError, writing
from megattn.common.files import MOST_CHARACTERS, decoded, too_long
from megattn.config.data import DataSet
from megattn.data.conversations import OTHER_COLUMNS, PROMPTS, Record
from megattn.data.files import File, is_compressed, opened
from megattn.data.formats import Format

_LINES_ABOVE_HEADER = 10
_NO_DELIMITER = "\0"  # No text holds it.
_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 16
_DEEPEST = 64
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


def wanted_of(names: Sequence[str], settings: DataSet, word: str) -> list[str]:
    """Returns the names to read. Raises unless each of the set's columns stands exactly once among `names`.

    A prompt's further columns may be absent, unless some other name looks like theirs.
    """
    further = settings.further_columns
    for column, key in settings.columns.items():
        if column not in names and (
            column not in further or difflib.get_close_matches(column, set(names) - settings.columns.keys(), 1, 0.75)
        ):
            raise ValueError(f"no {word} {column!r}; set data.{key} to one of {list(names)}{_hint(names, key)}")
        if names.count(column) > 1:
            raise ValueError(f"the {word} {column!r} stands {names.count(column)} times; keep one")
    others: tuple[str, ...] = (
        () if not settings.has_conversations else ("tools",) if settings.reading == 1 else OTHER_COLUMNS
    )
    others += PROMPTS if settings.has_preferences and settings.prompt_key is None else ()
    wanted = dict.fromkeys([*settings.columns, *(name for name in others if name not in settings.ignore_columns)])
    return [name for name in wanted if name in names]


def _hint(names: Sequence[str], key: str) -> str:
    if key in ("text_key", "messages_key", "completion_key") and "chosen" in names and "rejected" in names:
        return ", or start from the config dpo to train on preferences"
    if key != "messages_key" and (found := [name for name in ("messages", "conversations") if name in names]):
        return f", or set data.messages_key={found[0]} to train on conversations"
    if key != "prompt_key" and "prompt" in names and "completion" in names:
        return ", or set data.prompt_key=prompt and data.completion_key=completion to train on pairs"
    return ""


class _Header(NamedTuple):
    line: int  # counted from 1
    mark: str  # the delimiter
    names: list[str]
    is_spaced: bool  # whether a space follows each delimiter, and so is no part of the cells


def delimited(file: File, kind: str, content: io.BufferedReader, settings: DataSet) -> Iterator[tuple[str, Record]]:
    """Python's reader is used, because pyarrow's takes the rest of a file for one cell if a quote is never closed."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = decoded(content, file, newline="")
    if not any(map(str.strip, top := list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1)))):
        top += itertools.islice(filter(str.strip, lines), 1)
        if not any(map(str.strip, top)):
            return
    start, mark, names, is_spaced = header = _find_header(top, settings, "\t,;|" if kind == "tsv" else ",;\t|")
    is_alone = len(names) == 1 and settings.reading > 1  # Its cells need no quotes for a comma, and may equal its name.
    dialect: dict[str, Any] = {"delimiter": _NO_DELIMITER if is_alone else mark, "skipinitialspace": is_spaced}
    if mark == "\t" and settings.reading > 1 and not _is_quoted(file, header):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(itertools.chain(top[start:], lines), **dialect, strict=True)
    number, repeated = start, next(csv.reader(top[start - 1 : start], **dialect))
    try:
        places = {name: names.index(name) for name in wanted_of(names, settings, "column")}
        number += 1
        for cells in reader:
            # Files that were joined by `cat` repeat their header.
            if any(map(str.strip, cells)) and (
                [cells[0].removeprefix("\ufeff"), *cells[1:]] != repeated or (is_alone and cells == repeated)
            ):
                if any(names[len(cells) :]) or any(cells[len(names) :]):
                    raise csv.Error(f"the row has {len(cells)} cells, but the header has {len(names)}")
                yield f"line {number}", {name: cells[place] for name, place in places.items()}
            number = start + reader.line_num + 1
    except InputError:
        raise
    except csv.Error as error:
        raise InputError(
            f"{file}, line {number}: {error}; check that the file is complete, put each cell that holds {mark!r}, a "
            "quote or a line break in quotes, and double the quotes inside it"
        ) from None
    except ValueError as error:
        raise InputError(f"{file}, line {number}: {error}") from None


def _is_quoted(file: File, header: _Header) -> bool:
    """Many files with tabs know no quoting, so a quote in them is text. Only all of the file can tell.

    It is quoted if its lines cannot be its rows, or if a writer that quotes would have made just these lines.
    """
    width, taken = len(header.names), list[str]()
    are_rows, is_minimal, is_excels = True, True, True

    def noted(lines: Iterator[str]) -> Iterator[str]:
        nonlocal are_rows
        for line in lines:
            are_rows &= not line.strip() or line.count("\t") == width - 1
            taken.append(line)
            yield line

    def written(cells: list[str], special: str) -> str:
        return "\t".join('"' + x.replace('"', '""') + '"' if any(c in x for c in special) else x for x in cells)

    with opened(file) as (content, _):
        lines = itertools.islice(decoded(content, file, newline=""), header.line - 1, None)
        if next(lines).startswith('"'):
            return True
        rest = noted(lines)
        try:
            for cells in csv.reader(rest, delimiter="\t", strict=True):
                if not are_rows:
                    return True
                text, is_merged = "".join(taken).rstrip("\r\n"), len(taken) > 1 and width > 1
                is_minimal &= not is_merged and text == written(cells, '"\t\r\n')
                is_excels &= not is_merged and text == written(cells, '"\t\r\n,')
                taken.clear()
        except csv.Error:
            is_minimal = is_excels = False
            for _ in rest:
                taken.clear()
    return not are_rows or is_minimal or is_excels


def _find_header(top: list[str], settings: DataSet, marks: str) -> _Header:
    """Returns the first line that has the wanted columns, and more cells than any title above it.

    If there is none, it returns the first line that is not blank, so that the error can list its names.
    """
    readings, fitting, needed = [], [], settings.columns.keys() - settings.further_columns
    for mark in marks:
        widest = 0
        for number, line in enumerate(top, 1):
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
            wanted = {column.lower(): column for column in settings.columns if column not in names}
            names = [wanted.get(name.lower(), name) for name in names]
            if (width := sum(map(bool, names))) > widest:
                readings.append(_Header(number, mark, names, line.count(f"{mark} ") >= max(width - 1, 1)))
                fitting += readings[-1:] * (needed <= set(names))
                widest = width
    return min(fitting or readings, key=lambda each: (each.line, -len(each.names)))


def records(
    file: File, kind: Format, content: io.BufferedReader, settings: DataSet
) -> Iterator[tuple[str, Record | None]]:
    """Yields each record's place in the file, and its wanted columns that are not null.

    None stands for a record with a null where it needs a value.
    """
    if kind in ("csv", "tsv"):
        rows = delimited(file, kind, content, settings)
    elif kind in ("parquet", "arrow"):
        rows = _columnar(file, content, settings, kind)
    elif (prefix := _array_in(file, content, settings)) is not None:
        rows = _json_array(file, content, settings, prefix)
    else:
        rows = _json_lines(file, content, settings)
    needed = settings.columns.keys() - (() if settings.reading == 1 and kind != "json" else settings.further_columns)
    for place, row in rows:
        try:
            record = {name: x for name, value in row.items() if (x := _plain(value, name, kind != "json")) is not None}
        except ValueError as error:
            raise InputError(f"{file}, {place}: {error}") from None
        yield place, record if needed <= record.keys() else None


def _plain(value: Any, column: str, is_table: bool, depth: int = 0) -> Any:
    """Returns a value as Python's JSON reader gives it. pandas writes NaN for a null.

    Arrow gives every struct the fields of all the others in its column, and fills them with nulls.
    """
    if isinstance(value, str) and len(value) > MOST_CHARACTERS:
        raise ValueError(too_long(repr(column)))
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) and not depth else float(value)
    if depth == _DEEPEST:
        raise ValueError(f"{column!r} is nested more than {_DEEPEST} levels deep; flatten it")
    if isinstance(value, dict):
        return {
            key: _plain(x, column, is_table, depth + 1) for key, x in value.items() if x is not None or not is_table
        }
    if isinstance(value, list):
        return [_plain(item, column, is_table, depth + 1) for item in value]
    raise ValueError(
        f"{column!r} holds a {type(value).__name__}, which could be written in many ways; store it as text"
    )


class _Object(dict[str, Any]):
    """A JSON object that remembers a key which stands twice."""

    repeats: tuple[str, ...] = ()

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.repeats += (key,)
        super().__setitem__(key, value)

    @staticmethod
    def of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(plain := dict(pairs)) == len(pairs):
            return plain
        result = _Object()
        for key, value in pairs:
            result[key] = value
        return result


def _from_object(value: Any, settings: DataSet, what: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f'each {what} must be one JSON object, such as {{"{next(iter(settings.columns))}": "..."}}')
    return {name: value[name] for name in wanted_of([*value, *getattr(value, "repeats", ())], settings, "key")}


def _json_lines(file: File, content: io.BufferedReader, settings: DataSet) -> Iterator[tuple[str, Record]]:
    decoder = json.JSONDecoder(object_pairs_hook=_Object.of)
    for number, line in enumerate(decoded(content, file), 1):
        if (line := line.removeprefix("\ufeff")).strip():  # Files joined by `cat` keep their BOMs.
            try:
                yield f"line {number}", _from_object(decoder.decode(line), settings, "line")
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{file}, line {number}: {error.msg} (column {error.pos + 1}); each line must be one JSON object, "
                    "or the whole file one array of them"
                ) from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{file}, line {number}: {error}") from None


def _array_in(file: File, content: io.BufferedReader, settings: DataSet) -> str | None:
    """Returns ijson's prefix for the records, unless each is on a line. An object may hold their array under a key."""
    head, column, found = content.peek(4096)[:4096], next(iter(settings.columns)), dict[str, None]()
    if (start := head.decode(json.detect_encoding(head), "ignore").lstrip()).startswith("["):
        return "item"
    with opened(file) as (again, _), contextlib.suppress(ijson.JSONError):
        pieces = (piece.encode() for piece in decoded(again, file, limit=_CHARACTERS_AT_ONCE))
        events, depth = ijson.basic_parse(ijson.from_iter(pieces)), 0
        for event, value in events:
            depth += _STEPS.get(event, 0)
            if event == "map_key" and depth == 1:
                key = value
            if (event, value) == ("map_key", column) and depth == 1:
                return "" if start.partition("\n")[0].strip() == "{" else None  # Indented objects take many lines.
            if (event, value) == ("map_key", column) and depth == 3:
                found[key] = None
            if not 0 < depth < 1000:
                break
    if len(found) > 1:
        raise InputError(
            f"{file} has records under each of the keys {list(found)}: save each list as a file of its own"
        )
    return next((f"{key}.item" for key in found), None)


def _json_array(file: File, content: io.BufferedReader, settings: DataSet, prefix: str) -> Iterator[tuple[str, Record]]:
    number, size = 1, 0

    def pieces() -> Iterator[bytes]:
        nonlocal size
        for piece in decoded(content, file, limit=_CHARACTERS_AT_ONCE):
            if (size := size + len(piece)) > MOST_CHARACTERS:
                raise ValueError(too_long("it"))
            yield piece.encode()

    try:
        for item in _items(ijson.basic_parse(ijson.from_iter(pieces()), multiple_values=not prefix), prefix):
            yield f"item {number}", _from_object(item, settings, "item of the array")
            number, size = number + 1, 0
    except InputError:
        raise
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        if "invalid char" in reason:
            reason += " (JSON has no NaN, no Infinity and no comments)"
        raise InputError(
            f"{file}, at item {number}: {reason}; the file must be one JSON array of objects, or an object on each line"
        ) from None
    except ValueError as error:
        raise InputError(f"{file}, item {number}: {error}") from None


def _items(events: Iterator[tuple[str, Any]], prefix: str) -> Iterator[Any]:
    """ijson names each event by its whole path, which takes quadratic memory in a file that only opens brackets."""

    def limited() -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            if (depth := depth + _STEPS.get(event[0], 0)) > 1000:
                raise ValueError(f"it is nested more than {_DEEPEST} levels deep; flatten it")
            yield event

    items: Iterator[Any] = ijson.items(ijson.parse(limited()), prefix, map_type=_Object)
    return items


def _columnar(file: File, content: io.BufferedReader, settings: DataSet, kind: Format) -> Iterator[tuple[str, Record]]:
    from pyarrow import ipc, parquet

    def wanted(names: list[str]) -> list[str]:
        try:
            return wanted_of(names, settings, "column")
        except ValueError as error:
            raise InputError(f"{file}: {error}") from None

    batches: Iterable[Any]
    with contextlib.ExitStack() as stack:
        if kind == "parquet":
            source = stack.enter_context(_seekable(file, content))
            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            names = wanted(table.schema_arrow.names)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)
        elif content.peek(6).startswith(b"ARROW1"):
            table = ipc.open_file(stack.enter_context(_seekable(file, content)))
            names, batches = wanted(table.schema.names), map(table.get_batch, range(table.num_record_batches))
        else:  # The datasets library saves Arrow's streaming format.
            source = stack.enter_context(_seekable(file, content))
            source.seek(max(source.seek(0, io.SEEK_END) - 8, 0))
            if source.read() != _END_OF_STREAM:
                raise InputError(f"{file} could not be read (it has no end, so it was cut short): copy it again")
            source.seek(0)
            batches = table = ipc.open_stream(source)
            names = wanted(table.schema.names)
        rows = (
            row
            for batch in batches
            for first in range(0, len(batch), _ROWS_AT_ONCE)
            for row in batch.select(names).slice(first, _ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict")
        )
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row


@contextlib.contextmanager
def _seekable(file: File, content: io.BufferedReader) -> Iterator[IO[bytes]]:
    """A table is read from its end, so a compressed one has to be unpacked first."""
    if not is_compressed(file) and content.seekable():
        yield content
        return
    with tempfile.TemporaryFile() as copy:
        while block := content.read(1 << 20):
            with writing(f"the unpacked copy of {file} in {tempfile.gettempdir()}", "$TMPDIR"):
                copy.write(block)
        yield copy
