"""Where a router keeps what must outlive it, and how it writes there."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import mkstemp
from typing import BinaryIO

from messages.config import Config
from router.config.convert import ConfigError

OFF = "off"

_HAD_KEYS = "had-keys"
_ORPHAN_SECS = 60.0
_USUAL_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0", "*")


def state_folder(config: Config) -> Path | None:
    if config.state_dir and config.state_dir.lower() == OFF:
        return None
    if given := _given(config):
        return Path(given)
    if not config.admin_port:  # the next start would get another port
        return None
    home = os.environ.get("XDG_STATE_HOME", "")
    base = home if os.path.isabs(home) else os.path.expanduser("~/.local/state")
    host = "" if config.admin_host in _USUAL_HOSTS else f"{config.admin_host.strip('[]')}-"
    return Path(base, "warmroute", f"{host}{config.admin_port}")


def make_state_folder(config: Config) -> Path | None:
    """A default that cannot be made stops no router: each write then reports it."""
    if folder := state_folder(config):
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError as error:
            if _given(config):
                reason = f"cannot create {folder}: {error.strerror}"
                raise ConfigError("state_dir", reason) from None
    return folder


def last_had_keys(folder: Path | None, config: Config, is_local: bool) -> bool:
    """Not for a router that was started by hand on loopback, with a key or without as it suits."""
    is_deployed = _given(config) or not is_local
    return bool(folder and is_deployed and os.path.exists(folder / _HAD_KEYS))


def note_keys(folder: Path | None, config: Config) -> None:
    """For the next start. A folder that cannot be written is reported with the state file."""
    with suppress(OSError):
        if folder and config.keys:
            (folder / _HAD_KEYS).touch()
        elif folder and config.allow_anonymous:
            (folder / _HAD_KEYS).unlink()


def write_privately(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file for its owner alone, which takes that place atomically and durably, or not at all."""
    os.makedirs(path.parent, mode=0o700, exist_ok=True)
    for orphan in path.parent.glob(f"{path.name}.*.tmp"):  # of a daemon that was killed
        with suppress(FileNotFoundError):
            if orphan.lstat().st_mtime < time.time() - _ORPHAN_SECS:
                orphan.unlink()
    descriptor, draft = mkstemp(".tmp", f"{path.name}.", path.parent)  # another may write too
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # makes the rename durable
    finally:
        os.close(folder)


def set_aside(damaged: Path) -> Path:
    """Give the file a name that nothing will overwrite."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    names = (Path(f"{damaged}.damaged-{stamp}-{number}") for number in count(1))
    return damaged.rename(next(name for name in names if not name.exists()))


def _given(config: Config) -> str:
    return config.state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
