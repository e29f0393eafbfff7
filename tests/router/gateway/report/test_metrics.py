from prometheus_client import CollectorRegistry, Histogram

from router.process import metrics


def test_a_histogram_reads_as_the_librarys_would():
    ours, theirs = metrics.Metrics(), CollectorRegistry()
    name = "warmroute_time_to_first_token_seconds"
    reference = Histogram(name, "", ("model",), buckets=metrics._REQUEST_BUCKETS, registry=theirs)
    for seconds in (0, 0.01, 0.011, 1, 1, 5000):
        ours.first_token("m", seconds)
        reference.labels("m").observe(seconds)

    [family] = (each for each in ours.families() if each.name == name)
    samples = next(theirs.collect()).samples
    assert family.samples == [each[:3] for each in samples if each.name != f"{name}_created"]
