"""The server's Prometheus metrics."""

from functools import partial

import prometheus_client as prometheus

from salnet.report.drift import DriftMonitor


class ServerMetrics:
    """The metrics of one application, with the statistics of its `drift` monitor."""

    def __init__(self, drift: DriftMonitor) -> None:
        self._drift, self._registry = drift, prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        counter = partial(prometheus.Counter, namespace="salnet", registry=self._registry)
        gauge = partial(prometheus.Gauge, namespace="salnet", registry=self._registry)
        histogram = partial(prometheus.Histogram, namespace="salnet", registry=self._registry)
        self.verdicts = counter("verdicts", "Scored images.", ["verdict"])
        self.classes = counter("classes", "Images by defect or best class.", ["class_name"])
        self.errors = counter("errors", "Error responses.", ["status"])
        self.latency = histogram("latency_seconds", "Of scored requests, from their headers.")
        self.batch_size = histogram("batch_size", "Images in a batch.", buckets=(1, 2, 4, 8, 16))
        self.queue_length = gauge("queue_length", "Requests in progress, uploads included.")
        self._has_drifted = gauge("drift", "1 if recent images have drifted.", ["statistic"])
        self._medians = gauge("drift_median", "A statistic's median.", ["statistic", "images"])
        for verdict in ("pass", "fail", "invalid"):
            self.verdicts.labels(verdict)

    def format_text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        for name, median, training_median, drifted_count in self._drift.compare_statistics():
            self._has_drifted.labels(name).set(drifted_count > 0)
            self._medians.labels(name, "recent").set(median)
            self._medians.labels(name, "training").set(training_median)
        return prometheus.generate_latest(self._registry)
