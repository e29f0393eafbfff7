from prometheus_client import CollectorRegistry, Histogram

from router.process import metrics


def test_a_histogram_reads_as_the_librarys_would():
    ours, theirs = metrics.Metrics(), CollectorRegistry()
    name = "warmroute_time_to_first_token_seconds"
    reference = Histogram(name, "", ("model",), buckets=metrics._REQUEST_BUCKETS, registry=theirs)
    for seconds in (0, 0.01, 0.011, 1, 1, 5000):
        ours.first_token("m", seconds)
        reference.labels("m").observe(seconds)

    def samples(registry):
        found = (sample for family in registry.collect() for sample in family.samples)
        return [s for s in found if s.name.startswith(name) and not s.name.endswith("_created")]

    assert samples(ours.registry) == samples(theirs) != []
