"""Writes this replica's messages, reads everyone's, and knows who is there. No I/O."""

import math
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from messages.cluster import (
    CLUSTER_VERSION,
    MAX_REPLICAS,
    SILENCE_SECS,
    Batch,
    Envelope,
    Heard,
    HeardOfKeys,
    KeyReport,
    ReplicaState,
    ReplicaStatus,
    Summary,
)

_LISTED_SECS = 60.0  # after its last message
_CLOCK_DRIFT = 0.001  # twice the most that NTP slews a clock by
_LAG_HALF_LIFE_SECS = 2.0
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)

_encode = msgspec.msgpack.Encoder().encode
_decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_report = msgspec.msgpack.Decoder(KeyReport).decode


@dataclass(slots=True)
class _RollEntry:
    name: str
    heard_at: float
    state: ReplicaState = "live"
    sent_at: float = -math.inf  # on its clock
    offset: float = math.inf
    delay: float = 0.0
    in_flight: int = 0


class ReplicaRoll:
    def __init__(self, replica: int, name: str, key_fingerprint: str) -> None:
        self.name = name
        self.sent = self.received = self.skipped = 0
        self.round_trip = 0.0  # of our own last message, through the store
        self.own_id = replica
        self._fingerprint = key_fingerprint
        self._known: dict[int, _RollEntry] = {}

    def write(self, batch: Batch | KeyReport) -> bytes:
        self.sent += 1
        body = msgspec.Raw(_encode(batch))
        return _encode(Envelope(CLUSTER_VERSION, self.own_id, self.name, self._fingerprint, body))

    def read(self, message: bytes, now: float) -> Heard | None:
        """What the selector should hear of it, if anything."""
        self.received += 1
        try:
            envelope = _decode_envelope(message)
            sender = self._sender(envelope, now)
            if envelope.version != CLUSTER_VERSION:
                sender.state = "version_mismatch"
            elif envelope.key_fingerprint != self._fingerprint:
                sender.state = "key_mismatch"
            else:
                return self._accept(envelope.replica, sender, _decode_batch(envelope.batch), now)
            sender.heard_at = now
        except _UNREADABLE:
            pass
        self.skipped += 1
        return None

    def read_keys(self, message: bytes) -> HeardOfKeys | None:
        self.received += 1
        with suppress(*_UNREADABLE):
            envelope = _decode_envelope(message)
            if (envelope.version, envelope.key_fingerprint) == (CLUSTER_VERSION, self._fingerprint):
                replica = None if envelope.replica == self.own_id else envelope.replica
                return HeardOfKeys(replica, _decode_report(envelope.batch))
        self.skipped += 1
        return None

    def statuses(self, now: float) -> tuple[ReplicaStatus, ...]:
        known = self._known
        heard = {each.name for each in known.values() if now < each.heard_at + SILENCE_SECS}
        for replica, each in list(known.items()):
            # One that restarted is back under its name.
            if now >= each.heard_at + (SILENCE_SECS if each.name in heard else _LISTED_SECS):
                del known[replica]
        return tuple(
            ReplicaStatus(
                name=each.name,
                is_self=replica == self.own_id,
                state=each.state if now < each.heard_at + SILENCE_SECS else "silent",
                lag_secs=round(each.delay, 4),
                heard_secs_ago=round(now - each.heard_at, 3),
                in_flight=each.in_flight,
            )
            for replica, each in sorted(known.items(), key=lambda pair: pair[1].name)
        )

    def _sender(self, envelope: Envelope, now: float) -> _RollEntry:
        known = self._known
        if envelope.replica not in known:
            if len(known) >= MAX_REPLICAS:
                del known[min(known, key=lambda replica: known[replica].heard_at)]
            known[envelope.replica] = _RollEntry(envelope.name, now)
        return known[envelope.replica]

    def _accept(self, replica: int, sender: _RollEntry, batch: Batch, now: float) -> Heard | None:
        if batch.at < sender.sent_at:
            return None  # left over in a connection that the sender has given up
        since = now - sender.heard_at
        # No two clocks need agree: the quickest message of late shows how far apart they are.
        sender.offset = min(now - batch.at, sender.offset + since * _CLOCK_DRIFT)
        if replica == self.own_id:
            delay = self.round_trip = now - batch.at
        else:
            delay = now - batch.at - sender.offset + self.round_trip
        sender.delay = max(delay, sender.delay * 0.5 ** (since / _LAG_HALF_LIFE_SECS))
        sender.heard_at, sender.sent_at = now, batch.at
        for item in batch.items:
            if isinstance(item, Summary):
                sender.in_flight = len(item.bookings)
        return None if replica == self.own_id else Heard(replica, sender.offset, batch)
