"""Work on a body is tried at once, and begun again in a thread if it turns out to be long."""


class OverBudget(Exception):
    pass


class Budget:
    def __init__(self, amount: float) -> None:
        self._left = amount

    def spend(self, cost: int) -> None:
        """Before the work is done."""
        self._left -= cost
        if self._left < 0:
            raise OverBudget
