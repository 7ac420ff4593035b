import random

import prometheus_client as library

from foe_service.rest.counters import SECONDS, Counter, Seconds


def samples(*metrics):
    every = (s for metric in metrics for family in metric.collect() for s in family.samples)
    return {(s.name, *sorted(s.labels.items())): s.value for s in every if "created" not in s.name}


def test_the_counters_report_what_the_librarys_would():
    rng, ours = random.Random(0), [Counter("n", "", ["a", "b"]), Seconds("s", "", "a")]
    theirs = [
        library.Counter("n", "", ["a", "b"], registry=None),
        library.Histogram("s", "", ["a"], registry=None, buckets=SECONDS),
    ]
    for amount in [0, 99, *SECONDS[:-1], *(10 ** rng.uniform(-4, 2) for _ in range(300))]:
        a, b = rng.choice("xyz"), rng.choice([200, 404])
        ours[0].by[a, b] += amount
        ours[1].observe(a, amount)
        theirs[0].labels(a, b).inc(amount)
        theirs[1].labels(a).observe(amount)
    unused = Counter("u", "", []), library.Counter("u", "", registry=None)
    assert samples(*ours, unused[0]) == samples(*theirs, unused[1])
