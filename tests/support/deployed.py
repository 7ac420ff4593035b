"""What the tests of the files in deploy/ share."""

import socket
from contextlib import ExitStack

from foe_service.cli.demo.run import lay_out
from tests.support.manual import ROOT

DEPLOY = ROOT / "deploy"


def small_demo(folder):
    """The demo's files, with few enough examples to train quickly. Returns an unseen image."""
    image, examples = lay_out(folder), folder / "examples.jsonl"
    examples.write_text("".join(examples.read_text().splitlines(keepends=True)[:150]))
    return image


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in taken]
