"""What the gateway has counted and noticed, added up over all the processes that run one."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import trio

from actors.runtime.replies import NoAnswer, ask
from messages.address import Address
from messages.processes import GatewayReport, InspectGateway, MetricFamily
from router.process import logs
from router.process.metrics import Metrics, family, summed
from router.prompts import Prompts

_SCRAPE_SECS = 1.0

_counter = partial(family, "counter")


def report_of(metrics: Metrics, prompts: Prompts) -> GatewayReport:
    """This process's own."""
    approximated = "Requests that were routed without a feed's overlaps, although there is a feed."
    changing = "Requests with a line at the head of the prompt that is new every time."
    store = prompts.shared_cache
    families = [
        *metrics.families(),
        _counter("approximated_requests", approximated, prompts.approximated, "cause"),
        _counter("changing_head_requests", changing, prompts.changing_heads.requests, "cause"),
        _counter("shared_cache_lookups", "Questions to Mooncake stores.", store.lookups, "result"),
        store.seconds.family("shared_cache_lookup_seconds", "Time to hash a prompt and to ask."),
        store.hit_rates.family("shared_cache_hit_rate", "The share of a prompt's pages found."),
        _counter("log_lines_dropped", "Lines lost to a slow log reader.", logs.writer().dropped),
        _counter("access_log_lines_dropped", "Lines not written.", metrics.access_log.dropped),
        _counter("recording_rows_dropped", "Rows not written.", metrics.recording.dropped),
    ]
    return GatewayReport(
        metrics=families,
        tokenizers=prompts.status(),
        changing_heads=prompts.changing_heads.remedies(),
        access_log_problem=metrics.access_log.problem,
    )


class Reports:
    def __init__(
        self, metrics: Metrics, prompts: Prompts, processes: Mapping[int, Address[InspectGateway]]
    ) -> None:
        self.late: set[int] = set()  # the processes that have missed their last report
        self.inherited: list[MetricFamily] = []  # counts of the daemons before an upgrade
        self._own = partial(report_of, metrics, prompts)
        self._processes = processes
        self._latest: dict[int, GatewayReport] = {}
        self._retired: list[MetricFamily] = []  # so that no count falls when a process ends

    def note(self, number: int, report: GatewayReport) -> None:
        self._latest[number] = report
        self.late.discard(number)

    async def refresh(self) -> None:
        """Without this, the other processes' reports are up to a second old."""

        async def fetch(number: int, process: Address[InspectGateway]) -> None:
            with suppress(NoAnswer):
                report: GatewayReport = await ask(process, InspectGateway, _SCRAPE_SECS)
                if self._processes.get(number) is process:  # else it has been retired since
                    self.note(number, report)

        async with trio.open_nursery() as nursery:
            for number, process in self._processes.items():
                nursery.start_soon(fetch, number, process)

    def retire(self, number: int) -> None:
        self.late.discard(number)
        if last := self._latest.pop(number, None):
            counts = (each for each in last.metrics if each.kind != "gauge")
            self._retired = summed([*self._retired, *counts])

    def total(self) -> GatewayReport:
        own = self._own()
        if not (self._latest or self._retired or self.inherited):
            return own
        reports = [own, *self._latest.values()]
        tokenizers = (each for report in reports for each in report.tokenizers.items())
        current = (each for report in reports for each in report.metrics)
        return GatewayReport(
            metrics=summed([*current, *self._retired, *self.inherited]),
            tokenizers=dict(sorted(tokenizers, key=lambda each: each[1] != "loaded")),  # worst last
            changing_heads=dict(each for r in reports for each in r.changing_heads.items()),
            access_log_problem=next(filter(None, (r.access_log_problem for r in reports)), None),
        )
