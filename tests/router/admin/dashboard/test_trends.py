import pytest

from router.admin.dashboard.trends import SPAN_SECS, Trends, Window, gateway_counts
from router.process.metrics import Metrics


def test_growth_survives_a_restart_and_a_missed_reading():
    window = Window()
    for now, counts in enumerate([{"n": 100}, {"n": 110}, {}, {"n": 115}, {"n": 2}]):
        window.add(now, counts)
    assert window.growth(1) == ({"n": 2}, 1)
    assert window.growth(60) == ({"n": 17}, 4)


def test_rates_and_percentiles_follow_the_gateway():
    metrics, trends = Metrics(), Trends()
    metrics.first_token("old", None, 100)
    trends.gateway.add(0, gateway_counts(metrics.families()))
    for status in [200] * 6 + [400, 499, 429, 503]:
        metrics.request_ended("/generate", "m", None, status, 1)
    metrics.broken_responses["cut"] += 1
    for key, seconds in [("a", 0.07)] * 95 + [("b", 3.2)] * 5:
        metrics.first_token("m", key, seconds)
    trends.gateway.add(2, gateway_counts(metrics.families()))
    trends.plot(2, running=4, queued=1)
    [point] = trends.points
    assert (point.requests, point.errors, point.running, point.queued) == (5, 1.5, 4, 1)
    found = [point.ttft_p50, point.ttft_p90, point.ttft_p99]
    assert found == pytest.approx([0.07, 0.07, 3.2], rel=0.1)


@pytest.mark.parametrize(
    ("replies", "reported", "agreement"),
    [((0, 0), None, None), ((400, 0), 0, 0), ((400, 300), 0.3, 0.75)],
)
def test_cache_hits_share_one_denominator(replies, reported, agreement):
    trends = Trends()
    routed = {"prompt_tokens": 1000, "best_cached_tokens": 800, "chosen_cached_tokens": 600}
    trends.routing.add(0, {})
    trends.routing.add(
        1, routed | {"predicted_cached_tokens": replies[0], "reported_cached_tokens": replies[1]}
    )
    trends.plot(1, 0, 0)
    [point] = trends.points
    assert (point.best, point.predicted) == (0.8, 0.6)
    assert (point.reported, point.agreement) == (reported, agreement)


def test_an_idle_router_leaves_gaps_in_a_bounded_ring():
    trends = Trends()
    for now in range(SPAN_SECS + 50):
        trends.plot(now, 0, 0)
    assert len(trends.points) == SPAN_SECS
    assert (trends.points[-1].ttft_p50, trends.points[-1].best) == (None, None)
