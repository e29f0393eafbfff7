"""Every TLS context is made here. Both functions read files, so they block, and raise `OSError`."""

import os
import ssl
from functools import lru_cache


def client_context(ca_path: str | None, protocol: str | None = None) -> ssl.SSLContext:
    """Trusts the system's authorities, and those in the file. `protocol` is offered by ALPN."""
    return _trusting(ca_path, os.stat(ca_path).st_mtime_ns if ca_path else 0, protocol)


@lru_cache(maxsize=4)  # a fleet shares one, since each holds all of the system's authorities
def _trusting(ca_path: str | None, modified_at: int, protocol: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if protocol:
        context.set_alpn_protocols([protocol])
    if ca_path:
        context.load_verify_locations(ca_path)
    return context


def server_context(
    cert_path: str, key_path: str | None, in_use: ssl.SSLContext | None = None
) -> ssl.SSLContext:
    """Given a context in use, renews its certificate in place."""
    fresh = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    fresh.set_alpn_protocols(["http/1.1"])
    # The fresh context goes first, since a failed load spoils the one that it is tried on.
    for context in filter(None, (fresh, in_use)):
        context.load_cert_chain(cert_path, key_path, password="")  # so that it never prompts
    return in_use or fresh
