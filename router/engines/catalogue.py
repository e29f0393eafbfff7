"""The engines that the router knows. A new one is a subclass of `Engine`, and an entry here."""

from messages.fleet import ANONYMOUS
from router.engines.engine import Engine
from router.engines.llamacpp import LlamaCpp
from router.engines.sglang import Sglang
from router.engines.vllm import Vllm
from router.engines.vllm_handoff import VllmHandoff


class _Anonymous(Engine):
    """It does not say what it is, so it is taken to do whatever the operator has set up."""

    handoff = VllmHandoff
    reads_shared_store = True


ENGINES = {"vllm": Vllm(), "sglang": Sglang(), "llamacpp": LlamaCpp()}  # by `owned_by`
_BY_FRAMEWORK, _OTHER = ENGINES | {ANONYMOUS: _Anonymous()}, Engine()


def engine_for(framework: str | None) -> Engine:
    return _BY_FRAMEWORK.get(framework or ANONYMOUS, _OTHER)
