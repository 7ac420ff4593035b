"""A simulated chat model that names a ticket's topic, in JSON."""

import argparse
import json

import uvicorn
from fastapi import FastAPI
from tickets import topic_of

app = FastAPI()


@app.post("/v1/chat/completions")
async def complete(body: dict):
    reply = json.dumps({"topic": topic_of(body["messages"][-1]["content"])})
    message = {"role": "assistant", "content": reply}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": len(json.dumps(body["messages"])) // 4, "completion_tokens": 6}
    return {"object": "chat.completion", "model": "large", "choices": [choice], "usage": usage}


@app.get("/readyz")
async def readyz():
    pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    uvicorn.run(app, port=parser.parse_args().port, log_level="warning")
