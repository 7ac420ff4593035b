"""An agent, a classifier and a project on day zero, behind two processes and one limit."""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import foe_service
from tests.support import agents
from tests.support.gateways import rows_in, spend_in
from tests.support.routes import SECRETS, project_in, write_gateway
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

LIMIT = 600


@pytest.fixture(scope="module")
def gateway_file(tmp_path_factory, project, provider):
    folder = tmp_path_factory.mktemp("routes")
    (folder / "coder").mkdir()
    config, records = agents.write_project(folder / "coder", provider.url)
    foe_service.train(records, folder / "coder/bundle", config, fuser="vote")
    routes = {
        "coder": {"config": "coder/foe.yaml", "bundle": "coder/bundle"},
        "tickets": project_in(folder / "tickets", project.bundle),
        "new": project_in(folder / "new"),
    }
    keys = {"search": {"key_env": "SEARCH"}, "mail": {"key_env": "MAIL"}}
    return write_gateway(folder, routes, keys=keys, limit={"amount": LIMIT})


def test_the_overall_limit_holds_and_the_bill_is_the_providers(gateway_file, store, provider):
    provider.does((models := agents.CachingModels()).respond)
    flags = "-c", gateway_file, "--store", store, "--processes", 2, "--audit", 0.3

    def converse(seed):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="s") as client:
            for chat in agents.turns(seed):
                client.chat.completions.create(model="coder", messages=chat)

    def classify(seed):
        with foe_service.Client(url, "m", model=["new", "tickets"][seed % 2]) as client:
            client.predict(f"ticket {seed}")

    def work(seed):
        try:
            (classify if seed % 5 else converse)(seed)
        except (openai.RateLimitError, httpx.HTTPStatusError) as error:
            return str(error)

    def read(path):
        return httpx.get(f"{url}/v1/{path}", headers={"Authorization": "Bearer boss"}).json()

    with (
        Server("serve", *flags, env=os.environ | SECRETS) as server,
        ThreadPoolExecutor(32) as threads,
    ):
        url = server.url
        eventually(lambda: sum("Serving on" in line for line in server.log) == 2)
        refusals = list(filter(None, threads.map(work, range(400))))
        eventually(lambda: not spend_in(store).reserved)
        seen = {(read("routes")["recent"]["spend"], read("experts")["spend"]) for _ in range(10)}
    spend = spend_in(store)
    assert refusals
    assert all("overall limit" in refusal for refusal in refusals)
    assert 0.95 * LIMIT < spend.total <= LIMIT
    assert list(seen) == [pytest.approx((spend.total, spend.total - spend.audits - spend.probes))]
    assert spend.routes["coder"] == pytest.approx(sum(models.bill.values()))
    assert {row["route"] for row in rows_in(store) if row["audited"]} == spend.routes.keys()
    assert len(spend.routes) == 3
