"""The settings of the `openai` kind."""

import os
import random
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from experts.base_spec import Spec
from experts.reader import Reader
from experts.types import BusyError, Expert, Output, SetupError

FIRST_WAIT_S = 0.5  # where a server names none; it doubles with each attempt


class OpenAISpec(Spec):
    identity = Spec.identity | {"model", "prompt", "max_output_tokens", "temperature", "logprobs"}

    heeds_options = True

    kind: Literal["openai"]
    url: str
    model: str
    api_key_env: str | None = None
    prompt: str | None = None
    # The wrong field is refused if it is `max_tokens`, and silently ignored if it is the other.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    sampling: bool = True  # false for a model that refuses a temperature and the like
    logprobs: bool = True
    supports: frozenset[Literal["tools", "response_format", "images"]] = frozenset()
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    batch_size: Annotated[int, Field(ge=1)] = 1

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be of the form http://127.0.0.1:8080/v1")
        return url

    def honours(self, need: str) -> bool:
        return need in self.supports or super().honours(need)

    def retry_in_s(self, result: Output | Exception, attempts: int) -> float | None:
        if not isinstance(result, BusyError) or attempts > self.retries:
            return None
        if result.wait_s is None:
            # Calls that were turned away together should not come back together.
            return FIRST_WAIT_S * 2 ** (attempts - 1) * random.uniform(1, 1.25)
        return result.wait_s if result.wait_s <= self.timeout_s else None

    def start(self, folder: Path, reader: Reader) -> Expert:
        from experts.openai import OpenAIExpert

        return OpenAIExpert(self, self._key(), reader)

    def _key(self) -> str | None:
        if self.api_key_env is None:
            return None
        key = os.environ.get(self.api_key_env, "").strip()
        # The name is not shown, because a key is easily pasted in its place.
        if not key:
            raise SetupError("the environment variable that `api_key_env` names is not set")
        if not (key.isascii() and key.isprintable()):
            raise SetupError("the key that `api_key_env` names has characters that no key has")
        return key
