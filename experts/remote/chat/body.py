"""The body of a request to a chat model: the caller's, and what there is a reason to add.

The reasons are that the config says so, that a limit or the planner needs a token cap, and that the
bundle reads log-probabilities. Where the config and the caller conflict, the caller wins.
"""

from experts.chat.apis import APIS, Api
from experts.chat.common import SAMPLING, given, without
from experts.core.chat import Json, Original
from experts.core.drafts import Unpacked
from experts.core.inputs import as_messages, with_prompt
from experts.core.types import HINTS, PENALTIES, TOOL_SETTINGS, Input, Options
from experts.specs.kinds import ChatSpec, OpenAISpec

MIN_THINKING_BUDGET = 1024


def body_for(spec: ChatSpec, api: Api, item: Input, options: Options, weighs: bool) -> Json:
    """Return the body but for its token cap. `weighs` asks for the alternatives to each token."""
    item, drafts = Unpacked.of(item)
    body = _callers_body(api, item, options)
    if spec.prompt is not None or drafts:
        turns = body.get(api.MESSAGES) or []
        turns = as_messages(turns) if isinstance(turns, str) else turns
        body[api.MESSAGES] = with_prompt(spec.prompt, turns, api.TEXT, drafts)
    if "seed" in body and "seed" in options.sampling:  # each sample has its own
        body["seed"] = options.sampling["seed"]
    theirs = {k: v for k, v in options.sampling.items() if spec.sampling or k in HINTS}
    if not spec.sampling:
        body = without(body, *SAMPLING, *PENALTIES, "stop_sequences")
    if theirs.get("top_p") == 1 and "temperature" not in theirs and spec.temperature is not None:
        del theirs["top_p"], body["top_p"]  # clients send it to mean nothing
    own = _own_settings(spec, api, theirs, options, weighs) | _extra_body(spec, theirs)
    return _merged(own, body) | {"model": spec.model}


def cap_in(api: Api, body: Json) -> int | None:
    return min((body[key] for key in api.CAP_KEYS if body.get(key)), default=None)


def with_cap(api: Api, body: Json, cap: int, key: str | None) -> Json:
    """Return the body with this token cap. The caller's stays, unless it needs another `key`."""
    if key is None and cap_in(api, body) == cap:
        return body
    body = without(body, *api.CAP_KEYS) | {key or api.CAP_KEYS[0]: cap}
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and thinking.get("budget_tokens", 0) >= cap > MIN_THINKING_BUDGET:
        body["thinking"] = thinking | {"budget_tokens": cap - 1}
    return body


def may_think(body: Json) -> bool:
    switches = (place.get("enable_thinking") for place in (body, _variables(body)))
    return body.get("reasoning_effort") != "none" and False not in switches


def _callers_body(api: Api, item: Input, options: Options) -> Json:
    """Return the caller's request in this API: as it came if it came so, and else translated."""
    original = options.original or Original(
        "chat", {"messages": as_messages(item)} | options.sampling | options.features
    )
    if original.api == api.NAME:
        body = dict(api.without_foreign(original.body))
    else:
        body = api.write_request(APIS[original.api].read_request(original.body))
        body |= {"stream": True} if original.body.get("stream") else {}
    if "tools" in options.left_out:
        body = without(body, *TOOL_SETTINGS)
    if "response_format" in options.left_out:
        body = without(body, "response_format")
        for key in body.keys() & {"text", "output_config"}:
            body[key] = without(body[key] or {}, "format")
    if body.get("stream") and api.NAME == "chat":
        body["stream_options"] = (body.get("stream_options") or {}) | {"include_usage": True}
    return body


def _own_settings(spec: ChatSpec, api: Api, theirs: Json, options: Options, weighs: bool) -> Json:
    """Return the config's settings. Some models take them only while they do not think."""
    is_asked_to_think = theirs.get("reasoning_effort", "none") != "none"
    newly_thinks = is_asked_to_think and spec.reasoning_effort in (None, "none")
    settings: Json = {"reasoning_effort": spec.reasoning_effort}
    if spec.sampling and not newly_thinks and "top_p" not in theirs:
        settings["temperature"] = spec.temperature
    own = api.write_settings(without(settings, *theirs))
    if isinstance(spec, OpenAISpec) and api.NAME == "chat":
        is_wanted = options.logprobs if spec.logprobs is None else spec.logprobs
        if is_wanted and not newly_thinks and "tools" not in options.features:
            own |= given({"logprobs": True, "top_logprobs": spec.top_logprobs if weighs else None})
    return own


def _extra_body(spec: ChatSpec, theirs: Json) -> Json:
    extra: Json = dict(spec.extra_body)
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


def _merged(own: Json, theirs: Json) -> Json:
    """Lay the caller's fields over ours. A null, or `logprobs: false`, is no wish of theirs."""
    merged = own | theirs
    for key, value in own.items():
        if merged[key] is None or (key in ("logprobs", "top_logprobs") and not merged[key]):
            merged[key] = value
        elif key in ("reasoning", "output_config") and isinstance(merged[key], dict):
            merged[key] = value | merged[key]
    return merged


def _variables(body: Json) -> Json:
    variables = body.get("chat_template_kwargs")
    return variables if isinstance(variables, dict) else {}
