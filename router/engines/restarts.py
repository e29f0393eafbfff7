"""What a worker's earlier answers showed, against which its next ones are read."""

from xxhash import xxh3_64_hexdigest


class RestartSigns:
    def __init__(self) -> None:
        self.restarts = 0
        self._reset()

    def _reset(self) -> None:
        self.answered = False
        self.known_awake = False  # a load report has said so since the last health check
        self.stuck = False  # it has yet to pass a costly health check that it was given
        self._marks: dict[str, object] = {}
        self._work_done = 0.0

    @property
    def process(self) -> str | None:
        """As in `WorkerFacts`. Any router that asks the same process gets the same."""
        marks = sorted(self._marks.items())
        return xxh3_64_hexdigest(repr(marks).encode()) if marks else None

    def refused(self) -> None:
        if self.answered:
            self.restarts += 1
            self._reset()

    def saw_mark(self, name: str, mark: object) -> None:
        """`mark` differs from one process to the next, as a start time does. Empty is unknown."""
        if mark:
            if self._marks.get(name, mark) != mark:
                self._replaced()
            self._marks[name] = mark

    def saw_work_done(self, counters: list[float]) -> None:
        """Their sum only grows while one process lives."""
        if counters:
            if sum(counters) < self._work_done:
                self._replaced()
            self._work_done = sum(counters)

    def _replaced(self) -> None:
        self.restarts += 1
        self._reset()
        self.answered = True
