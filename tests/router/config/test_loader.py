import argparse

import pytest

from messages.config import Config
from router.commands import serve
from router.config import loader
from router.config.loader import checked_config
from tests.router.config.files import WORKER, load, refusal

FILE = """\
port = 8000
api_key = "${KEY}"
worker_urls = ["http://b:8000/v1/"]

[models."org/név"]
tokenizer = "org/name"

[[workers]]
url = "HTTP://A:80/"
labels = { pool = "long" }
"""


def test_an_empty_file_gives_the_defaults(tmp_path):
    assert load(tmp_path) == Config()


def test_workers_are_gathered_in_order_and_in_normal_form(tmp_path):
    flags = "--decode http://e --prefill http://c 8998 --prefill https://[::1]:443/x/v1"
    config = load(tmp_path, FILE, *flags.split(), KEY="k")
    assert [(w.url, w.role, w.bootstrap_port) for w in config.workers] == [
        ("http://a", "regular", None),
        ("http://b:8000", "regular", None),
        ("http://c", "prefill", 8998),
        ("https://[::1]/x", "prefill", None),
        ("http://e", "decode", None),
    ]
    assert checked_config(config) == config


def test_flags_override_the_file(tmp_path):
    text = (
        'allow_pin_headers = true\napi_key = "${UNSET}"\n[policy_settings]\ncache_threshold = 0.1'
    )
    flags = "--api-key k --no-allow-pin-headers --cache-threshold .75 --queue-timeout-secs 1.5"
    config = load(tmp_path, text, *flags.split())
    assert (config.api_key, config.allow_pin_headers, config.queue_timeout_secs) == (
        "k",
        False,
        1.5,
    )
    assert config.policy_settings == {"cache_threshold": 0.75}


def test_references_work_in_files_flags_and_numbers(tmp_path):
    text = 'port = "${PORT}"\nstate_dir = "/$a/$${b}/${PORT}"'
    config = load(tmp_path, text, "--api-key", "${KEY}", PORT="81", KEY="k${PORT}\n")
    assert (config.port, config.state_dir, config.api_key) == (81, "/$a/${b}/81", "k${PORT}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_load_as_editors_save_them(tmp_path, encoding, newline):
    saved = FILE.replace("\n", newline).encode(encoding)
    assert load(tmp_path, saved, KEY="k") == load(tmp_path, FILE, KEY="k")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prot = 1", "prot: unknown key; the nearest known one is port"),
        (
            WORKER + "kv_event = 'off'",
            "workers[0].kv_event: unknown key; the nearest known one is kv_events",
        ),
        ('[models."a/b"]\ntokeniser = "x"', "models.'a/b'.tokeniser: unknown key; the nearest"),
        ("[policy_settings]\ncache_treshold = 1", "nearest known one is cache_threshold"),
        (
            "[models.m.policy_settings]\ncache_threshold = nan",
            "models.m.policy_settings.cache_threshold: must",
        ),
        ("cache_threshold = 1", "cache_threshold: belongs in the [policy_settings] table"),
        (WORKER + "port = 1", "workers[0].port: belongs above the file's first [table]"),
        ("max_connections = 0", "max_connections: must be a whole number above 0, not 0"),
        (
            "queue_timeout_secs = nan",
            "queue_timeout_secs: must be a finite number above 0, not nan",
        ),
        ("queue_timeout_secs = inf", "queue_timeout_secs: must be a finite number"),
        ("port = true", "port: must be a whole number"),
        ("log_level = 'loud'", "log_level: must be 'debug' or"),
        ("policy = 'fastset'", "fastset"),
        ("version = 2", "version: 2 needs a newer warmroute"),
        ("port =\u00a01", "(at line 1, column 7): retype the no-break space"),
        ("port = ", "is not valid TOML"),
        ("# é".encode("latin-1"), "line 1 is not UTF-8"),
        ("api_key = '${NOPE}'", "api_key: the environment variable NOPE is unset or empty"),
        ("api_key = '${A:-b}'", "api_key: write a reference as ${NAME}"),
        ("[workers]\nurl = 'http://a'", "workers: must be a list of tables"),
        ("[[workers]]", "workers[0].url: is required"),
        ("worker_urls = ['gpu1:8000']", "worker_urls[0]: must start with http:// or https://"),
        ("worker_urls = ['http://a:99999']", "port that is not from 1 to 65535"),
        ("worker_urls = ['http://a,http://b']", "must be one URL"),
        (
            "worker_urls = ['http://a/v1']\n" + WORKER,
            "worker_urls[0]: the worker http://a is listed twice",
        ),
        (WORKER + "kv_events = 'http://a'", "workers[0].kv_events: must start with ws://"),
        (WORKER + "kv_events = 'tcp://*:5557'", "kv_events: needs the name or address"),
        (WORKER + "kv_events = 'ws://a'\nkv_replay = 'tcp://a:1'", "kv_replay: needs a tcp://"),
        (WORKER + "sampling_defaults = {top_p = nan}", "sampling_defaults: must be JSON values"),
        ("[models.llama-3.1]\npolicy = 'fastest'", 'in quotes, as in [models."llama-3.1"]'),
        ("[models.a-1.2.3.shared_cache]", 'as in [models."a-1.2.3"]'),
        ("[models.Qwen/Qwen2.5-7B]", 'in quotes, as in [models."Qwen/Qwen2.5-7B"]'),
        ("[models.m.policy_setings]", "nearest known one is policy_settings"),
        ("workers = []\n" + WORKER, "add this worker to `workers = [...]` above"),
        (WORKER + "labels = {version = 1.10}", "not 1.1; put it in quotes"),
        ("worker_urls = ['http://a/v1/chat/completions/']", "URL: remove /v1/chat/completions"),
        ("[[workers]]\nurl = 'http://a/x/v1/messages'", "base URL: remove /v1/messages"),
        ("admin_host = '0.0.0.0'", "admin_token: is required"),
        ("port = 30001", "admin_port: must differ from port"),
        ("tls_cert_path = 'c'", "tls_cert_path: needs tls_key_path"),
        ("client_keys = [{name='a', key='k'}, {name='b', key='k'}]", "client_keys[1].key: repeats"),
    ],
)
def test_a_bad_file_is_refused_with_the_key_and_the_reason(tmp_path, text, expected):
    assert expected in refusal(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        'api_key = "hunter2\\nx"',
        'api_key = ["hunter2"]',
        "api_key = hunter2",
        'client_keys = ["hunter2"]',
        'port = "${SECRET}"',
        'worker_urls = ["http://me:hunter2@a"]',
        'worker_urls = ["me:hunter2@a"]',
        WORKER + 'kv_events = "ws://a?token=hunter2"',
    ],
)
def test_errors_repeat_no_secret(tmp_path, text):
    assert "hunter2" not in refusal(tmp_path, text, SECRET="hunter2")


