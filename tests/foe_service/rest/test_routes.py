"""Several routes behind one gateway."""

import json
import sys

import pytest

import foe_service
from foe_service.core.errors import InputError
from foe_service.rest import served
from tests.support import crowd
from tests.support.deployed import samples_in
from tests.support.gateways import ask, gateway, rows_in, spend_in
from tests.support.routes import project_in, write_gateway
from tests.support.servers import eventually


@pytest.fixture
def routes(tmp_path, project):
    return {
        "tickets": project_in(tmp_path / "tickets", project.bundle, "aliases: [maker/big-1]\n"),
        "new": project_in(tmp_path / "new"),
    }


@pytest.fixture
def serve(tmp_path):
    def serve(routes, store=str(tmp_path / "foe.db"), **more):
        return gateway(config=write_gateway(tmp_path, routes, **more), store=store)

    return serve


def troubles(client):
    return {t["route"]: t for t in client.get("/v1/routes").json()["troubles"]}


def test_model_names_a_route_an_alias_or_one_expert_and_each_has_its_bill(
    serve, routes, store, foe
):
    with serve(routes, store) as client:
        for model in "tickets", "maker/big-1":
            assert ask(client, "a", model=model, all=True).json()["queried"] == list(crowd.PRICES)
        assert ask(client, "a", model="new").json()["queried"] == ["dear"]
        for model in "tickets/reds", "new/reds":
            assert ask(client, "a", model=model, all=True).json()["queried"] == ["reds"]
        chat = {"model": "new/cheap", "messages": [{"role": "user", "content": "a"}]}
        assert client.post("/v1/chat/completions", json=chat).json()["foe"]["cost"] == 0.1
        assert "name one: 'tickets', 'new'" in ask(client, "a").json()["detail"]
        for model in "old", "old/dear", "new/nobody", "new/", "foe":
            assert ask(client, "a", model=model).json()["code"] == "model_not_found"
        listed = [model["id"] for model in client.get("/v1/models").json()["data"]]
        assert listed == ["tickets", "new", "maker/big-1"]
        spend = [s for s in samples_in(client.get("/metrics")) if s.name == "foe_spend_total"]
        assert sum(s.value for s in spend if s.labels["model"] == "new") == pytest.approx(6.1)
    whole = json.loads(foe("spend", "--store", store, "--json").stdout)
    assert (whole["routes"], whole["total"]) == ({"tickets": 13.6, "new": 6.1}, 19.7)
    assert (
        json.loads(foe("spend", "--store", store, "--route", "new", "--json").stdout)["total"]
        == 6.1
    )
    assert "it has new, tickets" in foe("spend", "--store", store, "--route", "old").stderr


def test_routes_come_change_and_go_and_a_broken_one_leaves_the_others_alone(
    serve, routes, tmp_path
):
    config = tmp_path / "new/foe.yaml"
    config.write_text((sound := config.read_text()) + "lables: [a]\n")
    with serve(routes) as client:
        refused = ask(client, "a", model="new")
        assert (refused.status_code, str(tmp_path) in refused.text) == (503, False)
        assert "did you mean 'labels'" in troubles(client)["new"]["detail"]
        assert client.get("/readyz").is_success
        config.write_text(sound)
        eventually(lambda: ask(client, "a", model="new").is_success)

        routes["third"] = routes.pop("new")
        routes["tickets"] = routes["tickets"] | {"bundle": "absent"}
        write_gateway(tmp_path, routes)
        eventually(lambda: ask(client, "a", model="third").is_success and troubles(client))
        assert ask(client, "a", model="new").status_code == 404
        assert ask(client, "a", model="tickets").json()["bundle"]  # the last good one

        del routes["tickets"]["bundle"]
        write_gateway(tmp_path, routes)
        eventually(lambda: ask(client, "a", model="tickets").json()["bundle"] is None)
        assert eventually(lambda: not troubles(client))

        (tmp_path / "gateway.yaml").write_text("routes: [")
        assert "not valid YAML" in eventually(lambda: troubles(client))[None]["detail"]
        assert ask(client, "a", model="third").is_success


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("aliases: [maker/big-1]", "is a name of the route tickets"),
        ("aliases: [tickets]", "is a name of the route tickets"),
        ("currency: EUR", "that of tickets is in USD"),
        ("keys: {a: {key_env: A}}", "`keys` holds for all routes"),
        ("limit: {amount: 5}", "`limit` holds for all routes"),
        ("policy: {max_cost: 1}", "policy: `max_cost` is 1, which affords no expert"),
    ],
)
def test_a_route_that_contradicts_the_gateway_is_refused(serve, routes, tmp_path, more, words):
    project_in(tmp_path / "tickets", more="aliases: [maker/big-1]\ncurrency: USD")
    project_in(tmp_path / "new", more=more)
    with serve(routes) as client:
        assert words in troubles(client)["new"]["detail"]
        assert ask(client, "a", model="maker/big-1").json()["bundle"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("routes:", "should map names to projects"),
        ("routes: {a/b: {config: x}}", "a route's name is"),
        ("routes: {a: x.yaml}", "should have the form"),
        ("routes: {a: {bundle: x}}", "needs a `config`"),
        ("routes: {a: {config: x, bundel: y}}", "did you mean 'bundle'"),
        ("routes: {a: {config: x}}\nlimits: 5", "gateway.yaml:2: unknown key 'limits'"),
        ("routes: {a: {config: x}}\nlimit: 5", "{amount: 500, period: month}"),
        ("routes: {a: {config: absent.yaml}}", "absent.yaml: No such file"),
    ],
)
def test_a_bad_gateway_file_names_its_fault(foe, tmp_path, text, words):
    (path := tmp_path / "gateway.yaml").write_text(text)
    ran = foe("serve", "-c", path, "--store", tmp_path / "foe.db", "--port", 0)
    assert (ran.status, words in ran.stderr) == (2, True)


