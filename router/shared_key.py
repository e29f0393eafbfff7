"""The key that routers and bridges share. Each use gets a value of its own, derived from it."""

import hmac
from dataclasses import dataclass, field

from router.config.convert import ConfigError

_SHORTEST, _LONGEST = 32, 4096


@dataclass(frozen=True)
class SharedKey:
    seed: int = field(default=0, repr=False)  # where every hash chain starts
    sealing: bytes | None = field(default=None, repr=False)  # encrypts workers in the store


def load_shared_key(path: str | None) -> SharedKey:
    if not path:
        return SharedKey()
    try:
        with open(path, "rb") as file:
            secret = file.read(_LONGEST + 1).strip()  # an editor may add or convert a line's end
    except OSError as error:
        raise ConfigError("shared_key_path", f"cannot read {path}: {error.strerror}") from None
    if not _SHORTEST <= len(secret) < _LONGEST:
        raise ConfigError(
            "shared_key_path",
            f"must hold {_SHORTEST} to {_LONGEST - 1} bytes; make one with: openssl rand -hex 32",
        )
    seed = hmac.digest(secret, b"warmroute block keys", "sha256")[:8]
    return SharedKey(
        int.from_bytes(seed, "little"), hmac.digest(secret, b"warmroute workers", "sha256")
    )
