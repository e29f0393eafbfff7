"""How one owner shows its state to all: as an immutable value that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from actors.runtime.mailbox import Mailbox
from messages.address import Address
from messages.fleet import Changed

T = TypeVar("T")


class Published(Generic[T]):
    """The latest immutable snapshot from one owner. Anyone may read `value`."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._watchers: list[Address[Changed]] = []

    def watch(self, watcher: Address[Changed]) -> None:
        """Send it `Changed` after each publication."""
        self._watchers.append(watcher)

    def unwatch(self, watcher: Address[Changed]) -> None:
        self._watchers.remove(watcher)

    def publish(self, value: T) -> None:
        self.value = value
        for watcher in self._watchers:
            watcher.deliver(Changed())

    @contextmanager
    def changes(self) -> Iterator[Mailbox[Changed]]:
        """A mailbox in which one `Changed` stands for any number."""
        self.watch(flag := Mailbox[Changed](1))
        try:
            yield flag
        finally:
            self.unwatch(flag)
