"""What the tests of the files in deploy/ share."""

import socket
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from foe_service.cli.demo.run import lay_out
from foe_service.store.address import Address
from foe_service.store.database import Store
from foe_service.store.events import Alarm, add_readings, raised_alarms
from frugal.alarms import Reading
from tests.support.manual import ROOT

DEPLOY = ROOT / "deploy"


def small_demo(folder):
    """The demo's files, with few enough examples to train quickly. Returns an unseen image."""
    image, examples = lay_out(folder), folder / "examples.jsonl"
    examples.write_text("".join(examples.read_text().splitlines(keepends=True)[:150]))
    return image


def raise_alarm(store, expert, route="foe"):
    """As the audits of another gateway on the store would."""
    alarm = Alarm("expert", expert)
    with Store.open(Address.of(store)) as opened, opened.writing() as connection:
        for _ in range(20):
            add_readings(connection, route, {alarm: Reading(value=0, expected=0.9)})
        assert alarm in raised_alarms(connection, route)


def samples_in(reply):
    """Of a reply from /metrics."""
    families = text_string_to_metric_families(reply.raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in taken]
