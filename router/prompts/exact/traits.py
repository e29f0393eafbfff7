"""Learns a template's traits as engines do: by rendering a few chats and comparing the results."""

from collections.abc import Mapping

from router.engines.chat_format import Json, Traits

_SYSTEM, _USER = {"role": "system", "content": "a"}, {"role": "user", "content": "b"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")

SYSTEM_TRIALS: dict[str, Json] = {
    "one system": {"messages": [_SYSTEM, _USER, _SYSTEM, _USER]},
    "another system": {"messages": [_SYSTEM, _USER, _SYSTEM | {"content": "c"}, _USER]},
}
EFFORT_TRIALS: dict[str, Json] = {
    effort: {"messages": [_USER], "reasoning_effort": effort} for effort in ("none", *_EFFORTS)
}


def traits_from(results: Mapping[str, object]) -> Traits:
    """`results` has each trial's text or tokens, or None if the template refused it."""
    one, another = (results[name] for name in SYSTEM_TRIALS)
    return Traits(
        later_system="rejected" if one is None else "omitted" if one == another else "kept",
        can_stop_thinking=results["none"] not in (None, *(results[each] for each in _EFFORTS)),
    )
