import os
import sqlite3
from contextlib import closing

import pytest

from actors.runtime.failure import ActorFailure
from messages.cluster import Bound
from messages.config import Config
from messages.upgrade import TokenDebt
from router.config.convert import ConfigError
from router.storage.admin_token import AdminToken
from router.storage.ledger_file import LedgerFile
from router.storage.state_folder import make_state_folder, state_folder


def test_the_folder_is_the_configured_one_else_systemds_else_the_ports(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "")
    assert state_folder(Config()) == tmp_path / ".local/state/warmroute/30001"
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}/x")
    assert state_folder(Config(admin_port=7)) == tmp_path / "x/warmroute/7"
    assert state_folder(Config(admin_host="127.0.0.2")) == tmp_path / "x/warmroute/127.0.0.2-30001"
    assert state_folder(Config(admin_port=0)) is None
    monkeypatch.setenv("STATE_DIRECTORY", f"{tmp_path}/a:{tmp_path}/b")
    assert state_folder(Config()) == tmp_path / "a"
    assert state_folder(Config(state_dir=f"{tmp_path}/c")) == tmp_path / "c"
    assert state_folder(Config(state_dir="Off")) is None


def test_only_a_folder_that_was_asked_for_must_be_possible(tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="state_dir: cannot create"):
        make_state_folder(Config(state_dir=f"{blocked}/state"))
    monkeypatch.setenv("XDG_STATE_HOME", str(blocked))
    token = AdminToken().renewed(Config(api_key="k"), make_state_folder(Config()))
    assert token.added_to(Config(api_key="k")).admin_token
    assert "not kept" in token.whereabouts


def test_a_made_token_lasts_until_its_file_is_deleted(tmp_path):
    def made(api_key="k", **settings):
        config = Config(api_key=api_key, **settings)
        return AdminToken().renewed(config, tmp_path).added_to(config).admin_token

    assert (made(api_key=None), made(admin_token="t")) == (None, "t")
    assert not os.listdir(tmp_path)
    first = made()
    assert made() == first and (tmp_path / "admin.token").stat().st_mode & 0o077 == 0
    (tmp_path / "admin.token").unlink()
    assert made() not in (None, first)


def owner(key, tenant, age):
    return Bound("response", key, age, "http://a", 1, tenant)


def test_the_ledger_keeps_each_keys_newest_owners_and_largest_debt(tmp_path):
    ledger = LedgerFile(tmp_path)
    assert ledger.load(10) == ([], []) and not os.listdir(tmp_path)
    flood = [owner(n, tenant=1, age=100 - n) for n in range(10)]
    ledger.save([owner(2**64 - 1, 2**63, age=500), *flood], [TokenDebt("paid", 1, 1e12)], 10)
    for owed in (500, 900, 700):  # as several daemons see it
        ledger.save([], [TokenDebt("a", owed, 0.1)], 10)
    ledger.save([], [], 10)
    owners, [debt] = LedgerFile(tmp_path).load(3)
    assert [(each.key, each.tenant) for each in owners] == [(2**64 - 1, 2**63), (8, 1), (9, 1)]
    assert (owners[0].url, owners[0].rank, owners[0].at >= 500) == ("http://a", 1, True)
    assert (debt.key_name, debt.owed) == ("a", 900)
    assert ledger.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "harm", [None, "PRAGMA user_version = 2", "UPDATE responses SET id_hash = 'z'"]
)
def test_a_ledger_that_cannot_be_read_is_set_aside(tmp_path, harm):
    ledger = LedgerFile(tmp_path)
    ledger.save([owner(1, 1, 0)], [], 10)
    if harm:
        with closing(sqlite3.connect(ledger.path)) as database, database:
            database.execute(harm)
    else:
        ledger.path.write_text("not a database " * 100)
    before = ledger.path.read_bytes()
    with pytest.raises(ActorFailure, match="set aside"):
        ledger.load(10)
    [aside] = tmp_path.iterdir()
    assert aside.read_bytes() == before and ledger.load(10) == ([], [])
