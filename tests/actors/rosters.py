"""Configures a roster."""

from actors.registry.api_edits import hand_over
from actors.registry.sources import listed_by


def configure(roster, *specs):
    listed = listed_by([], specs)
    for worker in roster.follow(listed.values()):
        hand_over(roster, worker)
    roster.retire(listed, {"config"}, patient=False)