def test_a_new_route_takes_no_alias_and_an_alias_that_moves_is_taken_up(
    serve, routes, tmp_path, monkeypatch
):
    monkeypatch.setattr(served, "RETRY_EVERY_S", 0.1)
    project_in(tmp_path / "tickets", more="aliases: [big]")
    with serve(routes) as client:
        write_gateway(tmp_path, routes | {"big": routes["new"]})
        assert (
            "is an alias of the route tickets"
            in eventually(lambda: troubles(client))[None]["detail"]
        )
        assert ask(client, "a", model="big").json()["bundle"]
        project_in(tmp_path / "new", more="aliases: [big]")
        eventually(lambda: "new" in troubles(client))
        project_in(tmp_path / "tickets")
        eventually(lambda: ask(client, "a", model="big").json().get("queried") == ["dear"])


def test_a_change_that_is_refused_starts_no_audits(serve, routes, tmp_path):
    with serve(routes) as client:
        write_gateway(tmp_path, routes | {"new": routes["new"] | {"audit": 1, "bundle": "absent"}})
        eventually(lambda: troubles(client))
        ask(client, "a", model="new")
    assert [row["audited"] for row in rows_in(tmp_path / "foe.db")] == [False]


def test_projects_with_files_of_the_same_name_each_import_their_own(serve, tmp_path):
    for name in "red", "blue":
        (folder := tmp_path / name).mkdir()
        (folder / "colour_of_route.py").write_text(f"COLOUR = {name!r}")
        code = "from colour_of_route import COLOUR\ndef say(items): return [COLOUR] * len(items)"
        (folder / "models_of_route.py").write_text(code)
        expert = {"kind": "python", "call": "models_of_route:say"}
        config = {"task": "classify", "labels": crowd.LABELS, "reference": "it"}
        (folder / "foe.yaml").write_text(json.dumps(config | {"experts": {"it": expert}}))
    with serve({name: {"config": f"{name}/foe.yaml"} for name in ("red", "blue")}) as client:
        assert [ask(client, "a", model=m).json()["output"] for m in ("red", "blue")] == [
            "red",
            "blue",
        ]


def test_the_overall_limit_counts_every_route_and_the_audits(serve, routes, store):
    routes["new"]["audit"] = 1
    with serve(routes, store, limit={"amount": 12}) as client:
        assert ask(client, "a", model="new").is_success
        eventually(lambda: spend_in(store).audits)
        assert ask(client, "a", model="tickets/dear").is_success
        refused = ask(client, "a", model="new").json()
        assert (refused["status"], "12" in refused["detail"]) == (429, False)
        assert "0.7 of 12 is left" in troubles(client)[None]["detail"]
        overall = client.get("/v1/keys").json()["overall"]
    assert (spend_in(store).total, spend_in(store).reserved) == (11.3, {})
    assert (overall["spent"], overall["left"]) == (11.3, 0.7)


def test_a_configs_policy_is_that_of_requests_with_no_aim_of_their_own(
    serve, routes, tmp_path, project
):
    project_in(tmp_path / "tickets", more="policy: {budget: 0.1, deadline_ms: 60000}")
    with serve(routes) as client:
        for policy in {}, {"max_cost": 50}, {"all": True}, {"budget": 3}:
            ask(client, "a", model="tickets", **policy)
        assert client.get("/v1/bundle?route=tickets").json()["default"]["cost"] == pytest.approx(
            0.1
        )
    usual = {"budget": 0.1, "deadline_ms": 60000}
    served = [row["policy"] for row in rows_in(tmp_path / "foe.db")]
    assert served == [usual, usual | {"max_cost": 50}, {"all": True}, {"budget": 3}]
    model = foe_service.load(project.bundle, tmp_path / "tickets/foe.yaml")
    assert model.evaluate(crowd.records(50, 5000)).policy.cost == pytest.approx(0.1)


