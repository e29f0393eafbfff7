"""A trace's file: its lines, which format they are in, and the rows of Azure's CSV files."""

import csv
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from messages.recording import Length

TraceFormat = Literal["mooncake", "recorded", "alibaba", "azure"]

_LONGEST_LINE = 2**20
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
_RECORDED = re.compile(r'"recording"\s*:\s*("?\d|.*"duration")')
_LINES_TO_HEADER, _LONGEST_HEADER = 10, 2**16
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
AZURE_HEADER = ",".join(_AZURE_COLUMNS)


class TraceError(ValueError):
    """The message names the file, the line and the cause."""


def filled_lines(path: Path) -> Generator[tuple[int, str]]:
    """Each with its number."""
    if not path.is_file():  # a pipe would lose its start, since a trace is opened more than once
        cause = "is not a plain file; save the trace to one" if path.exists() else "does not exist"
        raise TraceError(f"{path} {cause}")
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(_LONGEST_LINE), "")
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except UnicodeError:
        remedy = "save it as that, or name it .gz or .xz if it is compressed"
        raise TraceError(f"{path} is not UTF-8 text; {remedy}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise TraceError(f"{path} cannot be read: {error}") from None


def format_of(path: Path) -> TraceFormat:
    with closing(filled_lines(path)) as lines:
        for _, line in islice(lines, _LINES_TO_HEADER):
            if _RECORDED.search(line):
                return "recorded"
            if line.lstrip().startswith("{"):
                return "alibaba" if '"parent_chat_id"' in line else "mooncake"
            if _is_azure_header(line):
                return "azure"
    return "mooncake"


def _is_azure_header(line: str) -> bool:
    """It may lack a column, which is then named."""
    return sum(_plain(name) in _plain(line) for name in _AZURE_COLUMNS) > 1


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


class AzureTable:
    """`rows` gives the lines after the header."""

    def __init__(self, path: Path) -> None:
        lines = filled_lines(path)
        header = next(line for _, line in lines if _is_azure_header(line))
        self._delimiter = max(",;\t|", key=header.count)
        names = [_plain(name) for name in self._cells(header[:_LONGEST_HEADER])]
        if missing := [name for name in _AZURE_COLUMNS if _plain(name) not in names]:
            raise TraceError(f"{path} has no column {missing[0]}; it needs {AZURE_HEADER}")
        self._width = len(names)
        self._columns = [names.index(_plain(name)) for name in _AZURE_COLUMNS]
        self.rows = (each for each in lines if each[1].strip(f'{self._delimiter}" \r\n'))

    def parse(self, line: str) -> tuple[float, int, int]:
        """Milliseconds of Unix time, and the tokens of the prompt and of the answer."""
        cells = self._cells(line)
        if len(cells) < self._width or any(cells[self._width :]):
            raise ValueError(f"it has {len(cells)} cells, and the header has {self._width}")
        time, prompt, answer = (cells[column] for column in self._columns)
        return _unix_ms(time), _tokens("ContextTokens", prompt), _tokens("GeneratedTokens", answer)

    def _cells(self, line: str) -> list[str]:
        try:
            cells = next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(error) from None
        return [cell.strip() for cell in cells]


def _unix_ms(cell: str) -> float:
    try:
        time = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError(f"TIMESTAMP is {cell[:40]!r}, not like 2024-05-10 18:15:46.68") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1000


def _tokens(column: str, cell: str) -> int:
    try:
        if not re.search(r"\.\d{3}$", cell):  # 2.000 may be two, or two thousand
            count: int = msgspec.convert(cell, Length, strict=False)
            return count
    except msgspec.ValidationError:
        pass
    raise ValueError(f"{column} is {cell[:40]!r}, not a number of tokens in plain digits")
