"""Arguments that a model writes as plain text, as JSON of the types that a tool's schema gives."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import json

from router.process.threads import checkpoint

Types = frozenset[str]  # as JSON Schema names them. None at all allows any

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_SCHEMAS = 64  # that are looked at for one argument
_LONGEST_PYTHON = 2**15  # its parser is slow
_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|[tT]rue|[fF]alse|null|None")
_BARE_WORD = re.compile(r"([^{}\[\],:]+)(:?)")


def argument_types(schema: Any) -> dict[str, Types]:
    """It blocks."""
    return {
        key: frozenset(_types(argument, schema))
        for part in _alternatives(schema, schema)
        if isinstance(arguments := part.get("properties"), dict)
        for key, argument in arguments.items()
    }


def _types(schema: Any, root: Any) -> Iterator[str]:
    for part in _alternatives(schema, root):
        named = part.get("type")
        for name in named[:8] if isinstance(named, list) else [named]:
            if isinstance(name, str):
                yield "number" if name == "integer" else name
        values = [part["const"]] if "const" in part else part.get("enum")
        if named is None and isinstance(values, list):
            yield from (_TYPES[type(value)] for value in values[:_MOST_SCHEMAS])


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and those that it refers to or is made of."""
    checkpoint()
    found = [schema]
    for part in found:
        if isinstance(part, dict):
            more = [_referred(part.get("$ref"), root)]
            for word in ("anyOf", "oneOf", "allOf"):
                more += listed[:_MOST_SCHEMAS] if isinstance(listed := part.get(word), list) else []
            found += more[: _MOST_SCHEMAS - len(found)]
    return [part for part in found if isinstance(part, dict)]


def _referred(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for key in reference[:1024].split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def is_text(types: Types) -> bool:
    """Whether anything longer than "null" is a string."""
    return "string" in types and types <= {"string", "null"}


def as_json(text: str, types: Types) -> str:
    """What is of no other allowed type is a string."""
    with suppress(Exception):  # Python's parser raises all kinds
        try:
            value, written = json.decode(text), text.strip()
        except ValueError:  # some templates write values as Python prints them
            value = ast.literal_eval(text.strip()) if len(text) <= _LONGEST_PYTHON else text
            written = json.encode(value).decode() if type(value) not in (int, float) else ""
        kind = _TYPES.get(type(value), "string")
        if written and kind != "string" and (kind in types or "string" not in types):
            return written
    return quoted(text)


def quoted(text: str) -> str:
    return json.encode(text).decode()


def with_quoted_keys(text: str) -> str:
    def mended(found: re.Match[str]) -> str:
        word, colon = found[1].strip(), found[2]
        if colon or not _SCALAR.fullmatch(word):
            return (word and quoted(word)) + colon
        return "null" if word == "None" else word.lower()

    return _BARE_WORD.sub(mended, text)
