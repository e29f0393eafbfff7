"""Clients' keys: who is asking, and the secret that keeps that key's cache apart."""

import hashlib
import hmac
import secrets

from actors.runtime.snapshots import Published
from messages.config import ClientKey, Config
from router.config.isolation import isolated_groups
from router.http.wire import Headers, RefusalError

_LONGEST_SALT = 1024


class Keys:
    def __init__(self, config: Published[Config]) -> None:
        self._latest = config
        self._salt = secrets.token_bytes(32)
        self._configure(config.value)

    def identify(self, headers: Headers) -> ClientKey | None:
        """None if the router takes no keys. Otherwise the key leaves `headers` for good."""
        if self._config is not self._latest.value:
            self._configure(self._latest.value)
        if not self._by_digest:
            return None
        scheme, _, token = headers.pop("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for given in (bearer, headers.pop("x-api-key", "")):
            if key := self._by_digest.get(self._digest(given.encode("latin-1"))):
                return key
        message = "Send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise RefusalError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})

    def _configure(self, config: Config) -> None:
        self._config = config
        self._by_digest = {
            self._digest(secret.encode()): key for key in config.keys for secret in key.secrets
        }
        self.cache_secrets = CacheSecrets(config)

    def _digest(self, key: bytes) -> bytes:
        # Only salted digests are compared, so the time taken says nothing of any key's bytes.
        return hashlib.blake2b(key, key=self._salt).digest()


class CacheSecrets:
    """Derived from the keys alone, so every replica agrees, and no outsider can work one out."""

    def __init__(self, config: Config) -> None:
        self._by_key: dict[str, bytes] = {}
        for group in isolated_groups(config):
            keys = sorted(key.key.encode() for key in group)
            secret = hashlib.sha256(b"\0".join(keys)).digest() if keys[1:] else keys[0]
            self._by_key |= dict.fromkeys((key.key for key in group), secret)

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def salt(self, key: str, clients_own: object) -> str | None:
        """None for a key that uses the common cache."""
        if (secret := self._by_key.get(key)) is None:
            return None
        own = "" if clients_own is None else clients_own
        if not isinstance(own, str) or len(own) > _LONGEST_SALT:
            message = (
                f"With this key, 'cache_salt' must be a string of up to {_LONGEST_SALT} characters."
            )
            raise RefusalError(400, "invalid_cache_salt", message)
        text = b"warmroute cache salt\0" + own.encode()
        return hmac.digest(secret, text, "sha256").hex()
