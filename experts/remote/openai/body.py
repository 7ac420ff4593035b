"""The body of a request to a chat model. Where settings conflict, the caller's win."""

from typing import Any

from experts.core.inputs import messages_for
from experts.core.types import HINTS, Input, Options
from experts.specs.kinds import OpenAISpec


def body_for(spec: OpenAISpec, item: Input, options: Options, weighs: bool) -> dict[str, Any]:
    """`weighs` asks for the alternatives to each token, from which labels get probabilities."""
    theirs = {
        key: value for key, value in options.sampling.items() if spec.sampling or key in HINTS
    }
    if theirs.get("top_p") == 1 and "temperature" not in theirs:
        del theirs["top_p"]  # clients send it to mean nothing, so the expert keeps its temperature
    body = _own_settings(spec, theirs, options, weighs) | _extra_body(spec, theirs) | theirs
    body |= {
        "model": spec.model,
        "messages": messages_for(spec.prompt, item),
        spec.max_tokens_field: options.cap(spec.max_output_tokens),
        **options.features,
    }
    if options.on_text:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def may_think(body: dict[str, Any]) -> bool:
    switches = (place.get("enable_thinking") for place in (body, _variables(body)))
    return body.get("reasoning_effort") != "none" and False not in switches


def _own_settings(
    spec: OpenAISpec, theirs: dict[str, Any], options: Options, weighs: bool
) -> dict[str, Any]:
    """Some models take a temperature and `logprobs` only while they do not think."""
    own: dict[str, Any] = {"reasoning_effort": spec.reasoning_effort}
    asked = theirs.get("reasoning_effort", "none") != "none"
    newly_thinks = asked and spec.reasoning_effort in (None, "none")
    if spec.sampling and not newly_thinks and "top_p" not in theirs:
        own["temperature"] = spec.temperature
    if spec.logprobs and not newly_thinks and "tools" not in options.features:
        own |= {"logprobs": True, "top_logprobs": spec.top_logprobs if weighs else None}
    return {key: value for key, value in own.items() if value is not None}


def _extra_body(spec: OpenAISpec, theirs: dict[str, Any]) -> dict[str, Any]:
    extra: dict[str, Any] = dict(spec.extra_body)
    if "temperature" in theirs:
        extra.pop("top_p", None)
    if effort := theirs.get("reasoning_effort"):
        extra.pop("reasoning", None)  # OpenRouter's name for the same setting
        switch = {"enable_thinking": effort != "none"}
        if "enable_thinking" in extra:
            extra |= switch
        if "enable_thinking" in _variables(extra):
            extra["chat_template_kwargs"] = _variables(extra) | switch
    return extra


def _variables(body: dict[str, Any]) -> dict[str, Any]:
    return said if isinstance(said := body.get("chat_template_kwargs"), dict) else {}
