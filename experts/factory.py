"""From a spec to an expert that can be asked. Each kind's libraries load only when it is used."""

import os
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path

from experts.core.errors import SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Options
from experts.remote.joining import JoiningClient
from experts.specs.base import Spec
from experts.specs.kinds import (
    ChatSpec,
    OipSpec,
    PythonSpec,
    RemoteSpec,
    TeiSpec,
    TransformersSpec,
)

JOINED_INPUTS = 128  # in one request to a worker, unless `batch_size` is given


def start_replicas(spec: Spec, name: str, folder: Path, parser: OutputParser) -> list[Expert]:
    """Interchangeable ways to ask it: one for each address, or the expert loaded here."""
    if not spec.worker:
        return _start(spec, folder, parser)
    from experts.remote.worker import WorkerClient

    clients: list[Expert] = [WorkerClient(url, name, spec.fingerprint) for url in spec.worker]
    # Others may hold a whole request up for one slow input, or fail it for a bad one.
    if not isinstance(spec, TransformersSpec) or parser.task.answer == "text":
        return clients
    most = spec.batch_size if "batch_size" in spec.model_fields_set else JOINED_INPUTS
    return [JoiningClient(client, min(most, spec.max_queue), True) for client in clients]


def start_here(spec: Spec, folder: Path, parser: OutputParser) -> Expert:
    """Load the expert in this process, whatever `worker` says."""
    replicas = _start(spec, folder, parser)
    return replicas[0] if len(replicas) == 1 else _RoundRobin(replicas)


def _start(spec: Spec, folder: Path, parser: OutputParser) -> list[Expert]:
    """Paths in the spec are relative to `folder`."""
    match spec:
        case PythonSpec():
            from experts.python import FunctionExpert, load_function

            function = load_function(spec.call, folder) if isinstance(spec.call, str) else spec.call
            return [FunctionExpert(function, spec.max_concurrency, parser.prepare)]
        case TransformersSpec():
            from experts.local.startup import start_model

            return [start_model(spec, folder, parser)]
        case ChatSpec():
            from experts.remote.chat.client import ChatClient

            return [ChatClient(spec, url, _api_key(spec), parser) for url in spec.url]
        case TeiSpec():
            from experts.remote.tei import TeiClient

            return _joining(
                spec, (TeiClient(spec, url, _api_key(spec), parser) for url in spec.url)
            )
        case OipSpec():
            from experts.remote.oip import OipClient

            return _joining(
                spec, (OipClient(spec, url, _api_key(spec), parser) for url in spec.url)
            )
    raise SetupError("it has no `kind`, so it exists only in records")


def _joining(spec: Spec, clients: Iterable[Expert]) -> list[Expert]:
    return [JoiningClient(client, spec.batch_size) for client in clients]


def _api_key(spec: RemoteSpec) -> str | None:
    if spec.api_key_env is None:
        return None
    key = os.environ.get(spec.api_key_env, "").strip()
    # The name is not shown, because a key is easily pasted in its place.
    if not key:
        raise SetupError(
            "the environment variable that `api_key_env` names is not set; "
            "write its bare name there, and export it"
        )
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the key that `api_key_env` names has characters that no key has")
    return key


class _RoundRobin(Expert):
    """For a worker, which keeps no note of how replicas fare: a retry meets the next one."""

    def __init__(self, replicas: Sequence[Expert]) -> None:
        self._replicas = cycle(replicas)

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> Sequence[Outcome]:
        return await next(self._replicas).ask(inputs, options, ticket)
