"""Prometheus metrics. Several worker processes aggregate theirs through files."""

import os
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from trailvec.serving.served_models import ServedModels

_DURATION_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServerMetrics:
    """Records one worker's metrics. With PROMETHEUS_MULTIPROC_DIR set, it renders those of all workers."""

    def __init__(self) -> None:
        worker_registry = CollectorRegistry()
        self._rendered_registry = worker_registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._rendered_registry = CollectorRegistry()
            MultiProcessCollector(self._rendered_registry)  # type: ignore[no-untyped-call]
        request_counter = Counter(
            "trailvec_requests", "Completed requests.", ("path", "status"), registry=worker_registry
        )
        duration_histogram = Histogram(
            "trailvec_request_seconds",
            "Request duration.",
            ("path",),
            registry=worker_registry,
            buckets=_DURATION_BUCKETS_SECONDS,
        )
        self._impression_counter = Counter(
            "trailvec_impressions", "Written and dropped impressions.", ("status",), registry=worker_registry
        )
        # Caching the labelled metrics avoids a lock and label validation on each request.
        self._get_counter = cache(request_counter.labels)
        self._get_histogram = cache(duration_histogram.labels)
        self._version_gauge = Gauge(
            "trailvec_model_version",
            "The default model's version, or 0 for an unregistered directory.",
            registry=worker_registry,
            multiprocess_mode="mostrecent",
        )
        self._served_version_gauge = Gauge(
            "trailvec_served_version",
            "The version in use of each model, or 0 for an unregistered directory.",
            ("model",),
            registry=worker_registry,
            multiprocess_mode="mostrecent",
        )
        self._problem_gauge = Gauge(
            "trailvec_follow_problem",
            "1 while the registry is down or its model cannot be used.",
            registry=worker_registry,
            multiprocess_mode="mostrecent",
        )
        self._state_gauge = Gauge(
            "trailvec_state_problem",
            "1 while the state store cannot be read.",
            registry=worker_registry,
            multiprocess_mode="mostrecent",
        )

    def record_request(self, path: str, status: int, seconds: float) -> None:
        """Count one completed request.

        Args:
            path: Its route, without any user id.
            status: Its HTTP status.
            seconds: Its duration.
        """
        self._get_counter(path, status).inc()
        self._get_histogram(path).observe(seconds)

    def record_impressions(self, status: str, count: int) -> None:
        """Add count to the impressions whose status is "written" or "dropped"."""
        self._impression_counter.labels(status).inc(count)

    def render_metrics(self, models: ServedModels, is_state_available: bool) -> bytes:
        """Return the metrics in Prometheus's text format.

        Args:
            models: The models in use.
            is_state_available: Whether the last read of the state store succeeded.
        """
        self._version_gauge.set(models.default_version or 0)
        for name, reloader in models.reloaders.items():
            self._served_version_gauge.labels(name).set(reloader.version or 0)
        self._problem_gauge.set(models.find_problem() is not None)
        self._state_gauge.set(not is_state_available)
        return generate_latest(self._rendered_registry)
