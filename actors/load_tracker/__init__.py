"""A load tracker for each worker: the owner of its reported load, health, breaker and speed."""

from actors.load_tracker.actor import LoadTracker

__all__ = ["LoadTracker"]
