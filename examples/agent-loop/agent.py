"""A made-up coding agent: it runs tool loops, and prints what the provider billed for them.

A seed fixes each job's tool results and pauses, so the same jobs can be run in several ways.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

SYSTEM = "You are a careful programmer. Open one file at a time, and keep to the rules. " * 80
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "open_file", "parameters": PATH}}]
WORDS = ["def", "return", "value", "rows", "for", "in", "if", "self", "name", "total", "import"]
RESULT_WORDS = {"short": 60, "long": 1500}  # on average
STEP_S, PAUSE_S, PAUSES = 0.1, 3.5, 0.05  # now and then, the user is away until the caches expire
AT_ONCE = 8


def run_job(client, seed, turns):
    """Return how many steps the job took, and on how many the model opened the right file."""
    rng, is_hard, right = random.Random(seed), False, 0
    wanted = f"module_{rng.randrange(1000)}.py"
    task = {"role": "user", "content": f"Job {seed}: mend the tests. Start with {wanted}"}
    messages = [{"role": "system", "content": SYSTEM}, task]
    for _ in range(steps := rng.randint(4, 20)):
        body = {"model": "large", "messages": messages, "tools": TOOLS}
        reply = client.post("/chat/completions", json=body).raise_for_status().json()
        message = reply["choices"][0]["message"]
        (call,) = message["tool_calls"]
        right += json.loads(call["function"]["arguments"])["path"] == wanted

        time.sleep(PAUSE_S if rng.random() < PAUSES else STEP_S)
        is_hard = rng.random() < (0.5 if is_hard else 0.15)  # trouble comes in runs
        wanted = f"module_{rng.randrange(1000)}.py"
        code = " ".join(rng.choices(WORDS, k=int(RESULT_WORDS[turns] * rng.uniform(0.5, 1.5))))
        ending = "Traceback: an assertion failed in" if is_hard else "All checks passed. Next is"
        result = {"tool_call_id": call["id"], "content": f"{code}\n{ending} {wanted}"}
        messages += [message, {"role": "tool"} | result]
    return steps, right


def run(url, provider, seeds, turns):
    """Return the number of requests, the share of right steps, and the provider's bill."""
    with httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor(AT_ONCE) as threads:
        before = sum(client.get(f"{provider}/bill").json().values())
        jobs = list(threads.map(lambda seed: run_job(client, seed, turns), seeds))
        time.sleep(PAUSE_S)  # for audits to end, and caches to expire
        bill = sum(client.get(f"{provider}/bill").json().values()) - before
    steps, right = map(sum, zip(*jobs, strict=True))
    return {"requests": steps, "right": right / steps, "bill": bill}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--provider", default="http://127.0.0.1:8080")
    parser.add_argument("--jobs", type=int, nargs=2, default=[0, 80], metavar=("FROM", "TO"))
    parser.add_argument("--turns", choices=RESULT_WORDS, default="long")
    args = parser.parse_args()
    print(json.dumps(run(args.url, args.provider, range(*args.jobs), args.turns)))
