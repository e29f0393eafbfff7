"""What differs between engines: probes, errors, how a request becomes a prompt, and advice."""

from router.engines.probe import HttpProbe, engine_for, engine_tokens

__all__ = ["HttpProbe", "engine_for", "engine_tokens"]
