"""Learns a template's traits as engines do: by rendering a few chats and comparing the results."""

from collections.abc import Mapping

from router.engines.chat_format import Json, Traits, tool_call, tool_result

_SYSTEM, _USER = {"role": "system", "content": "a"}, {"role": "user", "content": "b"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_CALL = {"role": "assistant", "content": "c", "tool_calls": [tool_call("call00001", "f", "{}")]}
_THOUGHTS = ("one thought", "another thought")

SYSTEM_TRIALS: dict[str, Json] = {
    "one system": {"messages": [_SYSTEM, _USER, _SYSTEM, _USER]},
    "another system": {"messages": [_SYSTEM, _USER, _SYSTEM | {"content": "c"}, _USER]},
}
EFFORT_TRIALS: dict[str, Json] = {
    effort: {"messages": [_USER], "reasoning_effort": effort} for effort in ("none", *_EFFORTS)
} | {
    # Amid a tool call, since many templates forget the reasoning of finished answers.
    thought: {
        "messages": [_USER, _CALL | {"reasoning_content": thought}, tool_result("call00001", "d")],
        "reasoning_effort": "high",
    }
    for thought in _THOUGHTS
}


def traits_from(results: Mapping[str, object]) -> Traits:
    """`results` has each trial's text or tokens, or None if the template refused it."""
    one, another = (results[name] for name in SYSTEM_TRIALS)
    thought, other_thought = (results[name] for name in _THOUGHTS)
    return Traits(
        later_system="rejected" if one is None else "omitted" if one == another else "kept",
        can_stop_thinking=results["none"] not in (None, *(results[each] for each in _EFFORTS)),
        shows_reasoning=thought is None or thought != other_thought,
    )