def own_project(folder, label, main):
    """One whose answer is the label in its own `own_label.py`."""
    files = {
        "foe.yaml": "task: classify\nlabels: [red, blue]\nreference: it\n"
        "experts: {it: {kind: python, call: 'own_main:ask'}}",
        "own_main.py": f"{main}\n    return [LABEL for _ in inputs]",
        "own_label.py": f"LABEL = {label!r}",
        f"via_{label}.py": "from own_label import LABEL",
        "own_package/__init__.py": "def label():\n    from .inner import LABEL\n    return LABEL",
        "own_package/inner.py": f"LABEL = {label!r}",
    }
    (folder / "own_package").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text.replace("via_own", f"via_{label}"))
    return {"config": f"{folder.name}/foe.yaml"}


AT_THE_TOP = "from own_label import LABEL\ndef ask(inputs):"


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("main", "cause"),
    [
        (AT_THE_TOP, None),
        ("import via_own\ndef ask(inputs):\n    import json\n    from via_own import LABEL", None),
        ("def ask(inputs):\n    from own_label import LABEL", "own_main.py:2 imports `own_label`"),
        ("def ask(inputs):\n    from via_own import LABEL", "via_red.py:1 imports `own_label`"),
        (
            "import own_package\nasync def ask(inputs):\n    LABEL = own_package.label()",
            "__init__.py:2 imports `own_package`",
        ),
    ],
)
def test_no_route_answers_from_another_projects_file_of_the_same_name(
    serve, tmp_path, monkeypatch, main, cause, is_first
):
    monkeypatch.setattr(sys, "path", [*sys.path])
    labels = ["red", "blue"] if is_first else ["blue", "red"]
    mains = {"red": main, "blue": AT_THE_TOP}
    with serve(
        {each: own_project(tmp_path / each, each, mains[each]) for each in labels}
    ) as client:
        first, second = (ask(client, "a", model=each) for each in labels)
        assert first.json()["output"] == labels[0]
        if cause:
            assert second.status_code == 503
            assert cause in troubles(client)[labels[1]]["detail"]
        else:
            assert second.json()["output"] == labels[1]


def test_no_command_mixes_the_requests_of_two_routes(serve, routes, tmp_path, foe):
    with serve({name: entry | {"audit": 1} for name, entry in routes.items()}) as client:
        for number in range(50):
            ask(client, f"ticket {number}", model="new" if number < 30 else "tickets")
    store, both = tmp_path / "foe.db", tmp_path / "both.jsonl"
    evaluate = "eval", tmp_path / "tickets/bundle", "--json", "-c"
    own, whole = tmp_path / "new/foe.yaml", tmp_path / "gateway.yaml"
    assert "holds the routes new, tickets" in foe(*evaluate, own, store).stderr
    assert "this is a gateway file" in foe(*evaluate, whole, store).stderr
    assert json.loads(foe(*evaluate, whole, store, "--route", "new").stdout)["rows"] == 30
    assert foe("export", store, "-o", both).status == 0
    model = foe_service.load(tmp_path / "tickets/bundle", own)
    with pytest.raises(InputError, match="requests of several routes"):
        model.evaluate(both)
    assert model.evaluate(foe_service.Traffic(store, "tickets")).rows == 20


@pytest.mark.parametrize("kind", ["routes", "text", "numbers", "recorded"])
def test_every_example_of_the_reference_works(serve, routes, project, tmp_path, kind):
    if kind == "numbers":
        rows = [row | {"input": [1, number]} for number, row in enumerate(crowd.records(40))]
        foe_service.train(rows, tmp_path / "numbers", project.config, fuser="vote", planner="knn")
    options = {
        "text": {"bundle": project.bundle, "config": project.config},
        "numbers": {"bundle": tmp_path / "numbers", "config": project.config},
        "recorded": {"bundle": project.bundle},
    }
    with serve(routes) if kind == "routes" else gateway(**options[kind]) as client:
        paths = client.get("/openapi.json").json()["paths"]
        assert ("/v1/feedback" in paths) == (kind == "routes")
        assert ("/v1/messages" in paths) == (kind in ("routes", "text"))
        for path, operations in paths.items():
            if get := operations.get("get"):
                given = {
                    p["name"]: p["example"] for p in get.get("parameters", ()) if "example" in p
                }
                replies = [client.get(path.format(request_id="example"), params=given)]
            else:
                examples = operations["post"]["requestBody"]["content"]["application/json"][
                    "examples"
                ]
                replies = [client.post(path, json=each["value"]) for each in examples.values()]
            assert {reply.status_code for reply in replies} == {200}, path
