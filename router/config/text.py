"""Reads a file that a person has saved, in UTF-8, -16 or -32."""

import json
from io import BytesIO, TextIOWrapper
from pathlib import Path

_MAX_BYTES = 64 * 2**20


def read_text(path: Path) -> str:
    """Raises `OSError` or `ValueError`."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"the file is larger than {_MAX_BYTES // 2**20} MiB")
    try:
        return TextIOWrapper(BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}; save it as UTF-8") from None