def test_a_feeds_scheme_may_be_in_capitals(tmp_path):
    text = '[[workers]]\nurl = "http://a"\nkv_events = "TCP://a:1"\nkv_replay = "IPC:///Run/a"'
    [worker] = load(tmp_path, text).workers
    assert (worker.kv_events, worker.kv_replay) == ("tcp://a:1", "ipc:///Run/a")


def test_names_may_be_typed_in_any_case(tmp_path):
    typed = """
        log_level = "WARN"
        policy = "FASTEST"
        models.m.decode_policy = "Round-Robin"
        [[workers]]
        url = "http://a"
        role = "Decode"
        framework = "llama.cpp"
        kv_events = "OFF"
        labels = { version = 2, spot = true }
    """
    config = load(tmp_path, typed, "--log-format", "JSON")
    assert (config.log_level, config.log_format, config.policy) == ("warning", "json", "fastest")
    assert config.models["m"].decode_policy == "round_robin"
    [worker] = config.workers
    assert (worker.role, worker.framework, worker.kv_events) == ("decode", "llamacpp", "off")
    assert worker.labels == {"version": "2", "spot": "true"}


def test_aliases_come_from_the_file_and_from_flags(tmp_path):
    flags = "--model-alias", "b=org/new", "--model-alias", "c = org/name"
    config = load(tmp_path, '[aliases]\na = "org/name"\nb = "org/old"', *flags)
    assert config.aliases == {"a": "org/name", "b": "org/new", "c": "org/name"}
    assert "takes ALIAS=MODEL" in refusal(tmp_path, "", "--model-alias", "b")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('aliases = { a = "b", b = "c" }', "'b' is an alias too"),
        ('[aliases]\ngpt-4.1 = "m"', "in quotes"),
        ('[aliases]\na = "m"\npolicy = "fastest"', "belongs above"),
        ('aliases.a = "m"\nmodels.a.policy = "fastest"', "put its settings under 'm'"),
        ("models.m.shares = { a = 0.6, b = 0.6 }", "add up to 1.2"),
        ("models.m.shares = { a = 5 }", "models.m.shares"),
        ("models.m.shares = { rest = 0.9 }", "leave out 'rest'"),
    ],
)
def test_bad_aliases_and_shares_are_refused_with_the_reason(tmp_path, text, expected):
    assert expected in refusal(tmp_path, text)


def test_a_plugins_setting_may_have_the_name_of_any_flag(monkeypatch):
    serve.add_arguments(parser := argparse.ArgumentParser())
    some = loader.policy_settings()["cache_threshold"]
    alike = {action.dest: some._replace(name=action.dest) for action in parser._actions}
    monkeypatch.setattr(loader, "policy_settings", lambda: alike)
    serve.add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--port", "1"]).port == "1"
