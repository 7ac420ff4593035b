"""Made-up conversations, and two models whose provider caches prefixes and keeps a bill.

A turn is hard if its last message says "tricky". `small` is then wrong, and else it is right.
"""

import json
import random
from collections import Counter

from tests.support import crowd
from tests.support.provider import completion
from tests.support.traffic import prose, says

INPUT_PRICES = {"small": 100, "large": 3000}  # for a million tokens; cached ones cost a tenth
WRITTEN = 5  # tokens


class CachingModels:
    def __init__(self):
        self.bill, self._cached = Counter(), set()

    def output(self, name, messages):
        prefixes = [json.dumps([name, *messages[: n + 1]]) for n in range(len(messages))]
        read = len(prefixes[-1]) // 4
        cached = max((len(each) // 4 for each in prefixes if each in self._cached), default=0)
        self._cached.update(prefixes)
        self.bill[name] += INPUT_PRICES[name] * (read - 0.9 * cached + 5 * WRITTEN) / 1e6
        is_wrong = name == "small" and "tricky" in messages[-1]["content"]
        usage = {"input_tokens": read, "output_tokens": WRITTEN, "cached_input_tokens": cached}
        return {"text": "wrong" if is_wrong else "right"} | usage

    def respond(self, body):
        output = self.output(body["model"], body["messages"])
        reply = completion(output["text"], (output["input_tokens"], WRITTEN))
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": output["cached_input_tokens"]}
        return reply


def turns(seed):
    """Each turn of one conversation, with all its messages so far."""
    rng, messages = random.Random(seed), []
    for _ in range(rng.randint(4, 10)):
        mood = "tricky" if rng.random() < 0.3 else "plain"
        messages.append(says("user", f"{mood} {prose(rng, 100, 200)} {mood}"))
        yield list(messages)
        messages.append(says("assistant", "right"))


def records(seeds):
    models = CachingModels()
    return [
        {"input": chat, "target": "right"}
        | {"outputs": {name: models.output(name, chat) for name in INPUT_PRICES}}
        for seed in seeds
        for chat in turns(seed)
    ]


def write_project(folder, url):
    experts = {
        name: {"kind": "openai", "url": url, "model": name, "max_output_tokens": 20}
        | {"cost": _price(price)}
        for name, price in INPUT_PRICES.items()
    }
    config = {"task": "generate", "metric": "exact_match", "reference": "large"}
    (folder / "foe.yaml").write_text(json.dumps(config | {"experts": experts}))
    return folder / "foe.yaml", crowd.write_lines(folder / "records.jsonl", records(range(60)))


def _price(for_input):
    return {
        "per_million_input_tokens": for_input,
        "per_million_cached_input_tokens": for_input / 10,
        "per_million_output_tokens": 5 * for_input,
    }
