import re
import shutil
import subprocess
import tomllib

import pytest
import yaml

from tests.real.kubernetes.server import manifests
from tests.real.systemd.manual import Manual
from tests.router.config.files import load
from tests.support.paths import ROOT

DEPLOY = ROOT / "deploy"
SERVICES = sorted(DEPLOY.glob("*.service"))
ROUTERS = ["warmroute.service", "warmroute@.service"]
SHORT = {"warmroute_workers_needed": "-2x9 2x19"}  # first too many, and then too few

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed"
)


def settings_of(unit):
    return dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / unit).read_text(), re.M))


def analyze(*arguments):
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


@needs_systemd
def test_the_units_verify():
    result = analyze("verify", *SERVICES, DEPLOY / "warmroute.socket")
    assert result.returncode == 0 and "warmroute" not in result.stderr, result.stderr


@needs_systemd
@pytest.mark.parametrize("unit", SERVICES, ids=lambda unit: unit.name)
def test_the_services_are_hardened(unit):
    report = analyze("security", "--offline=true", unit).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


def test_the_example_loads_with_and_without_its_comments(tmp_path):
    example = (DEPLOY / "warmroute.toml").read_text()
    assert len(load(tmp_path, example).workers) == 1
    everything = re.sub(r"^# (]|  {|\S+ = )", r"\1", example, flags=re.M)
    for name in re.findall(r"/etc/warmroute/secrets/([\w-]+)", example):
        (tmp_path / name).write_text(name)
    everything = everything.replace("/etc/warmroute/secrets", str(tmp_path))
    config = load(tmp_path, everything, LOGS_DIRECTORY=str(tmp_path))
    assert (len(config.workers), config.api_key) == (2, "api-key")


def test_what_is_appended_to_the_example_means_what_it_says(tmp_path):
    appended = 'api_key = "k"\n[[workers]]\nurl = "http://a"\n'
    config = load(tmp_path, (DEPLOY / "warmroute.toml").read_text() + appended)
    assert (config.api_key, [each.api_key for each in config.workers]) == ("k", [None, None])
    assert not config.allow_kv_transfer_fields


@pytest.mark.parametrize("unit", ROUTERS)
def test_systemd_waits_out_the_start_and_the_drain(tmp_path, unit):
    config = load(tmp_path, (DEPLOY / "warmroute.toml").read_text())
    assert int(settings_of(unit)["TimeoutStopSec"]) > config.shutdown_grace_period_secs
    assert int(settings_of(unit)["TimeoutStartSec"]) > config.upgrade_timeout_secs


@pytest.mark.parametrize("unit", ROUTERS)
def test_the_logs_group_reads_the_logs_and_nothing_else(unit):
    settings, users = settings_of(unit), (DEPLOY / "warmroute-users.conf").read_text()
    assert f"u {settings['User']} -:{settings['Group']} " in users
    assert f"g {settings['SupplementaryGroups']} " in users
    modes = [settings[f"{kind}DirectoryMode"] for kind in ("Logs", "State", "Cache")]
    assert (modes, settings["UMask"]) == (["0750", "0700", "0700"], "0027")
    assert "DynamicUser" not in settings  # which hides the logs in a folder that only root enters


@pytest.mark.parametrize("unit", SERVICES, ids=lambda unit: unit.name)
def test_journal_lines_are_tagged(unit):
    assert settings_of(unit)["SyslogIdentifier"].startswith("warmroute")


def test_the_manual_has_the_steps_that_make_test_systemd_runs():
    manual = Manual(DEPLOY.parent)
    scenarios = (DEPLOY.parent / "tests/real/systemd/scenarios.py").read_text()
    headings = set(re.findall(r'MANUAL\.steps\("(.*?)"', scenarios))
    assert len(headings) > 5
    for heading in headings:
        for name in re.findall(r"deploy/(\S+)", steps := manual.steps(heading)):
            assert (DEPLOY / name).exists()
        assert steps


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize(
    ("alert", "series", "fires_by"),
    [
        ("WarmrouteAbsent", {"up": "1x9 stale"}, "12m"),
        ("WarmrouteDown", {"up": "1x9 0x9"}, "12m"),
        ("WarmrouteReloadFailed", {"warmroute_reload_failed": "0x9 1x9"}, "12m"),
        ("WarmrouteUpgradeFailed", {"warmroute_upgrade_failed": "0x9 1x9"}, "12m"),
        ("WarmrouteTooFewWorkers", SHORT | {"warmroute_held_requests": "0x29"}, "25m"),
        ("WarmrouteCachesTooSmall", SHORT | {"warmroute_held_requests": "0x9 5x19"}, "25m"),
    ],
)
def test_an_alert_fires_only_after_its_fault(tmp_path, alert, series, fires_by):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f'{name}{{job="warmroute", instance="a"}}', "values": values}
            for name, values in series.items()
        ],
        "promql_expr_test": [
            {"expr": firing, "eval_time": time, "exp_samples": [{"labels": "{}", "value": count}]}
            for time, count in (("9m", 0), (fires_by, 1))
        ],
    }
    tests = {"rule_files": [str(DEPLOY / "prometheus-alerts.yml")], "tests": [case]}
    (path := tmp_path / "tests.yml").write_text(yaml.safe_dump(tests))
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_routers_pod_has_its_secrets_and_waits_out_the_drain(tmp_path):
    found = {(each["kind"], each["metadata"]["name"]): each for each in manifests()}
    pod = found["Deployment", "warmroute"]["spec"]["template"]["spec"]
    [router] = pod["containers"]
    secrets = {e["name"]: str(e["valueFrom"]["secretKeyRef"].values()) for e in router["env"]}
    config = load(tmp_path, found["ConfigMap", "warmroute"]["data"]["warmroute.toml"], **secrets)
    assert "warmroute-read" in config.admin_read_token  # a secret that holds nothing else
    assert [each["containerPort"] for each in router["ports"]] == [config.port, config.admin_port]
    longest = config.shutdown_delay_secs + config.shutdown_grace_period_secs
    assert pod["terminationGracePeriodSeconds"] > longest
    assert (config.host, config.admin_host) == ("*", "*")  # a pod's address may be IPv6


def test_the_wheel_carries_what_the_manual_installs():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    [(folder, patterns)] = setuptools["data-files"].items()
    carried = {str(path.relative_to(ROOT)) for each in patterns for path in ROOT.glob(each)}
    manual = (ROOT / "docs/deployment.md").read_text()
    installs = "\n".join(re.findall(r"^install .*", manual, re.M))
    assert carried >= set(re.findall(r"deploy/\S+", installs)) > {"deploy/warmroute.toml"}
    assert f"`cd /opt/warmroute/{folder.removesuffix('/deploy')}`" in manual


def test_the_wheel_carries_every_file_of_the_packages():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", "*.pyc", *setuptools["package-data"]["*"]]
    files = (path for name in ("router", "actors", "messages") for path in (ROOT / name).rglob("*"))
    assert [path for path in files if path.is_file() and not any(map(path.match, patterns))] == []


def test_the_image_has_every_extra_that_users_need():
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = re.search(r"'\.\[(.*)]'", (DEPLOY / "Dockerfile").read_text())[1].split(",")
    assert set(installed) == offered["optional-dependencies"].keys() - {"dev"}
