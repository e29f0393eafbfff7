"""`check` names the flags that agents need and an engine lacks."""

import pytest
from msgspec.structs import replace

import router.sim.engine
from router.commands.checks import check_fleet
from router.sim.dialects import ChatDialect
from tests.support.cluster import CONFIG, start_worker
from tests.support.paths import ROOT


async def advised(nursery, framework):
    worker = await start_worker(nursery, "zmq", framework=framework)
    findings = await check_fleet(replace(CONFIG, workers=(worker.spec,)), passive=False)
    assert {each.level for each in findings} == {"ok"}
    flags = [each.engine_flag.removesuffix(" NAME") for each in findings if each.engine_flag]
    assert all(flag in (ROOT / "docs" / "agents.md").read_text() for flag in flags)
    return flags


@pytest.mark.parametrize(
    ("tools", "reasoning", "flags"),
    [
        ("qwen", "qwen3", []),
        ("qwen", None, ["--reasoning-parser"]),
        (None, None, ["--tool-call-parser", "--reasoning-parser"]),
    ],
)
async def test_sglang_tells_its_parsers(nursery, monkeypatch, tools, reasoning, flags):
    report = router.sim.engine.report

    def with_parsers(path, *rest):
        parsers = {"tool_call_parser": tools, "reasoning_parser": reasoning}
        return report(path, *rest) | parsers if path == "/server_info" else report(path, *rest)

    monkeypatch.setattr(router.sim.engine, "report", with_parsers)
    assert await advised(nursery, "sglang") == flags


@pytest.mark.parametrize(
    ("refused_choices", "flags"),
    [
        ((), []),
        ((None,), ["--enable-auto-tool-choice --tool-call-parser"]),
        ((None, "none"), []),  # its template takes no tools
    ],
)
async def test_vllm_refuses_to_choose_a_tool(nursery, monkeypatch, refused_choices, flags):
    def max_tokens(request):
        body = request.body
        if "max_tokens" in body and "tools" in body and body.get("tool_choice") in refused_choices:
            raise ValueError("no tools")
        return 1

    monkeypatch.setattr(ChatDialect, "max_tokens", max_tokens)
    assert await advised(nursery, "vllm") == flags
