"""The token that a router makes for its admin port, if its clients need keys and none is set."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from messages.config import Config
from router.storage.state_folder import write_privately

_FILE = "admin.token"
_REMEDY = "set admin_token to choose one"


@dataclass(frozen=True)
class AdminToken:
    made: str | None = field(default=None, repr=False)  # None if the router needs none
    whereabouts: str | None = None

    def renewed(self, config: Config, folder: Path | None) -> "AdminToken":
        """Blocks. Without the file there is a new token, so deleting it rotates the token."""
        if config.admin_token or not config.keys:
            return AdminToken()
        new = secrets.token_urlsafe(32)
        if not folder:
            return AdminToken(self.made or new, f"not kept, since state_dir is off; {_REMEDY}")
        try:
            if not (kept := read_admin_token(folder)):
                write_privately(folder / _FILE, f"{new}\n".encode())
        except OSError as error:  # the port stays closed, and the gateway serves
            return AdminToken(new, f"not kept ({error}); {_REMEDY}")
        return AdminToken(kept or new, f"in {folder / _FILE}")

    def added_to(self, config: Config) -> Config:
        return replace(config, admin_token=self.made) if self.made else config


def read_admin_token(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        token = (folder / _FILE).read_text("ascii").strip()
        return token if token and token.isprintable() else None
    return None


def dashboard_url(admin_url: str, token: str | None) -> str:
    """A browser sends no fragment, so the token reaches no log."""
    return f"{admin_url}/#token={quote(token)}" if token else admin_url
