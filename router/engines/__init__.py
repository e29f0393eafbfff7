"""What differs between engines: probes, errors, prompts, hand-offs between workers, and advice."""

from router.engines.catalogue import ENGINES, engine_for
from router.engines.probe import HttpProbe, engine_tokens

__all__ = ["ENGINES", "HttpProbe", "engine_for", "engine_tokens"]
