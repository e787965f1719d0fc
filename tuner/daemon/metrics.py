"""The daemon's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logs.tallies import totals
from tuner.daemon.service import Service


class _Figures(Collector):
    def __init__(self, service: Service) -> None:
        self.service = service

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("gfxtune_jobs", "Jobs in the log.", labels=["state"])
        for state, count in self.service.queue.counts().items():
            jobs.add_metric([state], count)
        trials = CounterMetricFamily("gfxtune_trials", "Trials in the log.", labels=["outcome"])
        for cause, count in self.service.log.rows(totals()):
            trials.add_metric([cause or "ok"], count)
        busy = GaugeMetricFamily("gfxtune_gpu_busy", "1 while it has a job.", labels=["device"])
        for device in map(str, self.service.devices):
            busy.add_metric([device], device in self.service.scheduler.busy)
        yield from (jobs, trials, busy)


def exposition(service: Service) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Figures(service))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
