"""Reads the rows of a CSV or TSV file."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from megattn.common.errors import InputError
from megattn.training.data.columns import wanted_of
from megattn.training.data.conversations import Record
from megattn.training.data.files import File, opened
from megattn.training.data_schema import DataSet
from megattn.training.textfile import MOST_CHARACTERS, decoded

_LINES_ABOVE_HEADER = 10
_NO_DELIMITER = "\0"  # No text holds it.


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
    readings, fitting, columns = [], [], list(settings.columns)
    needed = {columns[0], columns[-1]}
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
