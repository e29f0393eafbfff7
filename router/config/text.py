"""Reads text files as editors save them."""

import json
from pathlib import Path

_MAX_BYTES = 64 * 2**20


def read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"the file is larger than {_MAX_BYTES // 2**20} MiB")
    return data


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark, and any line ending."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}; save it as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
