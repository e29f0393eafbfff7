"""The `warmroute` command. Only the chosen subcommand is imported."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from actors.runtime.failure import first_cause
from router.config.convert import ConfigError, nearest

# Each is a module of router.commands, with `add_arguments(parser)` and `run(arguments) -> int`.
# One with the flags of `serve` also has `parse(parser, words)`, which knows other routers' flags.
COMMANDS = {
    "serve": "Run the router.",
    "bridge": "Serve one engine's KV events to routers, over a websocket.",
    "demo": "Run the router with a simulated fleet and sample traffic.",
    "check": "Validate a configuration, and probe its workers, feeds and tokenizers.",
    "status": "Show a running router's workers and actors.",
    "drain": "Stop a worker's new requests, and wait until it is idle.",
    "resume": "Send requests to a drained worker again.",
    "replay": "Compare policies on a trace or a generated workload, or drive a router with it.",
}

FAILED = 1
BAD_SETTINGS = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_SETTINGS, f"warmroute: {message} (see {self.prog} --help)\n")

    def parse_strictly(self, words: Sequence[str]) -> argparse.Namespace:
        """Unlike argparse's own message, never repeats a value, which may be a key."""
        arguments, unknown = self.parse_known_args(words)
        for word in unknown:
            if word.startswith("--"):
                flag = re.split(r"[^\w-]", word)[0]
                self.error(f"unknown flag {flag}{nearest(flag, self._option_string_actions)}")
        if unknown:
            self.error("a value is not attached to any flag")
        return arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run(words)
    except* KeyboardInterrupt:
        status = INTERRUPTED
    except* (ConfigError, OSError) as errors:
        print(f"warmroute: {(error := first_cause(errors))}", file=sys.stderr)
        status = BAD_SETTINGS if isinstance(error, ConfigError) else FAILED
    return status


def _run(words: list[str]) -> int:
    parser = _Parser(
        prog="warmroute", description="A KV-cache-aware router for fleets of LLM engines."
    )
    parser.add_argument("--version", action="version", version=f"warmroute {version('warmroute')}")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        choices.add_parser(name, help=summary)
    name = parser.parse_strictly(words[:1] or ["--help"]).command

    command = importlib.import_module(f"router.commands.{name}")
    parser = _Parser(
        prog=f"warmroute {name}",
        usage="%(prog)s [flags]",
        description=COMMANDS[name],
        allow_abbrev=False,  # a later flag would change what an abbreviation means
    )
    command.add_arguments(parser)
    parse = getattr(command, "parse", _Parser.parse_strictly)
    return int(command.run(parse(parser, words[1:])))
