"""An application that sorts tickets with a chat model. It knows nothing of foe-service."""

import argparse
import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
from tickets import ticket, topic_of

INSTRUCTION = 'Reply {"topic": …} with billing, delivery, account or fault.'

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tickets", type=int)
texts = [ticket(random.Random()) for _ in range(parser.parse_args().tickets)]
client = openai.OpenAI(api_key="unused")  # its address is in OPENAI_BASE_URL


def sort(text):
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}]
    reply = client.chat.completions.create(model="large", messages=messages)
    return json.loads(reply.choices[0].message.content)["topic"]


with ThreadPoolExecutor(4) as threads:
    right = sum(map(str.__eq__, threads.map(sort, texts), map(topic_of, texts)))
print(f"{right / len(texts):.1%} right")
