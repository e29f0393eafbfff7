"""Carries what keys owe over an upgrade or a restart. No I/O."""

from actors.limiter.accounts import KeyAccounts
from messages.upgrade import TokenDebt


def debts_of(limits: KeyAccounts, now: float, in_cluster: bool) -> list[TokenDebt]:
    """In a cluster the store reports each charge. Elsewhere all of them stay unreported."""
    return [
        TokenDebt(name, debt.at(now), debt.rate, 0 if in_cluster else debt.unreported)
        for name, account in limits.accounts.items()
        if (debt := account.tokens).rate
    ]


def take_debts(limits: KeyAccounts, debts: list[TokenDebt], now: float) -> None:
    for debt in debts:
        if account := limits.accounts.get(debt.key_name):
            account.tokens.add(debt.charged, now)
            account.tokens.hear(0, debt.owed - debt.age_secs * account.tokens.rate, now)
