"""A command-line flag for every setting that is a value or a list of values."""

import argparse
from collections.abc import Mapping, Set
from functools import partial
from typing import Any

from msgspec import inspect

from router.config.schema import Setting, is_table, item_shape

# What most people need: `warmroute serve --help` shows these, and the manual opens with them.
COMMON_SETTINGS = (
    "host",
    "port",
    "admin_host",
    "admin_port",
    "gateway_processes",
    "worker_urls",
    "state_dir",
    "policy",
    "max_concurrent_requests",
    "worker_max_concurrent_requests",
    "queue_size",
    "queue_timeout_secs",
    "cache_wait_secs",
    "request_timeout_secs",
    "api_key",
    "admin_token",
    "tls_cert_path",
    "tls_key_path",
    "log_level",
    "log_format",
    "access_log",
)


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


def shorten_help(parser: argparse.ArgumentParser, flags: Set[str]) -> None:
    """Of these flags leave only the common ones in `--help`, and add `--help-all` for the rest."""
    parser.formatter_class = partial(_CommonFlagsFormatter, hidden=flags - set(COMMON_SETTINGS))
    parser.add_argument(
        "--help-all",
        action=_PrintAllFlags,
        nargs=0,
        default=argparse.SUPPRESS,
        help="Show every flag; --help has only the common ones.",
    )


class _CommonFlagsFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str, hidden: Set[str]) -> None:
        super().__init__(prog, max_help_position=32)  # most flags then take one line
        self._hidden = hidden

    def add_argument(self, action: argparse.Action) -> None:
        if action.dest not in self._hidden:
            super().add_argument(action)


class _PrintAllFlags(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        parser.formatter_class = argparse.HelpFormatter
        parser.print_help()
        parser.exit()


def given_flags(arguments: argparse.Namespace, settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in settings}


def without_no_limit(data: Mapping[str, Any]) -> dict[str, Any]:
    """SMG writes "no limit" as -1 or 0. As a flag, either also lifts the file's limit."""
    unlimited = str(data.get("max_concurrent_requests")) in ("-1", "0")
    return {**data, "max_concurrent_requests": None} if unlimited else dict(data)


def spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _placeholder(setting: Setting) -> str:
    match setting.shape.type:
        case inspect.LiteralType(values=values):
            return "|".join(map(str, values))
        case inspect.IntType() | inspect.FloatType():
            return "N"
    return setting.name.rpartition("_")[2].upper().replace("URLS", "URL")
