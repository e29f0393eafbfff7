"""Reads the settings structs, so that errors, flags and the manual say the same thing."""

from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, inspect

_PRACTICALLY_UNBOUNDED = 1e12


class Shape(NamedTuple):
    """A type without its annotations and its `| None`."""

    type: inspect.Type
    description: str = ""
    secret: bool = False
    optional: bool = False


class Setting(NamedTuple):
    name: str
    annotation: Any
    shape: Shape
    default: Any  # msgspec.NODEFAULT if it is required

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT


@cache
def settings_of(struct: type[Struct]) -> dict[str, Setting]:
    settings = {}
    for field in msgspec.structs.fields(struct):
        factory = field.default_factory
        default = field.default if factory is msgspec.NODEFAULT else factory()
        shape = shape_of(inspect.type_info(field.type))
        settings[field.name] = Setting(field.name, field.type, shape, default)
    return settings


def shape_of(info: inspect.Type) -> Shape:
    if isinstance(info, inspect.Metadata):
        inner = shape_of(info.type)
        return inner._replace(
            description=(info.extra_json_schema or {}).get("description", inner.description),
            secret=(info.extra or {}).get("secret", inner.secret),
        )
    if isinstance(info, inspect.UnionType) and info.includes_none and len(info.types) == 2:
        (other,) = (part for part in info.types if not isinstance(part, inspect.NoneType))
        return shape_of(other)._replace(optional=True)
    return Shape(info)


def item_shape(shape: Shape) -> Shape | None:
    """The shape of a list's items; None if this is no list."""
    if isinstance(shape.type, inspect.CollectionType):
        return shape_of(shape.type.item_type)
    return None


def is_table(shape: Shape) -> bool:
    """Whether it is, or lists, something with keys: such a setting has no flag."""
    return isinstance((item_shape(shape) or shape).type, inspect.StructType | inspect.DictType)


def describe(shape: Shape) -> str:
    """What a value must be, to follow the words "must be"."""
    match shape.type:
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=values):
            return " or ".join(repr(value) for value in values)
        case inspect.IntType() | inspect.FloatType() as number:
            noun = "a whole number" if isinstance(number, inspect.IntType) else "a finite number"
            return f"{noun} {_bounds(number)}".strip()
        case inspect.StrType(min_length=shortest, max_length=longest):
            return f"text of {shortest or 0} to {longest} characters" if longest else "text"
        case inspect.CollectionType():
            return "a list of tables" if is_table(shape) else "a list"
        case inspect.StructType() | inspect.DictType():
            return "a table"
    return "a value of its declared type"


def _bounds(number: inspect.IntType | inspect.FloatType) -> str:
    limits = {"above": number.gt, "at least": number.ge, "below": number.lt, "at most": number.le}
    return " and ".join(
        f"{words} {limit:.12g}"
        for words, limit in limits.items()
        if limit is not None and abs(limit) < _PRACTICALLY_UNBOUNDED
    )


def stated(value: Struct) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return {
        name: getattr(value, name)
        for name, setting in settings_of(type(value)).items()
        if getattr(value, name) != setting.default
    }
