"""The key that routers and bridges share. Each use gets a value of its own, derived from it."""

import hmac
from codecs import BOM_UTF8
from dataclasses import dataclass, field
from secrets import token_bytes

from router.config.convert import ConfigError

_SHORTEST, _LONGEST = 32, 4096


@dataclass(frozen=True)
class SharedKey:
    seed: int = field(default=0, repr=False)  # where every hash chain starts
    sealing: bytes | None = field(default=None, repr=False)  # encrypts workers in the store
    # Keys the hashes of a recorded trace, which is meant to be passed around.
    recording: bytes = field(default_factory=token_bytes, repr=False, compare=False)


def load_shared_key(path: str | None) -> SharedKey:
    if not path:
        return SharedKey()
    try:
        with open(path, "rb") as file:
            data = file.read(_LONGEST)
    except OSError as error:
        raise ConfigError("shared_key_path", f"cannot read {path}: {error.strerror}") from None
    # The feed protocol fixes this rule, and other publishers derive the same key by it.
    text = data.removeprefix(BOM_UTF8)
    secret = b"".join(text.split()) if text.isascii() else data
    if len(secret) < _SHORTEST or len(data) == _LONGEST:
        raise ConfigError(
            "shared_key_path",
            f"must hold {_SHORTEST} to {_LONGEST - 1} bytes; make one with: openssl rand -hex 32",
        )
    seed = hmac.digest(secret, b"warmroute block keys", "sha256")[:8]
    return SharedKey(
        int.from_bytes(seed, "little"),
        hmac.digest(secret, b"warmroute workers", "sha256"),
        hmac.digest(secret, b"warmroute recordings", "sha256"),
    )
