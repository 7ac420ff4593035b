"""The endpoints that answer an input, or plan for a caller who runs the experts."""

from typing import Any

from fastapi import FastAPI, Response

from foe_service.core.aio import in_order
from foe_service.core.errors import InputError, LimitError, StoreError, suggestion
from foe_service.core.inputs import check_input
from foe_service.core.prediction import Prediction
from foe_service.data.records import parse_outputs
from foe_service.rest.asgi.problems import MEDIA_TYPE, json_reply, problem, problem_reply
from foe_service.rest.gateway import Gateway
from foe_service.rest.schemas import (
    BatchBody,
    PlanBody,
    PlanReply,
    PredictBody,
    Predictions,
    Problem,
)


def _problems(**descriptions: str) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    return {
        status.removeprefix("_"): {"description": text, "content": content}
        for status, text in descriptions.items()
    }


REFUSED = _problems(_4XX="The request is wrong, or its policy or its key affords no expert.")
UNANSWERED = _problems(_503="No expert answered. `cost` and `queried` say what was spent.")


def add_predict_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.post("/v1/predict", response_model=Prediction, responses=REFUSED | UNANSWERED)
    async def predict(body: PredictBody) -> Response:
        """Answer one input with a prediction."""
        engine, item = await gateway.engine_for(body.model), check_input(body.input)
        result = await gateway.predict(engine, item, body.policy(), body.id, body.conversation)
        if result.bad_input:
            return problem_reply(422, result.bad_input, None, **result.to_json())
        if not result.answered:
            return problem_reply(
                503, result.why_unanswered, {"Retry-After": "2"}, **result.to_json()
            )
        return json_reply(result.to_json())

    @app.post("/v1/predict/batch", response_model=Predictions, responses=REFUSED)
    async def predict_batch(body: BatchBody) -> Response:
        """Answer up to 1,000 inputs with `predictions`, in order. The policy applies to each."""
        engine, policy = await gateway.engine_for(body.model), body.policy()
        engine.route.check(engine.route.policy_for(policy))
        ids = [None] * len(body.inputs) if body.ids is None else body.ids
        if len(ids) != len(body.inputs):
            raise InputError(f"there are {len(ids)} `ids` for {len(body.inputs)} `inputs`")

        refusals: list[Exception] = []

        async def one(item: Any, id: str | None) -> Prediction:
            try:
                result = await gateway.predict(engine, check_input(item), policy, id)
            except (LimitError, StoreError) as error:
                refusals.append(error)
                status = 429 if isinstance(error, LimitError) else 503
                return Prediction.refused(id, problem(status, str(error)))
            except InputError as error:
                return Prediction.refused(id, problem(422, str(error)))
            blame = {"error": problem(422, result.bad_input)} if result.bad_input else None
            return result.prediction().model_copy(update=blame) if blame else result.prediction()

        predictions = [p.to_json() async for p in in_order(map(one, body.inputs, ids))]
        if refusals and len(refusals) == len(predictions):
            raise refusals[0]
        return json_reply({"predictions": predictions})

    @app.post("/v1/plan", response_model=PlanReply, responses=REFUSED)
    async def plan(body: PlanBody) -> Response:
        """Give the answer so far, and whom to ask next."""
        engine = await gateway.engine_for(body.model)
        known = [name for name in engine.route.calls.names if name in engine.config.calls]
        for key, names in ("outputs", body.outputs), ("token_caps", body.token_caps or {}):
            for name in sorted(names.keys() - known):
                raise InputError(f"{key}: no expert is called {name!r}{suggestion(name, known)}")
        outputs = parse_outputs(body.outputs, engine.config.parsers)
        item = None if body.input is None else check_input(body.input)
        policy = engine.route.policy_for(body.policy())
        result = await engine.plan(
            outputs, item, policy, body.id, body.token_caps, body.replaced_cost
        )
        ask = {call.name: call.token_cap for call in result.decision.ask}
        reply = result.to_json() | {"next": list(ask)}
        if body.token_caps is not None:
            caps = {name: cap for name, cap in {**body.token_caps, **ask}.items() if cap}
            reply["token_caps"] = caps
        # A second try takes the first one's place in `outputs`, and `max_cost` must count both.
        again = (a.cost for a in result.state.attempts if a.call.name in ask)
        if replaced_cost := body.replaced_cost + sum(again):
            reply["replaced_cost"] = replaced_cost
        return json_reply(reply)
