"""The token that a router makes for its admin port, if its clients need keys and none is set."""

import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from messages.config import Config
from router.storage.state_folder import write_privately

_FILE = "admin.token"


class AdminToken:
    def __init__(self, folder: Path | None) -> None:
        self.made: str | None = None
        self.whereabouts = "not kept, since state_dir is off; set admin_token to choose one"
        self._folder = folder

    def added_to(self, config: Config) -> Config:
        """Blocks."""
        if config.admin_token or not config.keys:
            self.made = None
            return config
        if self._folder:
            self._keep_in(self._folder)
        self.made = self.made or secrets.token_urlsafe(32)
        return replace(config, admin_token=self.made)

    def _keep_in(self, folder: Path) -> None:
        """Without the file there is a new token, so deleting it and reloading rotates that."""
        self.made, self.whereabouts = read_admin_token(folder), f"in {folder / _FILE}"
        if not self.made:
            self.made = secrets.token_urlsafe(32)
            try:
                write_privately(folder / _FILE, f"{self.made}\n".encode())
            except OSError as error:  # the port stays closed, and the gateway serves
                self.whereabouts = f"not kept ({error}); set admin_token to choose one"


def read_admin_token(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        token = (folder / _FILE).read_text("ascii").strip()
        return token if token and token.isprintable() else None
    return None


def dashboard_url(admin_url: str, token: str | None) -> str:
    """A browser sends no fragment, so the token reaches no log."""
    return f"{admin_url}/#token={quote(token)}" if token else admin_url
