"""Each available target in turn."""

from itertools import count

from actors.selector.policy import Candidates, Column, Picker, Policy, PolicyType, Request, Settings


class InTurn(Picker):
    def __init__(self) -> None:
        self._turns = count()

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        return next(self._turns) % len(candidates)


POLICY = PolicyType(Settings, lambda settings: Policy(picker=InTurn()))
