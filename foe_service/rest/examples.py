"""Example requests for OpenAPI, with this bundle's names and prices, so that they can be tried."""

from typing import Any

from fastapi import Body

from foe_service.offer import Offer

TEXTS = ["A lovely, slow film.", "It broke in a week."]


def example_bodies(offer: Offer) -> tuple[Any, Any, Any]:
    """For /v1/predict, /v1/predict/batch and /v1/plan."""
    bundle = offer.bundle
    budget = float(f"{1.5 * offer.curve.default.cost:.2g}")
    said: dict[str, Any] = {"value": 0.6} if bundle.settings["task"] == "regress" else {"text": "…"}
    if labels := bundle.settings["labels"]:
        said = {"label": labels[0], "confidence": 0.6}
    expert = bundle.names[offer.tariff.available.argmax()]
    return (
        _body(
            budget={"input": TEXTS[0], "budget": budget},
            everyone={"input": TEXTS[0], "id": "7", "all": True, "explain": True},
        ),
        _body(budget={"inputs": TEXTS, "budget": budget}),
        _body(start={"outputs": {}}, later={"outputs": {expert: said}}),
    )


def _body(**examples: Any) -> Any:
    return Body(openapi_examples={name: {"value": value} for name, value in examples.items()})
