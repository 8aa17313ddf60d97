"""Sessions' `stats()` as metrics for `prometheus_client`. They are read at each scrape, so requests pay nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector as BaseCollector

from headrace.dropin.accelerator import alive
from headrace.runtime.route import COUNTS
from headrace.serving.latency import KEYS, ROUTES

_BY_ROUTE = {key: ROUTES[route] for route, key in COUNTS.items()} | {"passed_on": "passed_on"}
_COUNTERS = {
    "requests": "Requests that Headrace took",
    "padded": "Requests that were padded to a bucket",
    "cpu_runs": "Requests with no graph that the CPU answered",
    "merged": "Requests that shared a launch",
    "merged_launches": "Launches that requests shared",
    "refused": "Requests that were refused because the queue was full",
    "builds": "Buckets and lanes built",
    "uploads": "Copies to the device",
    "downloads": "Copies to the host",
    "host_waits": "Waits of the host for the device",
    "allocations": "Blocks taken from the driver",
}
_GAUGES = {
    "building": "Builds under way or queued",
    "buckets": "Buckets that are built",
    "lanes": "Requests that can run at once",
    "device_bytes": "Device memory held",
    "pinned_bytes": "Pinned memory held",
}


class Collector(BaseCollector):
    """Reports every living drop-in session, and the given sessions and pipelines under their names.

    It keeps the mapping itself, so entries that are added or removed later count.
    """

    def __init__(self, sessions: Mapping[str, Any] | None = None) -> None:
        self._sessions = {} if sessions is None else sessions

    def collect(self) -> Iterator[Metric]:
        metrics = {key: Metric(f"headrace_{key}", about, "counter") for key, about in _COUNTERS.items()}
        metrics |= {key: Metric(f"headrace_{key}", about, "gauge") for key, about in _GAUGES.items()}
        runs = Metric("headrace_runs", "Requests by their route, or passed on to ONNX Runtime", "counter")
        latency = Metric("headrace_latency_seconds", "Of the latest requests on each route", "summary")
        for labels, stats in self._read():
            for key, value in stats.items():
                if key in metrics:
                    metrics[key].add_sample(metrics[key].name + "_total" * (key in _COUNTERS), labels, value)
                elif key in _BY_ROUTE:
                    runs.add_sample("headrace_runs_total", labels | {"route": _BY_ROUTE[key]}, value)
                elif key in KEYS and value:
                    route, percent = KEYS[key]
                    more = {"route": route, "quantile": str(percent / 100)}
                    latency.add_sample(latency.name, labels | more, value / 1e6)
        yield from (runs, latency, *metrics.values())

    def _read(self) -> Iterator[tuple[dict[str, str], dict[str, int]]]:
        """A program may load one file twice, so each drop-in session also has a number."""
        for name, session in list(self._sessions.items()):
            yield {"model": name, "session": ""}, session.stats()
        for reference in alive.keyrefs():
            if (accelerator := reference()) is not None and not accelerator.is_dropped:
                yield {"model": accelerator.label, "session": str(accelerator.number)}, accelerator.stats()
