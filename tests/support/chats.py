"""A project with no bundle, whose one expert is a chat model."""

import yaml

from tests.support.gateways import gateway
from tests.support.servers import serving
from tests.support.strict_providers import KINDS

# So that a token of input costs 0.001, and one of output 0.01.
PRICE = {"per_million_input_tokens": 1000, "per_million_output_tokens": 10_000}


def write_chat_config(folder, provider, api="chat", top=(), **settings):
    """The expert's model is named after its API. `top` has settings of the whole config."""
    expert = KINDS[api] | {"url": provider.url, "model": api, "cost": PRICE} | settings
    config = {"task": "generate", "reference": "only", "experts": {"only": expert}} | dict(top)
    path = folder / "foe.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def chat_gateway(folder, *arguments, **settings):
    """Open that project in this process. Its store is `foe.db` in the folder."""
    config = write_chat_config(folder, *arguments, **settings)
    return gateway(config=config, store=str(folder / "foe.db"))


def chat_server(folder, *arguments, **settings):
    """Serve that project from a process of its own."""
    return serving("serve", "-c", write_chat_config(folder, *arguments, **settings), cwd=folder)
