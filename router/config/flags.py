"""A command-line flag for every setting that is a value or a list of values."""

import argparse
from collections.abc import Mapping
from typing import Any

from msgspec import inspect

from router.config.schema import Setting, is_table, item_shape


def add_flags(parser: argparse.ArgumentParser, title: str, settings: Mapping[str, Setting]) -> None:
    """Values stay text, so that they pass the same checks as those of a file."""
    group = parser.add_argument_group(title, conflict_handler="error")
    for setting in settings.values():
        if is_table(setting.shape):
            continue
        options: dict[str, Any] = {"metavar": _placeholder(setting)}
        if isinstance(setting.shape.type, inspect.BoolType):
            options = {"action": argparse.BooleanOptionalAction}
        elif item_shape(setting.shape):
            options |= {"nargs": "+", "action": "extend"}
        text = setting.shape.description
        if not setting.required and setting.default not in (None, ()):
            text += f" Default: {spelled(setting.default)}."
        group.add_argument(
            setting.flag,
            dest=setting.name,
            default=argparse.SUPPRESS,
            required=setting.required,
            help=text.replace("%", "%%"),
            **options,
        )


def given_flags(arguments: argparse.Namespace, settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in settings}


def spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _placeholder(setting: Setting) -> str:
    match setting.shape.type:
        case inspect.LiteralType(values=values):
            return "|".join(map(str, values))
        case inspect.IntType() | inspect.FloatType():
            return "N"
    return setting.name.rpartition("_")[2].upper().replace("URLS", "URL")
