"""Made-up records of a chat model that is worth cutting off and asking again.

Its short replies are mostly right. The others run to its own cap, and are wrong.
"""

import random

from experts.core.calls import samples_of

NAME, SAMPLES, OWN_CAP = "chat", 3, 40
SETTINGS = {
    "samples": SAMPLES,
    "max_output_tokens": OWN_CAP,
    "cost": {"per_million_input_tokens": 1e3, "per_million_output_tokens": 1e5},
}


def bill(read, written):
    return read / 1000 + written / 10


def config(**settings):
    experts = {NAME: SETTINGS | settings}
    return {"task": "generate", "metric": "exact_match", "read_input": False, "experts": experts}


def records(count, seed=0):
    rng = random.Random(seed)
    names = [sample.name for sample in samples_of(NAME, SAMPLES)]
    return [
        {"input": f"Question {n}?", "target": "Yes.", "outputs": {s: _reply(rng) for s in names}}
        for n in range(count)
    ]


def _reply(rng):
    text = f"No, {rng.random()}."
    reply = {"text": text, "input_tokens": 35, "output_tokens": rng.randint(6, 14)}
    if rng.random() < 0.4:
        return reply | {"output_tokens": OWN_CAP}
    return reply | {"text": "Yes."} if rng.random() < 0.8 else reply
