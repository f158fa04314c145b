"""The engine's Prometheus metrics. Counts and gauges are read from the scheduler at scrape time."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Info
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep_router.engine.scheduler import Scheduler

_STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 15)
_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self, registry: CollectorRegistry, scheduler: Scheduler) -> None:
        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"lockstep_{name}_seconds", text, buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"lockstep_{name}_total", text, labels, registry=registry)

        registry.register(_SchedulerCollector(scheduler))
        self.first_token = histogram(
            "time_to_first_token", "From entering the queue to the first token.", _WAIT_BUCKETS
        )
        self.between_tokens = histogram(
            "time_between_tokens", "From one token of a request to its next.", _STEP_BUCKETS
        )
        self.step = histogram("step", "The time that rank 0 spent on a step.", _STEP_BUCKETS)
        self.kernel_seconds = counter(
            "shard_kernel_seconds", "The time that rank 0 spent in kernels and collectives."
        )
        self.restarts = counter("shard_restarts", "Times that the group of shards was lost.")
        self.fingerprint = Info(
            "lockstep_fingerprint", "Names all that decides a request's bits.", registry=registry
        )
        self._checks = counter("audit_checks", "Comparisons made by the self-audit.", "kind")
        self._mismatches = counter("audit_mismatches", "Comparisons that failed.", "kind")
        for kind in ("canary", "page"):
            self._checks.labels(kind)
            self._mismatches.labels(kind)

    def count_audit(self, kind: str, matches: bool) -> None:
        self._checks.labels(kind).inc()
        if not matches:
            self._mismatches.labels(kind).inc()


class _SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._batch = scheduler.batch
        self._totals = scheduler.totals

    def collect(self) -> Iterator[Metric]:
        batch, totals = self._batch, self._totals
        for name, text, value in (
            ("requests_queued", "Requests that wait to run.", len(batch.waiting)),
            ("requests_running", "Requests that hold pages.", len(batch.running)),
        ):
            yield GaugeMetricFamily(f"lockstep_{name}", text, value)
        pages = GaugeMetricFamily("lockstep_kv_pages", "KV pages by state.", labels=["state"])
        pages.add_metric(["free"], batch.pool.num_free)
        pages.add_metric(["used"], batch.pool.num_used)
        pages.add_metric(["cached"], batch.pool.num_cached)
        yield pages
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens of admitted requests.", totals.prompt_tokens),
            ("generated_tokens", "Tokens generated for requests.", totals.generated_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens found cached.", totals.cache_hit_tokens),
            ("preemptions", "Times that a running request was set aside.", totals.preemptions),
            ("draft_tokens", "Drafts that were checked.", totals.draft_tokens),
            ("draft_tokens_accepted", "Drafts that were kept.", totals.draft_tokens_accepted),
        ):
            yield CounterMetricFamily(f"lockstep_{name}_total", text, value)
