"""Failures that are expected, such as a refused connection, and that still restart an actor."""


class ActorFailure(Exception):
    """Counted under `reason`, one of a few fixed words, and logged without a traceback."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
