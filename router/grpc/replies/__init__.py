"""From a model's tokens to text, reasoning and tool calls, for workers that send only tokens.

A new format is a subclass of `Parser` in a module here, and an entry in one of these tables.
"""

from collections.abc import Mapping

from messages.config import ModelSettings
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


def describe_format(template_source: str, settings: ModelSettings) -> tuple[bool, str]:
    """Whether a model's outputs can be parsed, and a sentence that says how."""
    tools = parser_for(TOOL_PARSERS, settings.tool_parser, template_source)
    reasoning = parser_for(REASONING_PARSERS, settings.reasoning_parser, template_source)
    names = (parser.__name__.lower() if parser else OFF for parser in (tools, reasoning))
    return True, "the tool parser is {}, the reasoning parser {}.".format(*names)
