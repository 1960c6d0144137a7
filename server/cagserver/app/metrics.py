"""Prometheus metrics. Labels are bounded: none is a client's text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from cagserver.activity import BUCKETS, COUNTS, Durations
from cagserver.app.problems import Severity
from cagserver.app.service import Service
from cagserver.app.status import TenantStatus, describe

Samples = Iterable[tuple[Sequence[object], float]]

_TENANT_GAUGES: dict[str, tuple[str, Callable[[TenantStatus], float]]] = {
    "running_requests": ("Answers being generated.", lambda tenant: tenant.running),
    "queued_requests": ("Answers waiting their turn.", lambda tenant: tenant.waiting),
    "corpus_tokens": ("The corpus's size.", lambda tenant: tenant.tokens),
    "corpus_served": ("0 while requests get 503.", lambda tenant: bool(tenant.corpus)),
}


def exposition(service: Service) -> bytes:
    return generate_latest(_Collector(service))


@dataclass(frozen=True)
class _Collector:
    service: Service

    def collect(self) -> Iterator[Metric]:
        activity, status = self.service.activity, describe(self.service)
        tenants = status.tenants
        yield from PROCESS_COLLECTOR.collect()
        yield _histogram("first_token", "its first text", activity.to_first_token)
        yield _histogram("request", "the end of its answer", activity.to_the_end)
        yield _gauge("ready", "1 while /readyz gives 200.", "", [((), status.ready)])
        yield _counter("requests", "Answers given.", "tenant cache mode", activity.requests.items())
        yield _counter(
            "unanswered",
            "Requests refused or cut short.",
            "tenant status",
            [(labels, count) for labels, count in activity.refusals.items() if labels[0]],
        )
        yield _counter("verdicts", "Answers given.", "tenant verdict", activity.verdicts.items())
        by_key = activity.by_key.items()
        yield _counter("key_requests", "Requests, by key's name.", "tenant key status", by_key)
        for count, meaning in COUNTS.items():
            yield _counter(count, meaning, "tenant", [([t.name], t.counts[count]) for t in tenants])
        for name, (meaning, value_of) in _TENANT_GAUGES.items():
            yield _gauge(name, meaning, "tenant", [([t.name], value_of(t)) for t in tenants])
        warmth = [([t.name], t.warm_share) for t in tenants if t.warm_share is not None]
        yield _gauge("warm_share", "How much of a resident corpus is warm.", "tenant", warmth)
        colds = [([t.name, cause], n) for t in tenants for cause, n in t.cold_starts.items()]
        yield _counter("cold_starts", "Prefills of the present corpus.", "tenant cause", colds)
        files = [([t.name, state], n) for t in tenants for state, n in t.files.items()]
        yield _gauge("files", "Files, by what became of them.", "tenant status", files)
        severities = [problem.severity for problem in status.problems]
        problems = [([each], severities.count(each)) for each in get_args(Severity)]
        yield _gauge("problems", "Those that `cag status` lists.", "severity", problems)
        if (engine := status.engine) and (store := status.store):
            yield _gauge("engine_up", "1 while the engine runs.", "", [((), not engine.fault)])
            yield _gauge("kv_capacity_tokens", "KV memory.", "", [((), engine.kv_capacity)])
            yield _gauge(
                "kv_resident_tokens", "KV held by corpora.", "", [((), engine.kv_resident)]
            )
            yield _gauge("store_up", "1 while the answer store works.", "", [((), not store.fault)])
            yield _counter("store_errors", "Failed calls to the store.", "", [((), store.errors)])


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"cag_{name}", meaning, labels=labels.split()), samples)


def _counter(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"cag_{name}", meaning, labels=labels.split()), samples)


def _histogram(name: str, until: str, samples: Mapping[tuple[str, str], Durations]) -> Metric:
    family = HistogramMetricFamily(
        f"cag_{name}_seconds", f"From a request's arrival to {until}.", labels=["tenant", "cache"]
    )
    for labels, durations in samples.items():
        buckets = zip(map(floatToGoString, BUCKETS), accumulate(durations.counts), strict=True)
        family.add_metric(labels, list(buckets), durations.total)
    return family


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], float(value))
    return family
