"""The terms in which an output format is written down: states, and the markers between them."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Literal, NamedTuple

Role = Literal[  # what the text in a state is
    "content",
    "reasoning",
    "arguments",  # of the tool that the client named
    "string",  # within arguments, and not escaped
    "space",  # white space, which is content after all if no marker follows
    "skip",  # nothing that the client needs
    "name",  # of a tool
    "key",  # the name of an argument
    "value",  # an argument, whose type only the tool's schema tells
    "bare",  # arguments like JSON, with keys unquoted, up to the next string
    "header",  # of a Harmony message, which says what its body is
    "json call",  # an object with a name and arguments
    "json arguments",
]


class TextState(NamedTuple):
    role: Role
    exits: Mapping[str, str] = {}  # by marker, the next state. A "{" is left for that state to read
    # The next state after JSON, or a value too long to be anything but a string. For "space" and
    # "skip", the state that reads what is neither a marker nor white space.
    otherwise: str | None = None
    declared_only: bool = False  # a name makes a call only if the request has that tool


def _random_id(name: str, number: int) -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True, eq=False)
class Format:
    """Of reasoning or of tool calls. An answer is read with one of each, whose states are merged.

    Reasoning begins in "opening" and leads to "answer", which is "content" unless the tools'
    format says otherwise. A call ends on the way to "calls".
    """

    states: Mapping[str, TextState]
    signs: tuple[str, ...] = ()  # patterns that are all in the chat template of such a model
    starts: Mapping[str, str] = field(default_factory=dict)  # the first state, by a prompt's end
    only_if_asked: bool = False  # the model does not reason by default
    call_id: Callable[[str, int], str] = _random_id  # from its name, and its number in the chat

    def fits(self, template: str) -> bool:
        return all(re.search(sign, template) for sign in self.signs)


class Step(NamedTuple):
    """A state, ready to be read in."""

    role: Role
    exits: Mapping[str, str]
    otherwise: str
    declared_only: bool
    beginnings: frozenset[str]  # of its markers
    begins_no_marker: Callable[[str], bool]  # far quicker than a search
    search: Callable[[str, int], re.Match[str] | None]  # also finds a beginning that ends the text
    search_whole: Callable[[str, int], re.Match[str] | None]


@cache
def markers_of(formats: tuple[Format, ...]) -> tuple[str, ...]:
    states = [state for each in formats for state in each.states.values()]
    return tuple({marker: None for state in states for marker in state.exits})


@lru_cache(256)
def steps_of(formats: tuple[Format, ...], hidden: tuple[str, ...]) -> Mapping[str, Step]:
    """`hidden` special tokens are dropped from content and reasoning, where they mark nothing."""
    texts: tuple[Role, ...] = ("content", "reasoning")
    states = {str(name): TextState(name, dict.fromkeys(hidden, name)) for name in texts}
    for each in formats:
        for name, state in each.states.items():
            states[name] = state._replace(exits={**states.get(name, state).exits, **state.exits})
    steps = {name: _step(state) for name, state in states.items()}
    return {"answer": steps["content"]} | steps


def _step(state: TextState) -> Step:
    beginnings = {marker[:end] for marker in state.exits for end in range(1, len(marker))}
    whole = [re.escape(marker) for marker in sorted(state.exits, key=len, reverse=True)]
    whole += [r"\S"] if state.otherwise and state.role in ("space", "skip") else []
    whole += ["<"] if state.role == "name" else []  # no name then, and perhaps another marker
    begun = [re.escape(beginning) + r"\Z" for beginning in sorted(beginnings)]
    return Step(
        role=state.role,
        exits=state.exits,
        otherwise=state.otherwise or "content",
        declared_only=state.declared_only,
        beginnings=frozenset(beginnings),
        begins_no_marker=frozenset(marker[0] for marker in state.exits).isdisjoint,
        search=re.compile("|".join(begun + whole) or "(?!)").search,
        search_whole=re.compile("|".join(whole) or "(?!)").search,
    )
