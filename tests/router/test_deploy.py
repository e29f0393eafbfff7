import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.kubernetes.server import manifests
from tests.router.config.test_loader import load

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = sorted(DEPLOY.glob("*.service"))

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed"
)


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
    secrets = {name: name for name in re.findall(r"\$\{(\w+)\}", example)}
    assert len(load(tmp_path, everything, **secrets).workers) == 2


def test_what_is_appended_to_the_example_means_what_it_says(tmp_path):
    appended = 'api_key = "k"\n[[workers]]\nurl = "http://a"\n'
    config = load(tmp_path, (DEPLOY / "warmroute.toml").read_text() + appended)
    assert (config.api_key, [each.api_key for each in config.workers]) == ("k", [None, None])
    assert not config.allow_kv_transfer_fields


@pytest.mark.parametrize("unit", ["warmroute.service", "warmroute@.service"])
def test_systemd_waits_out_the_drain(tmp_path, unit):
    config = load(tmp_path, (DEPLOY / "warmroute.toml").read_text())
    patience = re.search(r"^TimeoutStopSec=(\d+)", (DEPLOY / unit).read_text(), re.M)
    assert int(patience[1]) > config.shutdown_grace_period_secs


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
