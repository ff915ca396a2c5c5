"""Reads the records of a JSON, CSV, parquet or Arrow file, a few at a time."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import IO, Any, NamedTuple

import ijson

from megattn.common.errors import InputError
from megattn.training.data.files import File, is_compressed
from megattn.training.data.formats import Format
from megattn.training.data_schema import DataSet
from megattn.training.textfile import decoded
from megattn.training.writing import writing

TOOLS = "tools"  # the optional column with the functions that a conversation may call
Record = dict[str, Any]
_ROWS_AT_ONCE = 256
_LINES_ABOVE_HEADER = 10
_CHARACTERS_AT_ONCE = 1 << 16


def records(
    file: File, kind: Format, content: io.BufferedReader, settings: DataSet
) -> Iterator[tuple[str, Record | None]]:
    """Yields each record's place in the file, and its wanted columns. None stands for a table's row with a null."""
    if kind in ("csv", "tsv"):
        return _delimited(file, content, settings, "\t,;|" if kind == "tsv" else ",;\t|")
    if kind in ("parquet", "arrow"):
        return _columnar(file, content, settings, kind)
    head = content.peek(4096)[:4096]
    is_array = head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("[")
    return (_json_array if is_array else _json_lines)(file, content, settings)


def _wanted(names: Sequence[str], settings: DataSet, word: str) -> list[str]:
    """Returns the names to read. Raises unless each of the set's columns stands exactly once among `names`."""
    for column, key in settings.columns.items():
        if column not in names:
            raise ValueError(f"no {word} {column!r}; set data.{key} to one of {list(names)}{_hint(names, key)}")
        if names.count(column) > 1:
            raise ValueError(f"the {word} {column!r} stands {names.count(column)} times; keep one")
    return [*settings.columns, *([TOOLS] if settings.has_conversations and TOOLS in names else [])]


def _hint(names: Sequence[str], key: str) -> str:
    if key != "messages_key" and (found := [name for name in ("messages", "conversations") if name in names]):
        return f", or set data.messages_key={found[0]} to train on conversations"
    if key != "prompt_key" and "prompt" in names and "completion" in names:
        return ", or set data.prompt_key=prompt and data.completion_key=completion to train on pairs"
    return ""


class _Object(dict[str, Any]):
    """A JSON object that remembers a key which stands twice."""

    repeats: tuple[str, ...] = ()

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.repeats += (key,)
        super().__setitem__(key, float(value) if isinstance(value, Decimal) else value)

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
    return {name: value[name] for name in _wanted([*value, *getattr(value, "repeats", ())], settings, "key")}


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


def _json_array(file: File, content: io.BufferedReader, settings: DataSet) -> Iterator[tuple[str, Record]]:
    pieces, number = decoded(content, file, limit=_CHARACTERS_AT_ONCE), 1
    try:
        for item in ijson.items(ijson.from_iter(piece.encode() for piece in pieces), "item", map_type=_Object):
            yield f"item {number}", _from_object(item, settings, "item of the array")
            number += 1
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


class _Header(NamedTuple):
    line: int  # counted from 1
    mark: str  # the delimiter
    names: list[str]
    is_spaced: bool  # whether a space follows each delimiter, and so is no part of the cells


def _delimited(file: File, content: io.BufferedReader, settings: DataSet, marks: str) -> Iterator[tuple[str, Record]]:
    """Python's reader is used, because pyarrow's takes the rest of a file for one cell if a quote is never closed."""
    csv.field_size_limit(2**31 - 1)
    lines = decoded(content, file, newline="")
    if not any(map(str.strip, top := list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1)))):
        top += itertools.islice(filter(str.strip, lines), 1)
        if not any(map(str.strip, top)):
            return
    start, mark, names, is_spaced = _find_header(top, settings, marks)
    reader = csv.reader(itertools.chain(top[start:], lines), delimiter=mark, skipinitialspace=is_spaced, strict=True)
    number, repeated = start, next(csv.reader(top[start - 1 : start], delimiter=mark, skipinitialspace=is_spaced))
    try:
        places = {name: names.index(name) for name in _wanted(names, settings, "column")}
        number += 1
        for cells in reader:
            # Files that were joined by `cat` repeat their header.
            if any(map(str.strip, cells)) and [cells[0].removeprefix("\ufeff"), *cells[1:]] != repeated:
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


def _find_header(top: list[str], settings: DataSet, marks: str) -> _Header:
    """Returns the first line that has the wanted columns, and more cells than any title above it.

    If there is none, it returns the first line that is not blank, so that the error can list its names.
    """
    readings, fitting = [], []
    for mark in marks:
        widest = 0
        for number, line in enumerate(top, 1):
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
            wanted = {column.lower(): column for column in settings.columns if column not in names}
            names = [wanted.get(name.lower(), name) for name in names]
            if (width := sum(map(bool, names))) > widest:
                readings.append(_Header(number, mark, names, line.count(f"{mark} ") >= max(width - 1, 1)))
                fitting += readings[-1:] * (settings.columns.keys() <= set(names))
                widest = width
    return min(fitting or readings, key=lambda each: (each.line, -len(each.names)))


def _columnar(
    file: File, content: io.BufferedReader, settings: DataSet, kind: Format
) -> Iterator[tuple[str, Record | None]]:
    from pyarrow import ipc, parquet

    def wanted(names: list[str]) -> list[str]:
        try:
            return _wanted(names, settings, "column")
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
            batches = table = ipc.open_stream(content)
            names = wanted(table.schema.names)
        rows = (
            row
            for batch in batches
            for first in range(0, len(batch), _ROWS_AT_ONCE)
            for row in batch.select(names).slice(first, _ROWS_AT_ONCE).to_pylist()
        )
        for number, row in enumerate(map(_without_nulls, rows), 1):
            yield f"row {number}", row if settings.columns.keys() <= row.keys() else None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others in its column, and fills them with nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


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
