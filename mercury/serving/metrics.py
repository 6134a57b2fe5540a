"""What `/metrics` reports. `docs/serving.md` lists the names."""

from typing import TYPE_CHECKING

import prometheus_client as prometheus

if TYPE_CHECKING:
    from mercury.serving.async_engine import Runner

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300


class Metrics:
    def __init__(self, runner: "Runner") -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "mercury", registry=registry)

        def seconds(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                name, meaning, (), "mercury", registry=registry, buckets=_SECONDS
            )

        self.calls = counter("http_requests", "Calls that asked for text.", "route", "status")
        self._replies = counter("replies", "Replies, by how they ended.", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.reply_tokens = counter("completion_tokens", "Tokens of replies.")
        self.passes = counter("forward_passes", "Passes of the engine, each over a whole batch.")
        self.first_token = seconds("first_token_seconds", "From the queue to a final token.")
        self.latency = seconds("latency_seconds", "From the queue to the end of a reply.")
        gauges = {
            "requests_running": ("Requests that hold a slot.", lambda: runner.running),
            "requests_waiting": ("Requests in the queue.", lambda: runner.waiting),
            "cache_bytes": ("KV cache that running requests hold.", lambda: runner.cache_bytes),
        }
        for name, (meaning, value) in gauges.items():
            prometheus.Gauge(name, meaning, (), "mercury", registry=registry).set_function(value)

    def ended(self, finish_reason: str) -> None:
        self._replies.labels(finish_reason).inc()

    def page(self) -> tuple[bytes, str]:
        """With its media type."""
        return prometheus.generate_latest(self._registry), "text/plain; version=0.0.4"
