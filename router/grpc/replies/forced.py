"""The schemas that force a tool call or JSON from a model, whatever its own format."""

from typing import Any

Json = dict[str, Any]


def arguments_schema(function: Json) -> Json:
    return function.get("parameters") or {"type": "object", "properties": {}}


def calls_schema(functions: list[Json], several: bool) -> Json:
    """What `REQUIRED_CALLS` reads."""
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


def in_channels(schema: Any) -> Json:
    """A structural tag for Harmony, which engines constrain from an answer's first token."""
    analysis = {
        "type": "tag",
        "begin": "<|channel|>analysis<|message|>",
        "content": {"type": "any_text"},
        "end": "<|end|>",
    }
    form = _sequence(
        {"type": "optional", "content": _sequence(analysis, _literal("<|start|>assistant"))},
        _literal("<|channel|>final <|constrain|>json<|message|>"),
        {"type": "json_schema", "json_schema": schema},
    )
    return {"type": "structural_tag", "format": form}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": elements}


def _literal(text: str) -> Json:
    return {"type": "const_string", "value": text}
