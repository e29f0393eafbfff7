"""Takes exact overlaps from another router, in place of this one's subscribers."""

from actors.remote_index.actor import IndexFailure, IndexLink, RemoteIndex

__all__ = ["IndexFailure", "IndexLink", "RemoteIndex"]
