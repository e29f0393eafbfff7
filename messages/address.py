"""What a message may carry to say where other messages go."""

from typing import Protocol, TypeVar, runtime_checkable

from msgspec import Struct

T_contra = TypeVar("T_contra", contravariant=True)


@runtime_checkable
class Address(Protocol[T_contra]):
    """The sending side of an actor's mailbox."""

    def offer(self, message: T_contra) -> bool:
        """Queue the message unless the mailbox is full. Never waits."""

    def deliver(self, message: T_contra) -> None:
        """Queue a message that must not be lost, in the mailbox's reserve. Never waits."""

    async def send(self, message: T_contra) -> None:
        """Wait for room. Actors on the request path never call this."""


@runtime_checkable
class Reply(Protocol[T_contra]):
    """The sending side of a channel that has room for the answer."""

    def send_nowait(self, value: T_contra) -> None: ...

    def close(self) -> None: ...


class ToTracker(Struct, frozen=True):
    """What a load tracker accepts derives from this.

    A `Worker` holds its tracker's address, and these messages hold workers. A base class types
    that address, where their union would make the modules import each other.
    """


class ToIndexer(Struct, frozen=True):
    """Likewise, for an indexer's queries."""
