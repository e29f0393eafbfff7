"""The indexer: which target of one model holds which prefix, on which tier."""

from actors.indexer.actor import run_indexer

__all__ = ["run_indexer"]
