import msgspec

from router.admin.dashboard.tables import ActorTree, View, fleet_summary, worker_table
from tests.router.admin.dashboard.surveys import actor, standing, survey

LARGE = survey(
    *(standing(n, f"m{n % 20}", n > 5, labels={"zone": f"Z{n % 2}"}) for n in range(1, 4001))
)


def ids(**view):
    table = worker_table(LARGE, View(**view))
    return table["total"], [row["id"] for row in table["rows"]]


def test_workers_are_filtered_and_paged():
    assert ids(worker_page=1) == (4000, list(range(11, 21)))
    assert ids(worker_page=10**9)[1][-1] == 4000
    assert ids(worker_search="no_feed  ZONE=z1", worker_page=-3) == (3, [1, 3, 5])
    assert ids(worker_search="absent") == (0, [])


def test_a_whole_word_does_not_match_a_longer_one():
    assert ids(worker_search="#1") == ids(worker_search="gpu1") == (1, [1])
    assert ids(worker_search="m1")[0] == 200  # and not m10 to m19
    assert ids(worker_search="pu399") == (11, [399, *range(3990, 3999)])
    assert ids(worker_search="#0") == (0, [])


def test_a_large_fleet_makes_a_small_message_without_keys():
    summary = fleet_summary(LARGE)
    assert (summary["available"], len(summary["pools"]), summary["hidden_pools"]) == (4000, 12, 8)
    assert summary["pools"][0]["statuses"] == {"ready": 200}
    message = msgspec.json.encode([summary, worker_table(LARGE, View())])
    assert len(message) < 16_000 and b"hunter2" not in message


def test_a_closed_group_is_summed_and_shows_those_that_restarted():
    actors = [actor("supervisor", None), actor("registry", "supervisor")]
    for n in range(100):
        actors.append(actor(f"worker:{n}", "supervisor"))
        actors.append(actor(f"load_tracker:{n}", f"worker:{n}", restarts=2 * (n == 77)))
    tree = ActorTree(actors, {"load_tracker:1": 2.0, "load_tracker:2": 3.0})

    def shown(**view):
        [group] = tree.table(View(**view))["groups"]
        assert (group["count"], group["restarts"], group["rate"]) == (100, 2, 5)
        return [int(row["below"][0]["name"].partition(":")[2]) for row in group["rows"]]

    assert shown() == [77]
    assert shown(actor_kind="worker") == [77, *range(9)]
    assert shown(actor_kind="worker", actor_page=1) == list(range(9, 19))
    assert shown(actor_search="tracker:42") == [42]
    assert shown(actor_search="worker:1") == shown(actor_search="#1") == [1]
