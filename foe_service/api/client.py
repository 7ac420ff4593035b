"""A client for the REST API, with the same methods as a `Model`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, Unpack

import httpx

from experts.specs.urls import keys_in
from foe_service.core.errors import InputError
from foe_service.core.inputs import checked_inputs, plain
from foe_service.core.policy import PolicyArguments
from foe_service.core.prediction import Answer, NoAnswerError, Prediction

BATCH, BATCH_BYTES = 256, 1_000_000  # well within a server's limits


class Client:
    """It never repeats a request, since each one spends money.

    Without `api_key`, it sends the first key in FOE_API_KEY, if there is one. `model` names the
    route to ask, where the gateway has several.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        timeout_s: float = 300,
        model: str | None = None,
    ) -> None:
        keys = [api_key.strip()] if api_key else keys_in("FOE_API_KEY", InputError)
        headers = {"Authorization": f"Bearer {keys[0]}"} if any(keys) else {}
        self._settings: dict[str, Any] = {"base_url": url, "headers": headers, "timeout": timeout_s}
        self._model = {"model": model} if model else {}
        self._http = httpx.Client(**self._settings)

    @cached_property
    def _async_http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(**self._settings)

    def predict(
        self, input: Any, *, id: str | None = None, **policy: Unpack[PolicyArguments]
    ) -> Prediction:
        body = plain({"input": checked_inputs([input])[0], "id": id, **policy, **self._model})
        return Prediction(**_read(self._http.post("/v1/predict", json=body)))

    async def apredict(
        self, input: Any, *, id: str | None = None, **policy: Unpack[PolicyArguments]
    ) -> Prediction:
        body = plain({"input": checked_inputs([input])[0], "id": id, **policy, **self._model})
        return Prediction(**_read(await self._async_http.post("/v1/predict", json=body)))

    def predict_many(
        self, inputs: Iterable[Any], **policy: Unpack[PolicyArguments]
    ) -> list[Prediction]:
        """In order. An input that nobody answers has `output` None."""
        batches = _batches(inputs, plain(policy) | self._model)
        with _keeping() as predictions:
            for body in batches:
                predictions += _read_batch(self._http.post("/v1/predict/batch", json=body))
        return predictions

    async def apredict_many(
        self, inputs: Iterable[Any], **policy: Unpack[PolicyArguments]
    ) -> list[Prediction]:
        batches = _batches(inputs, plain(policy) | self._model)
        with _keeping() as predictions:
            for body in batches:
                predictions += _read_batch(
                    await self._async_http.post("/v1/predict/batch", json=body)
                )
        return predictions

    def feedback(
        self,
        request_id: str,
        *,
        target: Answer | None = None,
        score: float | None = None,
        at_random: bool = False,
    ) -> None:
        """The right answer to a request, or how good its answer was, from 0 to 1."""
        body = plain({"request_id": request_id, "target": target, "score": score})
        _read(self._http.post("/v1/feedback", json=body | {"at_random": at_random}))

    def close(self) -> None:
        self._http.close()

    async def aclose(self) -> None:
        self.close()
        await self._async_http.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _batches(inputs: Iterable[Any], fields: dict[str, Any]) -> list[dict[str, Any]]:
    batches: list[list[Any]] = []
    size = 0
    for item in checked_inputs(inputs):
        size += (own := len(json.dumps(item)))
        if not batches or len(batches[-1]) == BATCH or size > BATCH_BYTES:
            batches.append([])
            size = own
        batches[-1].append(item)
    return [{"inputs": batch, **fields} for batch in batches]


@contextmanager
def _keeping() -> Iterator[list[Prediction]]:
    """What was paid for goes with any error, as its `predictions`."""
    predictions: list[Prediction] = []
    try:
        yield predictions
    except BaseException as error:
        vars(error)["predictions"] = predictions
        error.add_note(f"Its `predictions` holds the {len(predictions)} that came before it.")
        raise


def _read_batch(reply: httpx.Response) -> list[Prediction]:
    return [Prediction(**fields) for fields in _read(reply)["predictions"]]


def _read(reply: httpx.Response) -> Any:
    if reply.headers.get("Content-Type") != "application/problem+json":
        return reply.raise_for_status().json()
    problem = reply.json()
    if "queried" in problem:
        raise NoAnswerError(Prediction(**problem))
    if reply.status_code in (400, 413, 422) or problem.get("code") == "model_not_found":
        raise InputError(problem["detail"])
    message = f"HTTP {reply.status_code}: {problem['detail']}"
    raise httpx.HTTPStatusError(message, request=reply.request, response=reply)
