"""Each available target in turn."""

from actors.selector.policy import (
    Booking,
    Candidates,
    Column,
    Picker,
    Policy,
    PolicyType,
    Request,
    Settings,
)


class InTurn(Picker):
    def __init__(self) -> None:
        self._turn = 0

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        return self._turn % len(candidates)

    def booked(self, request: Request, booking: Booking) -> None:
        self._turn += 1


POLICY = PolicyType(Settings, lambda settings: Policy(picker=InTurn()))
