"""Where a request shows that it is easy, one cheap call answers it, live through the chat route."""

import json
import random
import shutil
from contextlib import contextmanager
from functools import partial

import openai
import pytest

import foe_service
from foe_service.bundle.folder import load_bundle
from tests.support import encoders, traffic
from tests.support.provider import providing
from tests.support.servers import serving

pytestmark = pytest.mark.slow

REQUESTS = 100


@contextmanager
def client_of(folder):
    with (
        serving("serve", folder / "bundle", "-c", folder / "foe.yaml", "--no-steer") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client,
    ):
        yield client


def train(folder, url, tell, free_text=False, **settings):
    config = traffic.write_config(folder, url, free_text, **settings)
    records = traffic.write_records(folder, tell, free_text, 1000)
    return foe_service.train(records, folder / "bundle", config)


def routes(client, provider, tell, easy, free_text=False, **policy):
    provider.does(traffic.responder(easy, free_text))
    rng, ask = random.Random(1), partial(client.chat.completions.create, extra_body={"foe": policy})
    asked = [ask(model="foe", **tell(rng, easy)).foe["queried"] for _ in range(REQUESTS)]
    assert len(provider.bodies) == sum(map(len, asked))
    return asked


@pytest.mark.parametrize(
    ("tell", "free_text"),
    [
        (traffic.by_words, False),
        pytest.param(traffic.by_words_after_a_long_prompt, True, marks=pytest.mark.slow),
        pytest.param(traffic.by_length, True, marks=pytest.mark.slow),
        pytest.param(traffic.by_tools, False, marks=pytest.mark.slow),
    ],
)
def test_nine_in_ten_easy_requests_make_one_cheap_call(tmp_path, tell, free_text):
    with providing() as provider:
        train(tmp_path, provider.url, tell, free_text)
        with client_of(tmp_path) as client:
            easy, hard = (routes(client, provider, tell, e, free_text) for e in (True, False))
    assert easy.count(["small"]) >= 0.9 * REQUESTS
    assert sum("large" in asked for asked in hard) >= 0.7 * REQUESTS


@pytest.fixture(scope="module")
def by_meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meaning")
    encoders.write_encoder(folder / "encoder")
    with providing() as provider:
        train(folder, provider.url, encoders.by_meaning, encoder="encoder")
        yield folder, provider


def test_an_encoder_tells_what_hashed_words_cannot(by_meaning):
    folder, provider = by_meaning
    with client_of(folder) as client:
        # The default itself may land on a point that has a few easy requests confirmed.
        budget = 0.9 * load_bundle(folder / "bundle").operating_points.curve.default.cost
        easy = routes(client, provider, encoders.by_meaning, easy=True, budget=budget)
    assert easy.count(["small"]) >= 0.9 * REQUESTS
    assert "encoder" not in json.dumps(list(load_bundle(folder / "bundle").settings.values()))


def test_a_bundle_refuses_to_read_with_another_encoder_or_with_none(by_meaning, tmp_path):
    shutil.copytree(by_meaning[0], tmp_path, dirs_exist_ok=True)
    encoders.write_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(foe_service.InputError, match="not the model that the bundle was trained"):
        foe_service.load(tmp_path / "bundle", tmp_path / "foe.yaml")
    with pytest.raises(foe_service.InputError, match="no config names an `encoder`"):
        foe_service.load(tmp_path / "bundle", traffic.write_config(tmp_path, "http://x", False))


def test_an_encoder_that_adds_nothing_is_not_needed_to_serve(tmp_path, caplog):
    encoders.write_encoder(tmp_path / "encoder")
    train(tmp_path, "http://127.0.0.1:1/v1", traffic.by_words, encoder="encoder")
    assert "`encoder` did not help" in caplog.text
    shutil.rmtree(tmp_path / "encoder")
    model = foe_service.load(tmp_path / "bundle", tmp_path / "foe.yaml")
    evaluation = model.evaluate(tmp_path / "records.jsonl")
    assert evaluation.policy.cost < evaluation.experts["large"].cost
