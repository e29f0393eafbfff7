"""How a chat's answers will be read, and the constraint that makes a forced call readable."""

from typing import NamedTuple

from msgspec import Raw, json

from router.apis.body import Table
from router.engines.client import as_table, as_tables
from router.grpc.replies import ModelFormats
from router.grpc.replies.forced import arguments_schema, calls_schema, in_channels
from router.grpc.replies.formats import NAMED_CALL, REASONING_FORMATS, REQUIRED_CALLS, TOOL_FORMATS
from router.grpc.replies.parser import AnswerReading
from router.grpc.replies.states import Format
from router.grpc.replies.values import argument_types
from router.grpc.requests.answer_form import schema_constraint
from router.grpc.requests.carried import NotCarried
from router.grpc.requests.continued import after_written, continued_text
from router.grpc.services.sampling import Constraint


class ChatReading(NamedTuple):
    reading: AnswerReading | None
    constraint: Constraint | None
    reasons_first: bool


class _Calling(NamedTuple):
    format: Format | None = None
    functions: list[Table] = []  # noqa: RUF012
    forcing: Constraint | None = None
    named: str | None = None


def chat_reading(
    body: Table, model: ModelFormats, prompt_end: str, constraint: Constraint | None
) -> ChatReading:
    """`prompt_end` reaches back past a continued message, and `constraint` is the client's.

    Raises `NotCarried` if the answer could not be read.
    """
    if model.reasoning is None:
        remedy = f"Set its reasoning_parser if it writes one of: {', '.join(REASONING_FORMATS)}."
        raise NotCarried("chats with this model's kind of reasoning", remedy)
    reasoning, tools = REASONING_FORMATS.get(model.reasoning), TOOL_FORMATS.get(model.tools or "")
    calling = _calling(body, tools)
    constraint = calling.forcing or constraint
    if not (reasoning or calling.format):
        return ChatReading(None, constraint, False)
    start, written = _start(reasoning, prompt_end, continued_text(body))
    if constraint and written:  # which is no part of what the engine constrains
        start, written = _constrained_start(reasoning, start, written), ""
    if constraint and start == "header":
        constraint = _within_channels(constraint)
    typed = calling.format is not None and "value" in calling.format.states
    reading = AnswerReading(
        formats=tuple(filter(None, (reasoning, calling.format))),
        start=start,
        tools={
            each["name"]: argument_types(each.get("parameters")) if typed else {}
            for each in calling.functions
        },
        named=calling.named,
        one_call=body.get("parallel_tool_calls") is False,
        call_id=(tools or Format).call_id,
        earlier_calls=_earlier_calls(body) if calling.format else 0,
    )
    if written:
        reading = after_written(reading, written, body.get("n") or 1)
    return ChatReading(reading, constraint, bool(reasoning and _reasons(body, reasoning, start)))


def _start(reasoning: Format | None, prompt_end: str, continued: str) -> tuple[str, str]:
    """The state in which the answer's turn opens, and what the prompt has of it from there on."""
    before, own = prompt_end.rstrip(), continued.strip()
    if own and before.endswith(own):  # unless the template rewrites it
        at = len(before) - len(own)
        before, continued = before[:at].rstrip(), prompt_end[at:]
    elif reasoning and before.endswith(tuple(filter(None, reasoning.starts))):
        continued = ""
    starts = reasoning.starts if reasoning else {"": "answer"}
    return next(state for end, state in starts.items() if before.endswith(end)), continued


def _constrained_start(reasoning: Format | None, start: str, written: str) -> str:
    if not reasoning or "opened" not in reasoning.states:  # no engine waits for its end
        return "answer"
    # With one more character, so that nothing is left undecided.
    reading = after_written(AnswerReading(formats=(reasoning,), start=start), f"{written}.")
    return "opened" if reading.start == "reasoning" else "answer"


def _calling(body: Table, own: Format | None) -> _Calling:
    choice, tools = body.get("tool_choice") or "auto", body.get("tools") or ()
    if choice == "none" or (choice == "auto" and not tools):
        return _Calling()
    functions = [tool["function"] for tool in tools]
    if choice == "auto":
        if not own:
            remedy = f"Set its tool_parser if it writes one of: {', '.join(TOOL_FORMATS)}."
            raise NotCarried("tools in this model's format", remedy)
        return _Calling(own, functions)
    if choice == "required" and functions:
        schema = calls_schema(functions, several=body.get("parallel_tool_calls") is not False)
        return _Calling(REQUIRED_CALLS, functions, schema_constraint(schema))
    if isinstance(choice, dict) and choice.get("type") != "function":
        raise NotCarried("this kind of 'tool_choice'")
    name = choice["function"]["name"] if isinstance(choice, dict) else None
    named = [function for function in functions if function["name"] == name]
    if not (named and isinstance(name, str) and name.isprintable()):
        raise ValueError("'tool_choice' asks for a tool that is not among 'tools'")
    return _Calling(NAMED_CALL, named, schema_constraint(arguments_schema(named[0])), name)


def _within_channels(constraint: Constraint) -> Constraint:
    if constraint.kind not in ("json_schema", "json_object"):
        raise NotCarried("structured output other than JSON from this model")
    schema = constraint.value if constraint.kind == "json_schema" else '{"type":"object"}'
    tag = in_channels(json.decode(schema, type=Raw))
    return Constraint("structural_tag", json.encode(tag).decode())


def _earlier_calls(body: Table) -> int:
    return sum(len(each.get("tool_calls") or ()) for each in as_tables(body["messages"]))


def _reasons(body: Table, reasoning: Format, start: str) -> bool:
    """If in doubt, no: an engine that waits for reasoning in vain enforces no constraint."""
    if start != "opening" or body.get("continue_final_message"):
        return start == "opened"
    given = as_table(body.get("chat_template_kwargs"))
    effort = given.get("reasoning_effort", body.get("reasoning_effort"))
    by_effort = effort != "none" if effort else not reasoning.only_if_asked
    return bool(given.get("enable_thinking", given.get("thinking", by_effort)))
