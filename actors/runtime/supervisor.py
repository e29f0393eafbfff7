"""Runs every other actor, restarts those that crash, and keeps the record."""

import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, assert_never

import structlog
import trio
from msgspec import Struct

from actors.runtime.failure import ActorFailure, first_cause, forget_frames
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from messages.inboxes import SupervisorInbox
from messages.supervision import (
    ActorStatus,
    CrashRecord,
    InspectCrashes,
    InspectSupervisor,
    RestartChild,
    Start,
    StopChild,
    SupervisorStatus,
)

log = structlog.get_logger()

Run = Callable[[], Awaitable[None]]

_CRASHES_KEPT = 100  # with a traceback, and as many without
_CRASHES_KEPT_AN_ACTOR = 10  # likewise
_REASONS_PER_KIND = 32  # they become metric labels
_ERROR_CHARACTERS = 500
_TRACEBACK_CHARACTERS = 4000
_REQUESTED = {"operator": "restarted by an operator", "drill": "crashed on purpose"}


class CrashLoop(Exception):
    """An essential actor keeps crashing. The daemon exits, for systemd to start afresh."""


class ChildSpec(Struct, frozen=True, kw_only=True):
    name: str  # its kind, then a colon and a word if there are several of that kind
    run: Run | None = None  # None for a branch, which only has children
    mailboxes: tuple[Mailbox[Any], ...] = ()
    parent: str = "supervisor"
    worker: str | None = None  # the URL of the worker that it serves
    escalates: bool = True  # whether a crash loop ends the daemon
    intensity: int = 10  # crashes allowed in `period`
    period: float = 30.0
    backoff: float = 0.05
    max_backoff: float = 1.0

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def for_ever(name: str, run: Run | None, *mailboxes: Mailbox[Any], **rule: Any) -> ChildSpec:
    """A child that is restarted however often it crashes."""
    patient: dict[str, Any] = {"escalates": False, "max_backoff": 5.0, "period": 120.0}
    return ChildSpec(name=name, run=run, mailboxes=mailboxes, **patient | rule)


def essential(name: str, run: Run, *mailboxes: Mailbox[Any]) -> ChildSpec:
    """A child whose crash loop ends the process."""
    return ChildSpec(name=name, run=run, mailboxes=mailboxes)


def upkeep_child(name: str, run: Run) -> ChildSpec:
    """A loop that has no mailbox, such as one that closes idle connections."""
    return for_ever(f"upkeep:{name}", run)


class CrashLog:
    """The latest crashes. However many expected failures follow, they push out no traceback."""

    def __init__(self, size: int) -> None:
        self.records: list[CrashRecord] = []  # oldest first
        self._size = size

    def add(self, record: CrashRecord) -> None:
        self.records.append(record)
        alike = [each for each in self.records if bool(each.traceback) == bool(record.traceback)]
        if len(alike) > self._size:
            self.records.remove(alike[0])


class Child:
    """One actor's record. No I/O."""

    def __init__(self, spec: ChildSpec, now: float) -> None:
        self.spec = spec
        self.started_at: float | None = now
        self.restarts = 0
        self.last_error: str | None = None
        self.last_traceback: str | None = None
        self.crashes = 0
        self.history = CrashLog(_CRASHES_KEPT_AN_ACTOR)
        self.requested_restart: str | None = None
        self.drill_traceback: str | None = None
        self.task: trio.lowlevel.Task | None = None
        self.children: set[str] = set()
        self.life = trio.CancelScope()
        self.current_run = trio.CancelScope()  # or the pause before the next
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
            crashes=self.crashes,
            last_error=self.last_error,
            last_traceback=self.last_traceback,
            mailbox=sum(mailbox.depth for mailbox in spec.mailboxes),
            mailbox_capacity=sum(mailbox.capacity for mailbox in spec.mailboxes),
            messages=sum(mailbox.accepted for mailbox in spec.mailboxes),
            dropped=sum(mailbox.dropped for mailbox in spec.mailboxes),
        )


