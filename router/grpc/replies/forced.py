"""Tool calls that the engine was made to write to a JSON schema, whatever the model's format."""

from typing import Any

from router.grpc.replies.json_call import JsonCall
from router.grpc.replies.parser import Parser, Piece

Json = dict[str, Any]


def arguments_schema(function: Json) -> Json:
    return function.get("parameters") or {"type": "object", "properties": {}}


def calls_schema(functions: list[Json], several: bool) -> Json:
    """What `RequiredCalls` reads."""
    calls = []
    definitions: Json = {}
    for function in functions:
        arguments = dict(arguments_schema(function))
        for name, definition in arguments.pop("$defs", {}).items():  # references start at the root
            if definitions.setdefault(name, definition) != definition:
                raise ValueError(f"two tools define {name[:100]!r} differently")
        name_schema = {"type": "string", "enum": [function["name"]]}
        calls.append(
            {
                "type": "object",
                "properties": {"name": name_schema, "arguments": arguments},
                "required": ["name", "arguments"],
            }
        )
    schema: Json = {"type": "array", "minItems": 1, "items": {"anyOf": calls}}
    if not several:
        schema["maxItems"] = 1
    return schema | {"$defs": definitions} if definitions else schema


class NamedCall(Parser):
    """The whole answer is the arguments of the tool that the client named."""

    def __init__(self, name: str) -> None:
        self._opening: list[Piece] = [("call", name)]

    def feed(self, text: str) -> list[Piece]:
        if self._opening and not (text := text.lstrip()):
            return []
        opening, self._opening = self._opening, []
        return [*opening, ("arguments", text)]


class RequiredCalls(Parser):
    """The whole answer is a list of calls."""

    _call: JsonCall | None = None

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text:
            if self._call is None:
                if (start := text.find("{")) < 0:
                    break
                self._call, text = JsonCall(), text[start:]
            pieces += self._call.feed(text)
            if self._call.rest is None:
                break
            text = self._call.rest
            pieces += self.finish()
        return pieces

    def finish(self) -> list[Piece]:
        call, self._call = self._call, None
        return [("content", call.text)] if call and not call.is_call else []
