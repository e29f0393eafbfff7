"""What a request asks of its answer's form: tool calls, a schema, logprobs and usage."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from router.apis.body import Table
from router.grpc.requests.carried import NotCarried
from router.grpc.services.sampling import Constraint

_STRUCTURED = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_Text = Annotated[str, Meta(min_length=1)]
_STRUCTURED_TYPES = {  # the others are text
    "json": _Text | Table,
    "json_object": bool,
    "choice": Annotated[list[str], Meta(min_length=1, max_length=4096)],
}
_Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class AnswerForm(Struct):
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | _Alternatives | None = None
    top_logprobs: _Alternatives | None = None
    parallel_tool_calls: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    response_format: Table | None = None
    structured_outputs: Table | None = None
    regex: str | None = None
    ebnf: str | None = None

    def usage(self) -> Literal["never", "last", "always"]:
        if not (self.stream_options and self.stream_options.include_usage):
            return "never"
        return "always" if self.stream_options.continuous_usage_stats else "last"

    def alternatives(self, is_chat: bool) -> int | None:
        """How many tokens' logprobs go beside each chosen one's; None for no logprobs."""
        if not is_chat:
            return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if self.logprobs not in (None, False, True):
            raise ValueError("a chat's 'logprobs' is true or false; a number is for 'top_logprobs'")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("'top_logprobs' needs 'logprobs' to be true")
        return (self.top_logprobs or 0) if self.logprobs else None


def constraint_of(options: AnswerForm) -> Constraint | None:
    found = [Constraint("regex", options.regex)] if options.regex else []
    found += [Constraint("grammar", options.ebnf)] if options.ebnf else []
    match form := options.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": None}}:
            found.append(Constraint("json_object"))
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            found.append(schema_constraint(schema))
        case {"type": "structural_tag"}:
            found.append(Constraint("structural_tag", msgspec.json.encode(form).decode()))
        case _:
            raise ValueError("'response_format' needs a known type, and a json_schema its schema")
    for name, value in (options.structured_outputs or {}).items():
        if value is None or value is False:
            continue
        if name not in _STRUCTURED:
            raise NotCarried(f"{name[:100]!r} in 'structured_outputs'")
        wanted: Any = _STRUCTURED_TYPES.get(name, _Text)
        value = msgspec.convert(value, wanted)
        kind: Any = name
        found.append(schema_constraint(value) if name == "json" else Constraint(kind, value))
    if len(found) > 1:
        raise ValueError("it asks for more than one kind of structured output")
    return found[0] if found else None


def schema_constraint(schema: Any) -> Constraint:
    text = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return Constraint("json_schema", text)