class Supervisor:
    """`specs_for` says what to run for each order, parents first. `report` hears of each crash."""

    def __init__(
        self,
        inbox: Mailbox[SupervisorInbox] | None = None,
        specs_for: Callable[[Start], Iterable[ChildSpec]] = lambda order: (),
        report: Callable[[CrashRecord], None] = lambda record: None,
    ) -> None:
        self._inbox = inbox or Mailbox[SupervisorInbox](0)
        self._specs_for = specs_for
        self._report = report
        self._children: dict[str, Child] = {}
        self._crashes = CrashLog(_CRASHES_KEPT)
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)

    async def run(self, permanent: Iterable[ChildSpec]) -> None:
        spec = ChildSpec(name="supervisor", mailboxes=(self._inbox,), parent="")
        own_record = Child(spec, trio.current_time())
        async with trio.open_nursery() as nursery:
            self._start(permanent, nursery)
            while True:
                message = await self._inbox.receive()
                if isinstance(message, Start):
                    self._start(self._specs_for(message), nursery)
                elif isinstance(message, StopChild):
                    self._stop(message.name)
                elif isinstance(message, RestartChild):
                    answer(message.reply, self._restart(message.name, message.reason))
                elif isinstance(message, InspectSupervisor):
                    listed = [own_record, *self._children.values()] if message.actors else []
                    answer(message.reply, await self._status(listed))
                elif isinstance(message, InspectCrashes):
                    answer(message.reply, self._crashes_of(message.actor))
                elif isinstance(message, CrashRecord):  # in a gateway process
                    self._count(message)
                else:
                    assert_never(message)

    def _start(self, specs: Iterable[ChildSpec], nursery: trio.Nursery) -> None:
        for spec in specs:
            replaced = self._children.get(spec.name)
            self._stop(spec.name)
            child = self._children[spec.name] = Child(spec, trio.current_time())
            if replaced:
                child.history, child.crashes = replaced.history, replaced.crashes
            if parent := self._children.get(spec.parent):
                parent.children.add(spec.name)
            if spec.run:
                nursery.start_soon(self._supervise, child, spec.run, name=spec.name)

    def _stop(self, name: str) -> None:
        if child := self._children.pop(name, None):
            child.life.cancel()
            for below in child.children:
                self._stop(below)

    def _restart(self, name: str, reason: str) -> bool:
        if (child := self._children.get(name)) is None:
            return False
        if not child.spec.run:  # a branch, whose life is that of its children
            child.started_at = trio.current_time()
        elif child.started_at is not None:
            child.requested_restart = reason
            if reason == "drill" and child.task:
                child.drill_traceback = _where_it_waits(child.task)
        child.current_run.cancel()
        for below in child.children:
            self._restart(below, reason)
        return True

    def _crashes_of(self, name: str) -> list[CrashRecord] | None:
        if child := self._children.get(name):
            return list(child.history.records)
        return [each for each in self._crashes.records if each.actor == name] or None

    async def _status(self, children: list[Child]) -> SupervisorStatus:
        actors: list[ActorStatus] = []
        for start in range(0, len(children), 500):
            now = trio.current_time()
            actors += [child.status(now) for child in children[start : start + 500]]
            await trio.lowlevel.checkpoint()
        failures = {kind: dict(reasons) for kind, reasons in self._failures.items()}
        return SupervisorStatus(actors, list(self._crashes.records), failures)

    async def _supervise(self, child: Child, run: Run) -> None:
        child.task = trio.lowlevel.current_task()
        with child.life:
            while True:
                child.started_at = trio.current_time()
                child.requested_restart = child.drill_traceback = None
                try:
                    with trio.CancelScope() as child.current_run:
                        await run()
                        raise ActorFailure("exited", "the actor returned")
                except* Exception as error:  # a group may also hold the order to stop
                    child.note_crash(trio.current_time())
                    self._record(child, first_cause(error))
                    if child.looping and child.spec.escalates:
                        raise CrashLoop(f"{child.spec.name} keeps crashing") from error
                    forget_frames(error)
                else:
                    reason = child.requested_restart or "operator"
                    self._record(child, ActorFailure(reason, _REQUESTED[reason]))
                child.started_at = None
                pause = child.spec.backoff if child.requested_restart else child.backoff
                with trio.CancelScope() as child.current_run:
                    await trio.sleep(pause)

    def _record(self, child: Child, error: BaseException) -> None:
        spec = child.spec
        reason = error.reason if isinstance(error, ActorFailure) else type(error).__name__
        child.restarts += 1
        child.last_error = f"{reason}: {error}"[:_ERROR_CHARACTERS]
        fields = {"actor": spec.name, "worker": spec.worker, "error": child.last_error}
        if isinstance(error, ActorFailure):
            child.last_traceback = child.drill_traceback if reason == "drill" else None
            log.warning("actor failed", **fields)
        else:
            lines = traceback.format_exception(error)
            child.last_traceback = "".join(lines)[-_TRACEBACK_CHARACTERS:]
            log.error("actor crashed", **fields, exception=child.last_traceback)
        if child.last_traceback:
            child.crashes += 1
            # One bug may crash thousands of workers' actors, which then share the text.
            known = (each.traceback for each in self._crashes.records)
            text = child.last_traceback
            child.last_traceback = next((each for each in known if each == text), text)
        record = CrashRecord(
            time.time(), spec.name, spec.kind, reason, child.last_error, child.last_traceback
        )
        child.history.add(record)
        self._count(record)
        self._report(record)

    def _count(self, record: CrashRecord) -> None:
        counts, reason = self._failures[record.kind], record.reason
        counts[reason if reason in counts or len(counts) < _REASONS_PER_KIND else "other"] += 1
        self._crashes.add(record)


def _where_it_waits(task: trio.lowlevel.Task) -> str:
    """A drill's traceback: the actor's stack at the moment when it is struck."""
    frames = traceback.StackSummary.extract(task.iter_await_frames()).format()
    lines = ["Traceback (most recent call last):\n", *frames, f"drill: {_REQUESTED['drill']}\n"]
    return "".join(lines)[-_TRACEBACK_CHARACTERS:]
