"""Reads the certificates that the settings name, or says which setting is wrong."""

import os
import ssl

from actors.runtime.tls import client_context, server_context
from messages.config import Config
from router.config.convert import ConfigError


def load_certificate(
    config: Config, context: ssl.SSLContext | None = None
) -> ssl.SSLContext | None:
    """A server context, if TLS is on. Given one in use, renews its certificate in place."""
    for key in ("tls_cert_path", "tls_key_path", "ca_cert_path"):
        if (path := getattr(config, key)) and not os.access(path, os.R_OK):
            raise ConfigError(key, f"cannot read {path}")
    if config.ca_cert_path:
        try:
            client_context(config.ca_cert_path)
        except OSError:
            raise ConfigError("ca_cert_path", "must be a file of PEM certificates") from None
    if not config.tls_cert_path:
        return None
    try:
        return server_context(config.tls_cert_path, config.tls_key_path, context)
    except OSError:
        raise ConfigError(
            "tls_cert_path", "must be a PEM certificate, with its unencrypted key in tls_key_path"
        ) from None
