"""The engines that the router knows. A new one is a subclass of `Engine`, and an entry here."""

from msgspec.structs import replace

from messages.fleet import ANONYMOUS, WorkerFacts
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


def with_engine_facts(facts: WorkerFacts, framework: str) -> WorkerFacts:
    """With what holds for every worker of the framework."""
    engine = engine_for(framework)
    return replace(
        facts,
        framework=framework,
        prefixes_adapters=engine.prefixes_adapters,
        reads_shared_store=engine.reads_shared_store,
        decodes_alone=engine.decodes_alone,
        takes_transfer_hints=engine.takes_transfer_hints,
    )
