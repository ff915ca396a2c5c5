"""Reads the records of a file in any format, a few at a time."""

from __future__ import annotations

import contextlib
import io
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import IO, Any

import ijson

from megattn.common.errors import InputError
from megattn.training.data.columns import wanted_of
from megattn.training.data.conversations import Record
from megattn.training.data.delimited import delimited
from megattn.training.data.files import File, is_compressed, opened
from megattn.training.data.formats import Format
from megattn.training.data_schema import DataSet
from megattn.training.textfile import MOST_CHARACTERS, decoded, too_long
from megattn.training.writing import writing

_ROWS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 16
_DEEPEST = 64
_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_END_OF_STREAM = b"\xff" * 4 + bytes(4)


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
    columns = list(settings.columns)
    needed = set(columns if settings.reading == 1 and kind != "json" else (columns[0], columns[-1]))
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
