"""The sampling fields that gRPC carries, under the names that they have in a request's body.

The bounds are checked here because some servers hand these to their scheduler unchecked.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-1e9, le=1e9)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class Sampling(TypedDict, total=False):
    temperature: Annotated[float, Meta(ge=0, le=1e6)]
    top_p: Annotated[float, Meta(ge=1e-30, le=1)]  # less would round to 0, which stands for 1
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)]
    min_p: Annotated[float, Meta(ge=0, le=1)]
    frequency_penalty: _Penalty
    presence_penalty: _Penalty
    repetition_penalty: Annotated[float, Meta(ge=1e-30, le=1e6)]
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    min_tokens: _Count
    stop: Annotated[list[_Stop], Meta(max_length=32)]  # each is looked for after every token
    stop_token_ids: Annotated[list[_Count], Meta(max_length=1024)]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    seed: Annotated[int, Meta(ge=-(2**31), lt=2**31)]
    logit_bias: Annotated[dict[_Count, _Bias], Meta(max_length=4096)]


_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "no_stop_trim": "include_stop_str_in_output",
}
SAMPLING_FIELDS = frozenset({*Sampling.__annotations__, *_OTHER_NAMES})


class Constraint(NamedTuple):
    """What the answer must conform to. A "choice" has a list, and the others have text."""

    kind: Literal["json_schema", "json_object", "regex", "grammar", "structural_tag", "choice"]
    value: Any = ""

    @property
    def characters(self) -> int:
        if self.kind == "choice":
            return sum(map(len, self.value))
        return 0 if self.kind == "json_object" else len(self.value)


class Generation(NamedTuple):
    """One call's wishes, apart from its prompt."""

    sampling: Sampling
    n: int = 1
    logprobs: int | None = None  # how many alternatives to give for each token
    constraint: Constraint | None = None
    streamed: bool = False
    rank: int | None = None
    reasons_first: bool = False  # so a constraint is for what follows the reasoning


def sampling_in(body: Mapping[str, Any]) -> Sampling:
    """Raises ValueError. Other fields are passed over."""
    given = {name: body[name] for name in body.keys() & SAMPLING_FIELDS if body[name] is not None}
    for other, name in _OTHER_NAMES.items():
        if other in given:
            given[name] = given.pop(other)
    if isinstance(stop := given.get("stop"), str):
        given["stop"] = [stop] if stop else []
    return msgspec.convert(given, Sampling, strict=False, str_keys=True)
