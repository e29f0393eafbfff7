"""Tests keep their state apart. In CI a skip fails, so that a missing program hides no test."""

import os
from uuid import uuid4

import pytest
import structlog


@pytest.fixture(autouse=True, scope="session")
def all_state(tmp_path_factory):
    """No router finds the developer's own state, even if a wider fixture starts it."""
    os.environ.pop("STATE_DIRECTORY", None)
    os.environ["XDG_STATE_HOME"] = str(folder := tmp_path_factory.mktemp("state"))
    return folder


@pytest.fixture(autouse=True)
def state_home(all_state, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := all_state / uuid4().hex))
    return folder


@pytest.fixture(autouse=True)
def default_logs():
    """A command that runs in this process sets the level, which would hide later tests' lines."""
    yield
    structlog.reset_defaults()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "opt_in(*variables): runs only when these environment variables are set"
    )


def pytest_collection_modifyitems(config, items):
    unwanted = [item for item in items if not _opted_in(item)]
    if unwanted:
        items[:] = [item for item in items if _opted_in(item)]
        config.hook.pytest_deselected(items=unwanted)


def _opted_in(item):
    return all(os.environ.get(name) for mark in item.iter_markers("opt_in") for name in mark.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip. {report.longrepr[2]}"
    return report
