"""Feeds a parser, and finds the real chat templates that the `trl` package ships."""

from importlib.metadata import distribution
from pathlib import Path

from router.grpc.replies.parser import Parser

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))  # importing it needs torch


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def chunks(whole, lengths):
    at = 0
    while at < len(whole):
        for length in lengths:
            yield whole[at : at + length]
            at += length


def read(reading, text, lengths=(10**6,), ending="cut"):
    """The pieces, with neighbours of one kind joined."""
    parser, joined = Parser(reading), []
    pieces = []
    for chunk in filter(None, chunks(text, lengths)):
        pieces += [("content", chunk)] if parser.is_content(chunk) else parser.feed(chunk)
    for kind, part in pieces + parser.feed("", ending):
        if joined and joined[-1][0] == kind != "call":
            part = joined.pop()[1] + part
        joined.append((kind, part))
    return joined
