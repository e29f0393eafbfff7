"""Plain text for a terminal, in which nothing that an engine said can act as a control code."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """One line a row, never wrapped or cut, so that grep and awk work on it."""
    cells = [["-" if cell is None else printable(cell) for cell in r] for r in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
