"""`check` and `serve`, given a command line of SMG or vllm-router."""

import json
import re
import shlex

import pytest

from router.commands.cli import main
from router.config.migration.table import rules
from tests.released.programs import loaded
from tests.router.config.files import load
from tests.router.config.manual import MIGRATING
from tests.router.config.peer_flags import PEERS, recorded

SECRET = "hunter2"
WORKER = "http://127.0.0.1:1"
SAMPLES = {"--worker-urls": WORKER, "--decode": f"{WORKER}0", "--prefill": f"{WORKER}1"}
SAMPLES |= {"--model-alias": "a=b"}


@pytest.fixture
def run(capsys):
    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def report(run):
    return lambda line: json.loads(run(f"check --offline --json {line}")[1])


def verdicts(report):
    return {each["flag"]: each["verdict"] for each in report["flags"]}


@pytest.mark.parametrize("peer", PEERS)
def test_every_real_flag_and_choice_is_explained(report, peer):
    words = [
        f"{flag} {SAMPLES.get(flag, '1') if value == 'VALUE' else value}"
        for flag, values in recorded(peer).items()
        for value in values or [""]
    ]
    found = report(f"{peer} {' '.join(words)}")["flags"]
    assert [each["flag"].split()[0] for each in found] == [each.split()[0] for each in words]
    assert [each for each in found if each["verdict"] in ("unknown", "invalid")] == []
    assert all(each["note"] or each["write"] for each in found if each["verdict"] != "taken")
    assert set(re.findall(r"`(--[\w-]+)`", MIGRATING.read_text())) >= recorded(peer).keys()


def test_the_table_names_only_flags_and_values_that_serve_takes(run, report):
    ours = set(re.findall(r"--[\w-]+", run("serve --help-all")[1]))
    for rule in rules():
        assert set(re.findall(r"--[\w-]+", f"{rule.write} {rule.note}")) <= ours
        if not (rule.values or rule.program):
            is_ours = rule.verdict in ("taken", "other_default")
            assert {flag in ours for flag in rule.flags} == {is_ours}
        if rule.write:
            takes_one = any(map(str.isupper, rule.write.split()))
            value = rule.values[0] if rule.values else "1" * takes_one
            assert report(f"{rule.flags[0]} {value}")["command"]


def test_the_manuals_example(run):
    given, proposed = re.findall(r"```\w*\nwarmroute (.*?)\n```", MIGRATING.read_text(), re.S)
    status, text = run(given.replace("\\\n", "") + " --offline")
    assert status == 2 and f"  warmroute {proposed}\n" in text
    assert run(proposed.replace("serve", "check --offline"))[0] == 0


def test_the_proposal_means_what_was_asked(report, monkeypatch):
    monkeypatch.setenv("ADMIN_TOKEN", "t")
    found = report(
        "./vllm-router --disable-retries --retry-max-retries 3 --policy=consistent_hash "
        "--cors-allowed-origins https://a '*' --prometheus-host 0.0.0.0 --log-dir logs"
    )
    config = loaded(*shlex.split(found["command"])[2:])
    assert (config.retry_max_retries, config.policy) == (1, "consistent_hashing")
    assert (config.cors_origins, config.admin_host) == (("https://a", "*"), "0.0.0.0")
    assert not found["ok"] and verdicts(found)["--log-dir"] == "not_supported"


@pytest.mark.parametrize("command", ["serve", "demo", "check"])
def test_all_that_must_change_is_named_at_once(run, command):
    status, text = run(
        f"{command} --pd-disaggregation --prometheus-port 9 --enable-rl --port x --prot 1 "
        "--tensor-parallel-size 2 --queue-size 1 2"
    )
    assert status == 2
    assert re.findall(r"^  (\w+(?: \w+)?) +(--\S+)", text, re.M)[:7] == [
        ("not needed", "--pd-disaggregation"),
        ("equivalent", "--prometheus-port"),
        ("not supported", "--enable-rl"),
        ("invalid", "--port"),
        ("unknown", "--prot"),
        ("unknown", "--tensor-parallel-size"),
        ("invalid", "--queue-size"),
    ]
    assert re.findall(r"nearest known one is (\S+)", text) == ["--port"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("smg launch --api-key k", {"--api-key": "taken", "--host": "other_default"}),
        ("python3 -m vllm_router.launch_router --api-key k", {"--api-key": "equivalent"}),
        ("--backend vllm --backend openai", {"--backend openai": "not_supported"}),
        ("smg --worker-urls --enable-igw", {"--worker-urls": "not_needed"}),
        ("smg --worker-urls ipc:///a", {"--worker-urls": "invalid"}),
        ("smg --max-idle-secs soon", {"--max-idle-secs": "invalid"}),
        (
            "smg serve --router-policy random --tp-size 2",
            {"--router-policy": "equivalent", "--tp-size": "not_supported"},
        ),
    ],
)
def test_a_verdict_follows_the_program_and_the_value(report, line, expected):
    assert verdicts(report(line)).items() >= expected.items()


def test_a_line_that_is_all_taken_is_checked_as_usual(report):
    flags = f"--worker-urls {WORKER} --max-concurrent-requests -1"
    named, bare = report(f"smg launch {flags}"), report(flags)
    assert named["ok"] and named["findings"] == bare["findings"] and "flags" not in bare


def test_a_rule_that_spans_flags_is_reported_beside_them(report):
    found = report("smg --port 30001")
    assert verdicts(found)["--port"] == "taken" and not (found["ok"] or found["command"])
    assert "must differ from port" in found["findings"][0]["detail"]


@pytest.mark.parametrize("no_limit", ["-1", "0"])
def test_no_limit_lifts_the_files_limit(tmp_path, no_limit):
    config = load(tmp_path, "max_concurrent_requests = 4", "--max-concurrent-requests", no_limit)
    assert config.max_concurrent_requests is None


@pytest.mark.parametrize("command", ["serve", "check --offline", "check --offline --json"])
@pytest.mark.parametrize(
    "flags",
    [
        "--api-key S --admin-token=S2 --cluster-url redis://u:S@127.0.0.1:1 --cluster-password S",
        "--oracle-password --S --tenant-api-key=a:S --control-plane-api-keys a:b:admin:S c:S",
        "--redis-url redis://u:S@a --postgres-db-url=postgres://u:S@a --new-token S --new-key --S",
        "'--api-key S' --api-key:S",
        "--api-key a S",
        "--api-key -S",
        "--reuse-port=S",
        "--reuse-port S",
        "--worker-urls http://u:S@a",
        "--worker-urls http://a?key=S",
        "--prefill http://a http://u:S@b",
        "--decode http://u:S@a",
        "--cors-origins a -S",
    ],
)
def test_no_secret_is_repeated(run, command, flags):
    status, text = run(f"{command} --dp-aware {flags.replace('S', SECRET)}")
    assert status == 2 and text and SECRET not in text
