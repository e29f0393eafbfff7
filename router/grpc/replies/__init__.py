"""From a model's tokens to text, reasoning and tool calls, for workers that send only tokens.

A new format is a subclass of `Parser` in a module here, and an entry in one of these tables.
"""

from collections.abc import Mapping

from router.grpc.replies.hermes import Hermes
from router.grpc.replies.parser import Parser
from router.grpc.replies.think import Think

OFF = "none"
TOOL_PARSERS: dict[str, type[Parser]] = {"hermes": Hermes}
REASONING_PARSERS: dict[str, type[Parser]] = {"think": Think}


def parser_for(
    parsers: Mapping[str, type[Parser]], configured: str | None, template: str
) -> type[Parser] | None:
    """The configured one, else the first that knows the chat template's format."""
    if configured:
        return parsers.get(configured)
    return next((parser for parser in parsers.values() if parser.fits(template)), None)
