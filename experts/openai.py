"""The `openai` kind: any server that speaks OpenAI's chat completions."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import httpx
from pydantic import ValidationError

from experts.openai_errors import refusal
from experts.openai_logprobs import Lettering
from experts.openai_reply import Reply
from experts.openai_spec import OpenAISpec
from experts.prompts import messages_for
from experts.reader import Reader
from experts.types import BusyError, ExpertError, Input, Options, OutageError, Output

TOP_LOGPROBS = 20  # the most that the protocol allows
MOST_CONNECTIONS = 1024
LOOPBACK = ("127.0.0.1", "::1", "localhost")


class OpenAIExpert:
    """One HTTP request for each input. Retries are the caller's, who knows what may be spent."""

    def __init__(self, spec: OpenAISpec, key: str | None, reader: Reader) -> None:
        self._spec = spec
        self._key = key
        self._lettering = Lettering(reader, spec.label_map) if reader.labels.names else None
        base = httpx.URL(spec.url)
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.copy_with(path=f"{path}/chat/completions")
        self._tls = httpx.create_ssl_context()
        self._open: tuple[httpx.AsyncClient, asyncio.Task[None]] | None = None

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None
    ) -> list[Output | ExpertError]:
        return await asyncio.gather(*(self._ask(item, options or Options()) for item in inputs))

    async def _ask(self, item: Input, options: Options) -> Output | ExpertError:
        try:
            reply = await self._post(self._body(item, options), options)
            output = reply.output()
            return self._lettering.weigh(output, reply.tokens) if self._lettering else output
        except ExpertError as error:
            return error
        # The library's own messages may quote the address or a header, so only its type is shown.
        except (httpx.ConnectError, httpx.ProxyError) as error:
            return BusyError(f"cannot connect to `url` ({type(error).__name__})", unread=True)
        except httpx.TransportError as error:
            return BusyError(f"the connection broke ({type(error).__name__})")
        except (httpx.HTTPError, ValidationError, OverflowError):
            return OutageError("the reply is not a chat completion; check `url`")

    def _body(self, item: Input, options: Options) -> dict[str, Any]:
        spec = self._spec
        body = {
            "model": spec.model,
            "messages": messages_for(spec.prompt, item),
            spec.max_tokens_field: options.cap(spec.max_output_tokens),
            **options.features,
        }
        if spec.sampling:
            body |= {"temperature": spec.temperature, **options.sampling}
        # Some servers refuse log-probabilities together with tools.
        if spec.logprobs and "tools" not in body:
            body["logprobs"] = True
            if self._lettering:
                body["top_logprobs"] = TOP_LOGPROBS
        if options.on_text:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    async def _post(self, body: dict[str, Any], options: Options) -> Reply:
        reply = Reply(self._key, options.on_text)
        async with self._client().stream("POST", self._url, content=json.dumps(body)) as response:
            if not response.is_success:
                raise refusal(
                    response.status_code, response.headers, await response.aread(), self._key
                )
            if "text/event-stream" in response.headers.get("content-type", ""):
                await reply.read_events(response.aiter_bytes())
            else:
                reply.read(await response.aread())
        return reply

    def _client(self) -> httpx.AsyncClient:
        """Connections belong to an event loop, and are closed by a task that ends with it."""
        if self._open is None or self._open[1].done():
            client = httpx.AsyncClient(
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
                verify=self._tls,
                timeout=None,  # the caller bounds the whole call
                limits=httpx.Limits(max_connections=MOST_CONNECTIONS, max_keepalive_connections=64),
                trust_env=self._url.host not in LOOPBACK,  # a proxy cannot reach this machine
            )
            self._open = client, asyncio.create_task(_close_at_exit(client))
        return self._open[0]


async def _close_at_exit(client: httpx.AsyncClient) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await client.aclose()
