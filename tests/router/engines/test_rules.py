"""What each engine's errors mean, and what it can do on each route."""

import pytest

from messages.fleet import WorkerFacts
from router.engines import engine_for
from tests.router.engines.canned import captured


def failed(message):
    return b'{"response":{"error":{"code":"server_error","message":"%b"}}}' % message.encode()


@pytest.mark.parametrize(
    ("framework", "status", "error", "meant"),
    [
        ("sglang", 500, failed("Input length (9 tokens) exceeds the maximum allowed length"), 400),
        ("sglang", 500, failed("Requested count exceeds the model's maximum context length"), 400),
        ("sglang", 500, failed("The request queue is full."), 503),
        ("sglang", 500, failed("CUDA out of memory"), 500),
        ("sglang", 400, failed("unknown role 'queue is full'"), 400),
        ("llamacpp", 500, failed("[json.exception.parse_error.101] parse error at line 1"), 400),
        ("llamacpp", 500, failed("image input is not supported - hint"), 400),
        ("llamacpp", 500, failed("Failed to parse tool call arguments as JSON"), 400),
        ("llamacpp", 500, failed("Compute error."), 500),
        ("llamacpp", 503, captured("llamacpp", "health-loading"), 503),
        ("vllm", 500, failed("The request queue is full."), 500),
    ],
)
def test_error_status(framework, status, error, meant):
    assert engine_for(framework).error_status(status, error) == meant


@pytest.mark.parametrize(
    ("version", "refused"),
    [
        ("0.5.9", ["/v1/responses", "/v1/messages"]),
        ("0.5.20.post1", ["/v1/messages"]),
        *((version, []) for version in ("0.5.22", "1.0.1", "0.0.0.dev1", "main", None)),
    ],
)
def test_older_sglang_cannot_pair_every_route(version, refused):
    paths = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
    facts = WorkerFacts(version=version)
    assert [path for path in paths if engine_for("sglang").cannot_hand_over(path, facts)] == refused
