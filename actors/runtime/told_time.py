class ToldTime:
    """The time that an actor's state was last given, as a clock to hand to its parts.

    A lambda would close a cycle, and so keep a crashed actor's tables in memory.
    """

    now = 0.0

    def __call__(self) -> float:
        return self.now
