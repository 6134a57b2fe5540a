"""The Prometheus metrics that `/metrics` reports. `docs/serving.md` lists their names."""

from collections.abc import Callable

import prometheus_client as prometheus

MEDIA_TYPE = "text/plain; version=0.0.4"

_NAMESPACE = "mercury"
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """One server's metrics. The arguments are called for the gauges' values at each scrape."""

    def __init__(
        self,
        num_running: Callable[[], int],
        num_waiting: Callable[[], int],
        cache_bytes: Callable[[], int],
    ) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self.http_requests = self._counter(
            "http_requests", "Calls that asked for text.", "route", "status"
        )
        self.replies = self._counter("replies", "Replies, by how they ended.", "finish_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens of replies.")
        self.forward_passes = self._counter(
            "forward_passes", "Passes of the engine, each over a whole batch."
        )
        self.first_token_seconds = self._histogram(
            "first_token_seconds", "From joining the queue to the first committed token."
        )
        self.latency_seconds = self._histogram(
            "latency_seconds", "From joining the queue to the end of a reply."
        )
        self._gauge("requests_running", "Requests in the batch.", num_running)
        self._gauge("requests_waiting", "Requests in the queue.", num_waiting)
        self._gauge("cache_bytes", "KV cache that running requests hold.", cache_bytes)

    def render(self) -> bytes:
        """Return the current values in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)

    def _counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, description, labels, _NAMESPACE, registry=self._registry)

    def _histogram(self, name: str, description: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            name,
            description,
            namespace=_NAMESPACE,
            registry=self._registry,
            buckets=_SECONDS_BUCKETS,
        )

    def _gauge(self, name: str, description: str, read: Callable[[], int]) -> None:
        gauge = prometheus.Gauge(name, description, namespace=_NAMESPACE, registry=self._registry)
        gauge.set_function(read)
