"""What is given to those who find a prompt's exact tokens, and what they answer."""

from typing import NamedTuple

from router.apis.body import DecodedBody
from router.prompts.chains import Chains
from router.prompts.exact.token_sources import TokenSources
from router.prompts.rough.flattener import FlatPrompt
from router.prompts.turn_cache import Memo

CAUSES = ("opaque", "unknown_shape", "extra_key", "too_large", "tokenize_failed", "render_failed")


class Reading(NamedTuple):
    body: DecodedBody
    flat: FlatPrompt
    sources: TokenSources
    root: int  # the parent of its first block. It also keeps salts apart in `memo`.
    memo: Memo


class Exact(NamedTuple):
    tokens: bytes  # the engine's, packed
    chains: Chains
    feature_set: int  # a hash of the features of its API that the request uses


class Inexact(Exception):
    """The engine's tokens cannot be had. The argument is one of `CAUSES`."""
