"""What a model's clients suffer. docs/operations.md says when each symptom is raised."""

from msgspec import Struct


class Waits(Struct, frozen=True):
    requests: int
    among: int
    mean_secs: float


class Unanswered(Struct, frozen=True):
    requests: int
    longest_secs: float
    workers: list[str]  # the first few


class Symptoms(Struct, frozen=True, kw_only=True):
    """None stands for one that is absent."""

    unanswered: Unanswered | None = None  # open requests that their engine seems to have lost
    abandoned: Waits | None = None  # their clients left without any output
    late: Waits | None = None  # first tokens
    usual_secs: float = 0.0  # to the first token of a request that has none before it
    queueing_secs: float | None = None  # the mean wait for an engine's attention
    lost_hits: float | None = None  # the share of long prompts' tokens that was computed twice
    is_uneven: bool = False  # some workers are nearly idle beside the others
