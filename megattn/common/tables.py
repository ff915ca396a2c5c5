"""Prints tables."""

from __future__ import annotations

from collections.abc import Sequence


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """Formats rows of cells as an aligned Markdown table. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["-" * width for width in widths], *body))
