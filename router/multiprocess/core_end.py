"""The core's end of the link to one gateway process. It knows what that process holds."""

import socket
from typing import Any
from weakref import WeakValueDictionary

import trio
from msgspec.structs import replace

from actors.attempt import Attempt
from actors.runtime.link import ProcessLink, RemoteReply
from messages.config import Config
from messages.fleet import Fleet
from messages.inboxes import Welcome
from messages.limits import Enter, Leave
from messages.processes import Reconfigured
from messages.routing import Booking, Finished, FirstToken, Refusal, Route
from messages.supervision import CrashRecord
from router.multiprocess.protocol import AS_JSON, KINDS, Granted, change_between
from router.tree import Core


class CoreEnd(ProcessLink):
    """Its bookings count among the core's own, so a new selector hears of them at once."""

    def __init__(
        self, sock: socket.socket, core: Core, name: str, first_id: int, was_ready: bool
    ) -> None:
        super().__init__(sock, KINDS, AS_JSON)
        self._core = core
        self._name = name  # of its actor
        self._config = core.config.value  # as the gateway process has them
        self._fleet = Fleet()
        self._asking = WeakValueDictionary[int, RemoteReply[Any]]()  # by attempt
        self._booked: dict[int, Attempt] = {}
        self._tickets: set[Leave] = set()
        welcome = Welcome(
            config=_share_of(self._config),
            key_seed=core.shared_key.seed,
            recording_key=core.shared_key.recording,
            first_id=first_id,
            was_ready=was_ready,
            selector=core.selector,
            limiter=core.limiter,
        )
        self.peer.deliver(welcome)

    async def follow(self) -> None:
        """Keep its copies of the fleet and the configuration up to date."""
        with self._core.fleet.changes() as changes:
            self._core.config.watch(changes)
            try:
                while True:
                    self._catch_up()
                    await changes.receive()
            finally:
                self._core.config.unwatch(changes)

    def release_all(self) -> None:
        """The process has ended."""
        for attempt, reply in list(self._asking.items()):
            reply.abandoned = True
            self._core.selector.deliver(Finished(attempt, "cancelled", trio.current_time()))
        for booked in self._booked.values():
            booked.finish("cancelled")
        for ticket in self._tickets:
            self._core.limiter.deliver(ticket)

    def received(self, crash: CrashRecord) -> None:
        self._core.supervisor.deliver(replace(crash, actor=f"{self._name}/{crash.actor}"))

    def arriving(self, message: Any) -> Any:
        match message:
            case Route(reply=RemoteReply() as reply):
                self._asking[message.attempt] = reply
            case Finished():
                # This may overtake its `Route`, which must then book nothing.
                if waiting := self._asking.pop(message.attempt, None):
                    waiting.abandoned = True
                if booked := self._booked.pop(message.attempt, None):
                    booked.forget()
            case FirstToken():
                if booked := self._booked.get(message.attempt):
                    booked.prefilled = True
            case Enter():
                self._tickets.add(Leave(message.ticket, message.key_name))
            case Leave():
                self._tickets.discard(Leave(message.ticket, message.key_name))
        return message

    def send(self, addressee: int, verb: int, message: object) -> bool:
        if isinstance(message, Booking):
            self._catch_up()
            if not self.open or message.worker.id not in self._fleet.workers:
                return False
            self._asking.pop(message.attempt, None)
            if message.booked:
                self._booked[message.attempt] = self._core.caller.adopt(message)
            message = Granted(
                attempt=message.attempt,
                worker=message.worker.id,
                rank=message.rank,
                cached_tokens=message.cached_tokens,
                credited_tokens=message.credited_tokens,
                queued_secs=message.queued_secs,
                progress_every=message.progress_every,
                hint=message.hint,
            )
        elif isinstance(message, Refusal):
            message = replace(message, decision=None)
        return super().send(addressee, verb, message)

    def _catch_up(self) -> None:
        if (config := self._core.config.value) is not self._config:
            self._config = config
            self.peer.deliver(Reconfigured(_share_of(config)))
        if (fleet := self._core.fleet.value) is not self._fleet:
            self.peer.deliver(change_between(self._fleet, fleet))
            self._fleet = fleet


def _share_of(config: Config) -> Config:
    """Each process holds itself to its share of the limits on what the gateway holds."""
    processes = config.gateway_processes
    return replace(
        config,
        max_connections=-(-config.max_connections // processes),
        max_total_payload_size=-(-config.max_total_payload_size // processes),
        workers=(),
        worker_urls=(),
        discovery=(),
    )
