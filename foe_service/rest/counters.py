"""Prometheus counters and histograms for one event loop.

A request counts about a dozen things. The library's own classes take a lock for each, and would
cost it as much as planning does.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, float("inf"))


class Counter:
    """`by` has a total for each tuple of labels."""

    def __init__(self, name: str, meaning: str, labels: Sequence[str]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.by: dict[tuple[object, ...], float] = defaultdict(float, {} if labels else {(): 0})

    @property
    def total(self) -> float:
        return sum(self.by.values(), 0.0)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, total in self.by.items():
            family.add_metric(list(map(str, labels)), total)
        yield family


class Seconds:
    """A histogram of durations, with one label."""

    def __init__(self, name: str, meaning: str, label: str) -> None:
        self._name, self._meaning, self._label = name, meaning, label
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(SECONDS))
        self._sums: dict[str, float] = defaultdict(float)

    def observe(self, label: str, seconds: float) -> None:
        self._counts[label][bisect_left(SECONDS, seconds)] += 1
        self._sums[label] += seconds

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=[self._label])
        for label, counts in self._counts.items():
            buckets = zip(map(floatToGoString, SECONDS), accumulate(counts), strict=True)
            family.add_metric([label], list(buckets), self._sums[label])
        yield family
