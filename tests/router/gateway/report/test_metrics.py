from prometheus_client import CollectorRegistry, Histogram

from messages.tallies import FINE_BOUNDS
from router.process import metrics


def test_a_histogram_reads_as_the_librarys_would():
    ours, theirs = metrics.Metrics(), CollectorRegistry()
    name = "warmroute_time_to_first_token_seconds"
    reference = Histogram(name, "", ("model", "key"), buckets=FINE_BOUNDS, registry=theirs)
    for seconds in (0, 0.01, 0.011, 1, 1, 5000):
        ours.first_token("m", "k", seconds)
        reference.labels("m", "k").observe(seconds)

    [family] = (each for each in ours.families() if each.name == name)
    samples = next(theirs.collect()).samples
    assert family.samples == [each[:3] for each in samples if each.name != f"{name}_created"]


def test_any_number_of_keys_makes_few_series_and_loses_no_request():
    ours = metrics.Metrics()
    for number in range(1000):
        ours.request_ended("/v1/completions", "m", f"key {number}", 200, 1)
    [family] = (each for each in ours.families() if each.name == "warmroute_requests")
    by_key = {labels["key"]: count for _, labels, count in family.samples}
    assert len(by_key) == 65 and by_key["other"] == 1000 - 64
