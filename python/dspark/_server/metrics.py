"""The figures behind /metrics, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dspark._generation.engine import Engine
from dspark._generation.results import Delta, Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_OF_STATS = {
    "rounds": ("dspark_rounds", "Passes of the target after a prompt, summed over the answers in each."),
    "drafted": ("dspark_drafts_made", "Tokens that were drafted."),
    "verified": ("dspark_drafts_verified", "Drafts that the target checked."),
    "accepted": ("dspark_drafts_accepted", "Drafts that became part of an answer."),
}
_GAUGES_OF_USAGE = {
    "running": ("dspark_requests_running", "Answers that are in the batch."),
    "waiting": ("dspark_requests_waiting", "Answers that wait for room in the batch."),
    "pages_in_use": ("dspark_kv_cache_pages_in_use", "Pages of 32 tokens that running answers hold."),
    "max_pages": ("dspark_kv_cache_max_pages", "Pages that the KV cache may grow to."),
    "state_bytes": ("dspark_state_bytes", "Memory for recurrent states and sliding windows."),
}
_COUNTERS_OF_USAGE = {
    "reused_tokens": ("dspark_prefix_cache_hit_tokens", "Prompt tokens that were found in the prefix cache."),
    "preemptions": ("dspark_preemptions", "Times that a running answer was sent back to wait."),
    "drafter_failures": ("dspark_drafter_failures", "Calls of the drafter that failed."),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineUsage(engine))
        self.http_requests = Counter("dspark_http_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self._answers = Counter("dspark_answers", "Answers that have ended.", ["reason"], registry=registry)
        self._prompt_tokens = Counter("dspark_prompt_tokens", "Tokens in answers' prompts.", registry=registry)
        self._tokens = Counter("dspark_generated_tokens", "Tokens that were generated.", registry=registry)
        self._of_stats = {field: Counter(*described, registry=registry) for field, described in _OF_STATS.items()}
        self._first_token = Histogram(
            "dspark_time_to_first_token_seconds",
            "Time to an answer's first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._duration = Histogram(
            "dspark_answer_duration_seconds", "Time to an answer's last token.", buckets=_SECONDS, registry=registry
        )

    def count(self, deltas: list[Delta], before: Stats | None, seconds: float) -> None:
        """Counts one answer's new deltas. `before` is its totals until these, or None if they are its first."""
        last = deltas[-1]
        if before is None:
            self._first_token.observe(seconds)
            self._prompt_tokens.inc(last.prompt_tokens)
        self._tokens.inc(sum(len(delta.token_ids) for delta in deltas))
        for field, counter in self._of_stats.items():
            counter.inc(getattr(last.stats, field) - getattr(before, field, 0))
        if last.finish_reason:
            self._duration.observe(seconds)
            self._answers.labels(last.finish_reason).inc()

    def count_aborted(self, answers: int) -> None:
        self._answers.labels("abort").inc(answers)


class _EngineUsage(Collector):
    """Reads the engine, which waits for its round to end."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        usage = self._engine.usage()
        for key, (name, meaning) in _GAUGES_OF_USAGE.items():
            yield GaugeMetricFamily(name, meaning, usage[key])
        for key, (name, meaning) in _COUNTERS_OF_USAGE.items():
            yield CounterMetricFamily(name, meaning, usage[key])
