"""A simulated provider of two chat models, with prefix caches that expire and a bill of its own.

Its clock runs a hundred times too fast: a cache lasts 3 s, where real ones last five minutes.
"""

import argparse
import hashlib
import json
import random
import re
import time

import uvicorn
from fastapi import FastAPI, Request

# Dollars for a million tokens: input, cached input, input written to the cache, and output.
PRICES = {"small": (0.25, 0.025, 0.3125, 1.25), "large": (3, 0.3, 3.75, 15)}
RIGHT = {"small": {"easy": 0.998, "hard": 0.3}, "large": {"easy": 1, "hard": 1}}
CACHE_TTL_S = 3
CACHE_BLOCK, LEAST_CACHED = 128, 1024  # tokens
CHARACTERS_PER_TOKEN = 3.7

app = FastAPI()
expiry = {}  # by the digest of a model and a prefix
billed = dict.fromkeys(PRICES, 0.0)


def read(model, pieces):
    """Return the tokens of a prompt and how many were cached, and cache all its prefixes."""
    now, prefix, tokens, cached = time.monotonic(), hashlib.sha256(model.encode()), 0, 0
    for piece in map(json.dumps, pieces):
        prefix.update(piece.encode())
        tokens += round(len(piece) / CHARACTERS_PER_TOKEN)
        if expiry.get(prefix.digest(), 0) > now and tokens >= LEAST_CACHED:
            cached = tokens // CACHE_BLOCK * CACHE_BLOCK
        expiry[prefix.digest()] = now + CACHE_TTL_S
    return tokens, cached


def next_step(model, last):
    """Return the file to open next. The last message names it, but a traceback may mislead."""
    rng = random.Random(model + last)
    is_right = rng.random() < RIGHT[model]["hard" if "Traceback" in last else "easy"]
    return re.findall(r"\w+\.py", last)[-1] if is_right else f"other_{rng.randrange(100)}.py"


@app.post("/v1/chat/completions")
async def complete(request: Request):
    body = await request.json()
    model, messages = body["model"], body["messages"]
    tokens, cached = read(model, [body.get("tools"), *messages])
    stored, written = tokens - cached, random.Random(tokens).randint(40, 160)
    _, for_cached, for_stored, for_output = PRICES[model]
    billed[model] += (cached * for_cached + stored * for_stored + written * for_output) / 1e6

    arguments = json.dumps({"path": next_step(model, messages[-1]["content"])})
    call = {"id": f"call_{len(messages)}", "type": "function"}
    call["function"] = {"name": "open_file", "arguments": arguments}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    usage = {"prompt_tokens": tokens, "completion_tokens": written}
    usage["prompt_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": stored}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return {"object": "chat.completion", "model": model, "choices": [choice], "usage": usage}


@app.get("/bill")
async def bill():
    return billed


@app.get("/readyz")
async def readyz():
    pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    uvicorn.run(app, port=parser.parse_args().port, log_level="warning")
