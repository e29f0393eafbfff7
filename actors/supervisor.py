"""Runs every other actor, restarts those that crash, and keeps the record."""

import time
import traceback
from collections import Counter, defaultdict, deque
from typing import assert_never

import structlog
import trio

from actors.failure import ActorFailure, first_cause
from actors.mailbox import Mailbox, answer
from messages.supervision import (
    ActorStatus,
    ChildSpec,
    CrashRecord,
    InspectSupervisor,
    RestartChild,
    StartChild,
    StopChild,
    SupervisorMessage,
    SupervisorStatus,
)

log = structlog.get_logger()

_CRASHES_KEPT = 200
_REASONS_PER_KIND = 32  # they become metric labels
_ERROR_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 4000
_REQUESTED = {"operator": "restarted by an operator", "drill": "crashed on purpose"}


class CrashLoop(Exception):
    """An essential actor keeps crashing. The daemon exits, for systemd to start afresh."""


class Child:
    """One actor's record. No I/O."""

    def __init__(self, spec: ChildSpec, now: float) -> None:
        self.spec = spec
        self.started_at: float | None = now
        self.restarts = 0
        self.last_error: str | None = None
        self.last_traceback: str | None = None
        self.requested_restart: str | None = None
        self.life = trio.CancelScope()
        self.current_run = trio.CancelScope()
        self._recent_crashes: deque[float] = deque(maxlen=spec.intensity + 1)

    def note_crash(self, now: float) -> None:
        self._recent_crashes.append(now)
        while now - self._recent_crashes[0] > self.spec.period:
            self._recent_crashes.popleft()

    @property
    def looping(self) -> bool:
        return len(self._recent_crashes) > self.spec.intensity

    @property
    def backoff(self) -> float:
        doublings = max(0, len(self._recent_crashes) - 1)
        return min(self.spec.backoff * 2.0**doublings, self.spec.max_backoff)

    def status(self, now: float) -> ActorStatus:
        spec = self.spec
        return ActorStatus(
            name=spec.name,
            kind=spec.kind,
            parent=spec.parent or None,
            worker=spec.worker,
            state="restarting" if self.started_at is None else "running",
            uptime_secs=0.0 if self.started_at is None else now - self.started_at,
            restarts=self.restarts,
            last_error=self.last_error,
            last_traceback=self.last_traceback,
            mailbox=sum(mailbox.depth for mailbox in spec.mailboxes),
            mailbox_capacity=sum(mailbox.capacity for mailbox in spec.mailboxes),
            messages=sum(mailbox.accepted for mailbox in spec.mailboxes),
            dropped=sum(mailbox.dropped for mailbox in spec.mailboxes),
        )


class Supervisor:
    def __init__(self, inbox: Mailbox[SupervisorMessage]) -> None:
        self._inbox = inbox
        self._children: dict[str, Child] = {}
        self._crashes: deque[CrashRecord] = deque(maxlen=_CRASHES_KEPT)
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)

    async def run(self) -> None:
        spec = ChildSpec(
            name="supervisor", kind="supervisor", run=self.run, mailboxes=(self._inbox,), parent=""
        )
        own_record = Child(spec, trio.current_time())
        async with trio.open_nursery() as nursery:
            while True:
                match message := await self._inbox.receive():
                    case StartChild():
                        self._stop(message.spec.name)
                        child = Child(message.spec, trio.current_time())
                        self._children[child.spec.name] = child
                        nursery.start_soon(self._supervise, child, name=child.spec.name)
                    case StopChild():
                        self._stop(message.name)
                    case RestartChild():
                        answer(message.reply, self._restart(message.name, message.reason))
                    case InspectSupervisor():
                        listed = [own_record, *self._children.values()] if message.actors else []
                        answer(message.reply, await self._status(listed))
                    case _:
                        assert_never(message)

    def _stop(self, name: str) -> None:
        if child := self._children.pop(name, None):
            child.life.cancel()

    def _restart(self, name: str, reason: str) -> bool:
        child = self._children.get(name)
        if child and child.started_at is not None:
            child.requested_restart = reason
            child.current_run.cancel()
        return child is not None

    async def _status(self, children: list[Child]) -> SupervisorStatus:
        actors: list[ActorStatus] = []
        for start in range(0, len(children), 500):
            now = trio.current_time()
            actors += [child.status(now) for child in children[start : start + 500]]
            await trio.lowlevel.checkpoint()
        failures = {kind: dict(reasons) for kind, reasons in self._failures.items()}
        return SupervisorStatus(actors, list(self._crashes), failures)

    async def _supervise(self, child: Child) -> None:
        with child.life:
            while True:
                child.started_at = trio.current_time()
                child.requested_restart = None
                try:
                    with trio.CancelScope() as child.current_run:
                        await child.spec.run()
                        raise ActorFailure("exited", "the actor returned")
                except* Exception as error:  # a group may also hold the order to stop
                    child.note_crash(trio.current_time())
                    self._record(child, first_cause(error))
                    if child.looping and child.spec.escalates:
                        raise CrashLoop(f"{child.spec.name} keeps crashing") from error
                else:
                    reason = child.requested_restart or "operator"
                    self._record(child, ActorFailure(reason, _REQUESTED[reason]))
                child.started_at = None
                await trio.sleep(child.backoff)

    def _record(self, child: Child, error: BaseException) -> None:
        spec = child.spec
        reason = error.reason if isinstance(error, ActorFailure) else type(error).__name__
        counts = self._failures[spec.kind]
        counts[reason if reason in counts or len(counts) < _REASONS_PER_KIND else "other"] += 1
        child.restarts += 1
        child.last_error = f"{reason}: {error}"[:_ERROR_CHARACTERS]
        fields = {"actor": spec.name, "worker": spec.worker, "error": child.last_error}
        if isinstance(error, ActorFailure):
            child.last_traceback = None
            log.warning("actor failed", **fields)
        else:
            lines = traceback.format_exception(error)
            child.last_traceback = "".join(lines)[-_TRACEBACK_CHARACTERS:]
            log.error("actor crashed", **fields, exception=child.last_traceback)
        self._crashes.append(
            CrashRecord(time.time(), spec.name, spec.kind, reason, child.last_error)
        )
