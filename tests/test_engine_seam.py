"""Outside router/engines/, router/grpc/services/ and the simulator, no code names an engine."""

import ast
import re

import pytest

from tests.support.paths import ROOT

ENGINE = re.compile(r"vllm|sglang|llama[._]?cpp", re.IGNORECASE)
SOURCES = [
    path
    for package in ("router", "actors", "messages")
    for path in (ROOT / package).rglob("*.py")
    if not path.is_relative_to(ROOT / "router/engines")
    and not path.is_relative_to(ROOT / "router/grpc/services")
    and not path.is_relative_to(ROOT / "router/sim")
]


def named_engines(source):
    """Identifiers and strings count. Prose does not: a string with a space is for a person."""
    for node in ast.walk(ast.parse(source)):
        for _, value in ast.iter_fields(node):
            if isinstance(value, bytes):
                value = value.decode("latin-1")
            if isinstance(value, str) and ENGINE.search(value) and " " not in value:
                yield value


def test_only_engines_and_the_simulator_name_an_engine():
    found = {str(path): [*named_engines(path.read_text())] for path in SOURCES}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        'framework == "sglang"',
        "def but_sglang(): ...",
        "from router.engines.vllm import Engine",
        "worker.is_llamacpp",
        'b"vllm:num_requests_running"',
    ],
)
def test_each_way_to_name_one_is_found(source):
    assert [*named_engines(source)]
