"""What `/metrics` reports."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import accumulate

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from gateway.history.recorder import Recorder
from gateway.rpc.call import Call
from gateway.rpc.observer import CallObserver
from gateway.sessions.live import LiveSession
from sandbox.server.core.runtime import Runtime

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, float("inf"))


class _Tally:
    """One method's ended calls."""

    def __init__(self) -> None:
        self.by_code: defaultdict[int, int] = defaultdict(int)
        self.by_bound = [0] * len(_BOUNDS)
        self.seconds = 0.0


class Metrics(Collector, CallObserver):
    """The gateway's metrics. Calls are counted in plain dicts, as the library's locks are slow."""

    def __init__(
        self, sessions: Collection[LiveSession], runtime: Runtime, recorder: Recorder | None
    ) -> None:
        self._recorder = recorder
        self._sessions = sessions
        self._runtime = runtime
        self._methods: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._registry = registry = prometheus_client.CollectorRegistry()
        self.sessions_opened = prometheus_client.Counter(
            "towline_sessions_opened", "Sessions opened.", registry=registry
        )
        self.rejections = prometheus_client.Counter(
            "towline_rejections", "Requests refused, by HTTP status.", ["status"], registry=registry
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def call_ended(self, call: Call) -> None:
        tally = self._methods[call.tool.name if call.tool else "unknown"]
        seconds = call.ended_at - call.began_at
        tally.by_code[call.code] += 1
        tally.by_bound[bisect_left(_BOUNDS, seconds)] += 1
        tally.seconds += seconds

    def render(self) -> str:
        return prometheus_client.generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        sessions = self._sessions
        away = sum(1 for live in sessions if live.resumable and not live.resumable.socket)
        for name, meaning, value in (
            ("sessions", "Live sessions.", len(sessions)),
            ("sessions_lingering", "Sessions waiting to be resumed.", away),
            ("calls_in_flight", "Running calls.", sum(len(live.calls) for live in sessions)),
            ("boxes", "Sessions with a box.", sum(live.session.box.started for live in sessions)),
            ("spare_boxes", "Never-used boxes that are ready.", len(self._runtime.boxes.spares)),
        ):
            yield GaugeMetricFamily(f"towline_{name}", meaning, value)

        if self._recorder:
            meaning = "Calls that are missing from recordings."
            yield CounterMetricFamily(
                "towline_unrecorded_calls", meaning, self._recorder.missed.total()
            )

        available = GaugeMetricFamily("towline_available", "1 if usable.", labels=["resource"])
        for readiness in self._runtime.warming:
            usable = readiness.settled.is_set() and not readiness.problem
            available.add_metric([readiness.name], usable)
        yield available

        calls = CounterMetricFamily(
            "towline_calls", "Calls ended, by error code or 0.", labels=["method", "code"]
        )
        for method, tally in self._methods.items():
            for code, count in tally.by_code.items():
                calls.add_metric([method, str(code)], count)
        yield calls

        times = HistogramMetricFamily("towline_call_seconds", "Calls' times.", labels=["method"])
        bounds = [*map(str, _BOUNDS[:-1]), "+Inf"]
        for method, tally in self._methods.items():
            buckets = list(zip(bounds, accumulate(tally.by_bound), strict=True))
            times.add_metric([method], buckets, tally.seconds)
        yield times
