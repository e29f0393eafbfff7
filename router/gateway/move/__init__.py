"""Continues a begun stream on another worker, when its own fails or is being drained."""
