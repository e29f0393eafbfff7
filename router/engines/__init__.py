"""What differs between engines: discovery, health, load reports and tokenizing."""

from router.engines.probe import HttpProbe, engine_for, engine_tokens

__all__ = ["HttpProbe", "engine_for", "engine_tokens"]
