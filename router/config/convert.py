"""Turns plain data into a struct, or says which key is wrong and why, never showing a secret."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from router.config.schema import Setting, Shape, describe, item_shape, settings_of, shape_of

S = TypeVar("S", bound=Struct)

_SHOWN_CHARACTERS = 80
_PUNCTUATION = re.compile(r"[-_. ]")
_SYNONYMS = {"warn": "warning"}


class ConfigError(ValueError):
    """A setting that cannot be used. The message is one line, fit for an operator."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}" if key else reason)


class Referenced(str):
    """Text from a reference, which may hold a secret, whichever setting it was given to."""


def convert(data: Any, struct: type[S], key: str = "") -> S:
    if not isinstance(data, dict):
        raise ConfigError(key, "must be a table of keys and values")
    settings = settings_of(struct)
    values = convert_values(data, settings, key)
    for name, setting in settings.items():
        if setting.required and name not in values:
            raise ConfigError(subkey(key, name), "is required")
    try:
        return msgspec.convert(values, struct)
    except msgspec.ValidationError as error:  # a table's size, or the struct's own checks
        raise ConfigError(key, str(error).replace("`$.", "`")) from None


def convert_values(
    data: Mapping[str, Any], settings: Mapping[str, Setting], key: str
) -> dict[str, Any]:
    for name in data:
        if name not in settings:
            raise ConfigError(subkey(key, name), "unknown key" + nearest(name, settings))
    return {
        name: _value(value, settings[name].shape, subkey(key, name)) for name, value in data.items()
    }


def nearest(name: str, known: Iterable[str], closeness: float = 0.4) -> str:
    matches = difflib.get_close_matches(name[:_SHOWN_CHARACTERS].lower(), known, 1, closeness)
    return f"; the nearest known one is {matches[0]}" if matches else ""


def respelled(name: str, known: Collection[str]) -> str:
    """The known name that differs only in capitals and punctuation; else the name as given."""
    if name in known:
        return name
    by_letters = {_PUNCTUATION.sub("", each).lower(): each for each in known}
    letters = _PUNCTUATION.sub("", name).lower()
    return by_letters.get(letters) or by_letters.get(_SYNONYMS.get(letters, ""), name)


def subkey(key: str, name: str) -> str:
    name = name[:_SHOWN_CHARACTERS]
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        name = ascii(name)
    return f"{key}.{name}" if key else name


def _value(value: Any, shape: Shape, key: str) -> Any:
    kind = shape.type
    if value is None and shape.optional:
        return None
    if isinstance(kind, inspect.StructType):
        return convert(value, kind.cls, key)
    if isinstance(kind, inspect.DictType):
        if not isinstance(value, dict):
            raise ConfigError(key, "must be a table of keys and values")
        names, values = shape_of(kind.key_type), shape_of(kind.value_type)
        if isinstance(values.type, inspect.StrType):
            # Not a float, whose spelling is lost: 1.10 would become "1.1".
            value = {k: str(v).lower() if isinstance(v, int) else v for k, v in value.items()}
        return {
            _value(name, names, subkey(key, name)): _value(item, values, subkey(key, name))
            for name, item in value.items()
        }
    if items := item_shape(shape):
        if not isinstance(value, list | tuple):
            raise ConfigError(key, f"must be {describe(shape)}")
        return [_value(item, items, f"{key}[{i}]") for i, item in enumerate(value)]
    return _scalar(value, shape, key)


def _scalar(value: Any, shape: Shape, key: str) -> Any:
    annotation = _annotation(shape.type)
    if annotation is Any:
        return str(value) if isinstance(value, str) else value
    given = value
    if isinstance(value, str):
        value = str(value).strip()
        if not value.isprintable() or (shape.secret and not value.isascii()):
            allowed = "printable ASCII" if shape.secret else "printable"
            raise ConfigError(key, f"must hold only {allowed} characters")
        if isinstance(shape.type, inspect.LiteralType):
            value = respelled(value, [str(each) for each in shape.type.values])
    try:
        if isinstance(shape.type, inspect.FloatType) and isinstance(value, str):
            value = float(value)  # also takes ".5"
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError
        # Not strict, because flags and environment variables give every value as text.
        return msgspec.convert(value, annotation, strict=False)
    except ValueError:
        hidden = shape.secret or isinstance(given, Referenced | dict | list)
        hidden |= isinstance(given, str) and isinstance(shape.type, inspect.StrType)
        hidden |= "@" in str(given)  # a URL with a password, given to the wrong setting
        shown = "" if hidden else f", not {ascii(given)[:_SHOWN_CHARACTERS]}"
        if isinstance(shape.type, inspect.StrType) and isinstance(given, int | float | date):
            shown += "; put it in quotes"
        raise ConfigError(key, f"must be {describe(shape)}{shown}") from None


def _annotation(kind: inspect.Type) -> Any:
    match kind:
        case inspect.BoolType():
            return bool
        case inspect.StrType():
            return Annotated[str, Meta(min_length=kind.min_length, max_length=kind.max_length)]
        case inspect.IntType() | inspect.FloatType():
            bounds = Meta(**{name: getattr(kind, name) for name in ("gt", "ge", "lt", "le")})
            return Annotated[int if isinstance(kind, inspect.IntType) else float, bounds]
        case inspect.LiteralType():
            return Literal[kind.values]
    return Any
